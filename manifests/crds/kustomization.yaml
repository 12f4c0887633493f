# Written by `make generate`. Edit sdk/shunter/api/ instead.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- trainjobs.yaml
- trainingruntimes.yaml
- clustertrainingruntimes.yaml
