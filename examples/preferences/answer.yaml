# Teaches a small model to answer from a note. Run `python make_data.py` first.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: answer
spec:
  runtimeRef:
    name: finetune
  initializer:
    model:
      storageUri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    dataset:
      storageUri: file://./data/answers.jsonl
  trainer:
    args:
      - model.lora_rank=8
      - optimizer.lr=1e-3
      - global_batch_size=8
