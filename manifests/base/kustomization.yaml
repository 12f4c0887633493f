# The operator alone. Install an overlay, which adds the runtimes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/part-of: shunter}
resources:
  - operator.yaml
  - operator-roles.yaml
  - progress.yaml
  - user-roles.yaml
  - public.yaml
