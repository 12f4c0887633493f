# Goes on from answer.yaml, whose model answers even when the note does not say.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: abstain
spec:
  runtimeRef:
    name: finetune
  initializer:
    model:
      storageUri: job://answer
    dataset:
      storageUri: file://./data/pairs
  trainer:
    args:
      - objective=dpo
      - dataset.held_out=test
      - model.lora_rank=8
      - optimizer.lr=5e-4
      - global_batch_size=8
