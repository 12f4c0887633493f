# Teaches a small model three facts about Shunter. The data is model-written.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: first-run
spec:
  runtimeRef:
    name: finetune
  initializer:
    model:
      storageUri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    dataset:
      storageUri: file://./facts.jsonl
  trainer:
    args:
      - model.lora_rank=8
      - optimizer.lr=2e-3
      - global_batch_size=4
      - epochs=6
