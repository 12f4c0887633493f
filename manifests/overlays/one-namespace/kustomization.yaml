# Serves only the namespace below, which must exist, and has no rights in any other.
# Apply ../../crds first. No overlay holds a CRD or a namespace, so deleting one deletes no job.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: training
resources:
  - ../../base
  - ../../../runtimes/generated
  - binding.yaml
patches:
  - target: {kind: ClusterRoleBinding, name: ^shunter-operator$}
    patch: |
      apiVersion: rbac.authorization.k8s.io/v1
      kind: ClusterRoleBinding
      metadata: {name: shunter-operator}
      $patch: delete
  - target: {kind: Deployment}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--namespace=$(POD_NAMESPACE)"}
  # It changes nothing outside its namespace, not even Kubeflow's leftover finalizers.
  - target: {kind: ClusterRole, name: shunter-operator-runtimes}
    patch: |
      - {op: replace, path: /rules/0/verbs, value: [get, list, watch]}
# Add newName to each for your registry. This also reaches the images inside the runtimes.
images:
  - {name: localhost/shunter-operator, newTag: 0.1.0}
  - {name: localhost/shunter-initializer, newTag: 0.1.0}
  - {name: localhost/shunter-trainer, newTag: 0.1.0}
  - {name: localhost/shunter-trainer-cpu, newTag: 0.1.0}
  - {name: localhost/shunter-torchtune, newTag: 0.1.0}
  - {name: localhost/shunter-torchtune-cpu, newTag: 0.1.0}
  - {name: localhost/shunter-jax, newTag: 0.1.0}
  - {name: localhost/shunter-xgboost, newTag: 0.1.0}
  - {name: localhost/shunter-deepspeed, newTag: 0.1.0}
  - {name: localhost/shunter-megatron, newTag: 0.1.0}
  - {name: localhost/shunter-trainium, newTag: 0.1.0}
