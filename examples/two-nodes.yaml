# LoRA on two nodes, with the model and the data in S3. The nodes share one volume, so the
# default storage class must offer ReadWriteMany.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: two-nodes
spec:
  runtimeRef:
    name: finetune
  initializer:
    model:
      storageUri: s3://my-bucket/models/my-model
      # Holds ACCESS_KEY_ID and SECRET_ACCESS_KEY, and ENDPOINT for a server other than AWS.
      secretRef:
        name: s3
    dataset:
      storageUri: s3://my-bucket/data/train.jsonl
      secretRef:
        name: s3
  trainer:
    numNodes: 2
    args:
      - model.lora_rank=16
      - epochs=2
      - global_batch_size=32
