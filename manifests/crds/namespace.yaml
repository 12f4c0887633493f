# Written by `make generate`. Edit sdk/shunter/api/ instead.
apiVersion: v1
kind: Namespace
metadata:
  name: kubeflow-system
