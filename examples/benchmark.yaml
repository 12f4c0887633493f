# Measures one node with 8 H100s on synthetic data. It needs no download or Hub token.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: benchmark
spec:
  runtimeRef:
    name: benchmark-llama3.1-8b
  trainer:
    args: [dtype=fp8, max_steps=100]
