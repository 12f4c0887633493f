# Rewards a small model for right sums, until it gives them. Run `python make_data.py` first.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: sums
spec:
  runtimeRef:
    name: finetune
  initializer:
    model:
      storageUri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    dataset:
      storageUri: file://./data/sums.jsonl
  trainer:
    args:
      - objective=grpo
      - grpo.rewards=[final_number, rewards.py:is_brief]
      - grpo.reward_weights=[1, 0.2]
      - grpo.max_completion_length=16
      - grpo.num_generations_eval=4
      - dataset.held_out=32
      - model.lora_rank=8
      - optimizer.lr=5e-4
      - global_batch_size=4
      - max_steps=24
