# Written by `make generate`. Edit sdk/shunter/api/ instead.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- trainjobs.yaml
- trainingruntimes.yaml
- clustertrainingruntimes.yaml
- namespace.yaml
commonAnnotations:
  argocd.argoproj.io/sync-options: Prune=false,Delete=false
  kustomize.toolkit.fluxcd.io/prune: disabled
