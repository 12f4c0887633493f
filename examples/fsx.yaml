# Continues pre-training Qwen3 8B on two nodes, from weights and token shards that are already on
# FSx for Lustre. Neither is copied. docs/administration/eks.md describes the two PVCs.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: fsx
  annotations:
    shunter/claim: fsx-work   # the results go here
spec:
  runtimeRef:
    name: pretrain-qwen3-8b
  initializer:
    model:
      storageUri: file:///fsx/models/qwen3-8b
    dataset:
      storageUri: file:///fsx/tokens/fineweb   # the `prepared` directory of an earlier job
  trainer:
    numNodes: 2
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8, memory: 128Gi}
    args:
      - model.init=checkpoint
  runtimePatches:
    - manager: example.com/fsx
      trainingRuntimeSpec:
        template:
          spec:
            replicatedJobs:
              - name: node
                template:
                  spec:
                    template:
                      spec:
                        volumes:
                          - name: fsx
                            persistentVolumeClaim: {claimName: fsx-data, readOnly: true}
                        containers:
                          - name: node
                            volumeMounts:
                              - {name: fsx, mountPath: /fsx, readOnly: true}
