# Pre-trains from random weights, with two pipeline-parallel stages on two nodes.
# The Secret `s3` holds ACCESS_KEY_ID and SECRET_ACCESS_KEY.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: pretrain
spec:
  runtimeRef:
    name: pretrain
  initializer:
    model:
      storageUri: s3://my-bucket/small-qwen3   # a config.json and a tokenizer
      secretRef: {name: s3}
    dataset:
      storageUri: s3://my-bucket/texts
      secretRef: {name: s3}
  trainer:
    numNodes: 2
    args:
      - parallel.pipeline=2
      - max_steps=500
      - dataset.held_out=0.01
