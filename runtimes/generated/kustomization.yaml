# Written by `make generate`. Edit runtimes/catalogue.yaml or a template instead.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- torch-distributed.yaml
- finetune.yaml
- finetune-llama3.1-8b.yaml
- finetune-llama3.1-70b.yaml
- finetune-llama3.2-1b.yaml
- finetune-llama3.2-3b.yaml
- finetune-llama3.3-70b.yaml
- finetune-qwen3-0.6b.yaml
- finetune-qwen3-1.7b.yaml
- finetune-qwen3-4b.yaml
- finetune-qwen3-8b.yaml
- finetune-qwen3-14b.yaml
- finetune-qwen3-32b.yaml
- torchtune-llama3.1-8b.yaml
- torchtune-llama3.1-70b.yaml
- torchtune-llama3.2-1b.yaml
- torchtune-llama3.2-3b.yaml
- torchtune-llama3.3-70b.yaml
- torchtune-qwen2.5-1.5b.yaml
- torchtune-smollm2-135m.yaml
