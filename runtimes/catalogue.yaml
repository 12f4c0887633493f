# Each row becomes one ClusterTrainingRuntime in generated/, through its engine's template.
# Run `make generate` after a change.
- name: finetune
  engine: finetune
  model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  dataset: hf://tatsu-lab/alpaca
  global_batch_size: 8
  storage: 20Gi

- name: torch-distributed
  engine: torch
