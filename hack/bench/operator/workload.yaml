# A PVC, two initializers and a trainer that waits for both. Kubeflow Trainer takes it too.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: bench
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy: {numNodes: 1, torch: {}}
  template:
    spec:
      volumeClaimPolicies:
        - templates:
            - metadata: {name: initializer}
              spec:
                accessModes: [ReadWriteOnce]
                resources: {requests: {storage: 1Gi}}
      replicatedJobs:
        - name: dataset-initializer
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: dataset-initializer}
            spec:
              template:
                spec:
                  containers:
                    - name: dataset-initializer
                      image: localhost/initializer:bench
                      volumeMounts: [{name: initializer, mountPath: /workspace}]
        - name: model-initializer
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: model-initializer}
            spec:
              template:
                spec:
                  containers:
                    - name: model-initializer
                      image: localhost/initializer:bench
                      volumeMounts: [{name: initializer, mountPath: /workspace}]
        - name: node
          dependsOn:
            - {name: dataset-initializer, status: Complete}
            - {name: model-initializer, status: Complete}
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              template:
                spec:
                  containers:
                    - name: node
                      image: localhost/trainer:bench
                      command: [torchrun, train.py]
                      volumeMounts: [{name: initializer, mountPath: /workspace}]
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: bench
  namespace: default
spec:
  runtimeRef: {name: bench}
  initializer:
    dataset: {storageUri: "hf://example/data"}
    model: {storageUri: "hf://example/model"}
  trainer:
    numNodes: 1
    resourcesPerNode:
      requests: {cpu: "1", memory: 1Gi}
