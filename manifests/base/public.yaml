# Kubeflow's SDK looks for this, and warns if it cannot read it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kubeflow-trainer-public
  namespace: kubeflow-system
data:
  kubeflow_trainer_version: v2.3.0
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shunter-public
  namespace: kubeflow-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubeflow-trainer-public]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shunter-public
  namespace: kubeflow-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shunter-public}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
