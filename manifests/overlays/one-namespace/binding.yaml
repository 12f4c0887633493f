apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shunter-operator
  labels:
    app.kubernetes.io/part-of: shunter
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shunter-operator}
subjects:
  - {kind: ServiceAccount, name: shunter-operator, namespace: kubeflow-system}
