# Teaches a small model to call tools. Run `python make_data.py` first. The data is model-written.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: tool-use
spec:
  runtimeRef:
    name: finetune
  initializer:
    model:
      storageUri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    dataset:
      storageUri: file://./data
  trainer:
    args:
      # The model's own template has no place for tools.
      - tokenizer.chat_template=file://./chat_template.jinja
      - dataset.held_out=test
      - model.lora_rank=16
      - optimizer.lr=1e-3
      - global_batch_size=4
      - export.formats=[gguf]
