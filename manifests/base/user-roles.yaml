apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shunter-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs, trainjobs/status, trainingruntimes]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shunter-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs, trainingruntimes]
    verbs: [create, update, patch, delete, deletecollection]
---
# A namespace's RoleBinding cannot grant a cluster-wide kind, and every SDK call reads a runtime.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shunter-runtime-reader
rules:
  - apiGroups: [trainer.kubeflow.org]
    resources: [clustertrainingruntimes]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shunter-runtime-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shunter-runtime-reader}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
