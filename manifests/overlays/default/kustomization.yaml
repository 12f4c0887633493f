# Serves every namespace.
# Apply ../../crds first. No overlay holds a CRD or a namespace, so deleting one deletes no job.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
  - ../../../runtimes/generated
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
