# Written by `make generate`. Edit runtimes/catalogue.yaml or a template instead.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- finetune.yaml
- torch-distributed.yaml
