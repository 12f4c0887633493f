# What the operator does in a namespace that it serves. It cannot read Secrets.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shunter-operator
rules:
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs, trainingruntimes]
    verbs: [get, list, watch, patch]
  # Making a TrainJob the controller of its Jobs takes update on its finalizers.
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs/status, trainjobs/finalizers]
    verbs: [update]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, delete]
  # patch removes the owner reference of a PVC that must outlive its job.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, create, patch, delete]
  # update is for each job's history, and the namespace's copy of the CA.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update]
  # delete is for a job's pod that is stuck terminating, and get verifies a pod that reports progress.
  # patch sets activeDeadlineSeconds on a pod whose sidecar outlives its main container.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch, delete]
  # For the SSH keys of an MPI job.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # The end of a failed pod's log becomes the job's message.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # On OpenShift, a namespace's annotations say which user its pods may run as.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
  - apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shunter-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shunter-operator}
subjects:
  - {kind: ServiceAccount, name: shunter-operator, namespace: kubeflow-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shunter-operator-runtimes
rules:
  # patch removes the finalizer that Kubeflow Trainer leaves on runtimes.
  - apiGroups: [trainer.kubeflow.org]
    resources: [clustertrainingruntimes]
    verbs: [get, list, watch, patch]
  # A class's binding mode says whether a job's first steps must run on the trainer's nodes.
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shunter-operator-runtimes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shunter-operator-runtimes}
subjects:
  - {kind: ServiceAccount, name: shunter-operator, namespace: kubeflow-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shunter-operator-lease
  namespace: kubeflow-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [shunter-operator]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shunter-operator-lease
  namespace: kubeflow-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shunter-operator-lease}
subjects:
  - {kind: ServiceAccount, name: shunter-operator, namespace: kubeflow-system}
