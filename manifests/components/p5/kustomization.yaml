# Written by `make generate`. Edit hack/components.py instead.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target:
    kind: ClusterTrainingRuntime
    name: ^(finetune-gemma3-4b|finetune-qwen3-4b|finetune-qwen3.5-4b|pretrain-qwen3-4b|megatron-qwen3-4b|torchtune-llama3.2-1b|torchtune-llama3.2-3b|torchtune-qwen2.5-1.5b)$
  patch: |
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/nodeSelector
      value:
        node.kubernetes.io/instance-type: p5.48xlarge
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/containers/0/resources/limits/vpc.amazonaws.com~1efa
      value: 8
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/containers/0/resources/limits/hugepages-2Mi
      value: 1280Mi
- target:
    kind: ClusterTrainingRuntime
    name: ^(finetune-gemma3-12b|finetune-gemma3-27b|finetune-gpt-oss-20b|finetune-llama3.1-70b|finetune-llama3.1-405b|finetune-llama3.3-70b|finetune-qwen3-14b|finetune-qwen3-32b|finetune-qwen3-30b-a3b|finetune-qwen3-235b-a22b|finetune-qwen3.5-35b-a3b|pretrain-llama3.1-8b|pretrain-qwen3-14b|pretrain-qwen3-32b|pretrain-qwen3-30b-a3b|benchmark-llama3.1-8b|megatron-llama3.1-8b|megatron-qwen3-14b|megatron-qwen3-32b|torchtune-llama3.1-70b|torchtune-llama3.3-70b)$
  patch: |
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/nodeSelector
      value:
        node.kubernetes.io/instance-type: p5.48xlarge
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/containers/0/resources/limits/vpc.amazonaws.com~1efa
      value: 32
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/containers/0/resources/limits/hugepages-2Mi
      value: 5120Mi
- target:
    kind: ClusterTrainingRuntime
    name: ^(finetune-llama3.1-8b|finetune-qwen3-8b|pretrain-qwen3-8b|megatron-qwen3-8b|torchtune-llama3.1-8b)$
  patch: |
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/nodeSelector
      value:
        node.kubernetes.io/instance-type: p5.48xlarge
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/containers/0/resources/limits/vpc.amazonaws.com~1efa
      value: 16
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/containers/0/resources/limits/hugepages-2Mi
      value: 2560Mi
- target:
    kind: ClusterTrainingRuntime
    name: ^(finetune-llama3.2-1b|finetune-llama3.2-3b|finetune-qwen3-0.6b|finetune-qwen3-1.7b|pretrain-qwen3-0.6b|pretrain-qwen3-1.7b|megatron-qwen3-0.6b|megatron-qwen3-1.7b)$
  patch: |
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/nodeSelector
      value:
        node.kubernetes.io/instance-type: p5.48xlarge
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/containers/0/resources/limits/vpc.amazonaws.com~1efa
      value: 4
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/containers/0/resources/limits/hugepages-2Mi
      value: 640Mi
- target:
    kind: ClusterTrainingRuntime
    name: ^(torch-distributed)$
  patch: |
    - op: add
      path: /spec/template/spec/replicatedJobs/0/template/spec/template/spec/containers/0/image
      value: localhost/shunter-trainer-efa:0.1.0
- target:
    kind: ClusterTrainingRuntime
    name: ^(finetune|finetune-gemma3-4b|finetune-gemma3-12b|finetune-gemma3-27b|finetune-gpt-oss-20b|finetune-llama3.1-8b|finetune-llama3.1-70b|finetune-llama3.1-405b|finetune-llama3.2-1b|finetune-llama3.2-3b|finetune-llama3.3-70b|finetune-qwen3-0.6b|finetune-qwen3-1.7b|finetune-qwen3-4b|finetune-qwen3-8b|finetune-qwen3-14b|finetune-qwen3-32b|finetune-qwen3-30b-a3b|finetune-qwen3-235b-a22b|finetune-qwen3.5-4b|finetune-qwen3.5-35b-a3b|pretrain|pretrain-llama3.1-8b|pretrain-qwen3-0.6b|pretrain-qwen3-1.7b|pretrain-qwen3-4b|pretrain-qwen3-8b|pretrain-qwen3-14b|pretrain-qwen3-32b|pretrain-qwen3-30b-a3b|benchmark-llama3.1-8b)$
  patch: |
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/containers/0/image
      value: localhost/shunter-trainer-efa:0.1.0
- target:
    kind: ClusterTrainingRuntime
    name: ^(torchtune-llama3.1-8b|torchtune-llama3.1-70b|torchtune-llama3.2-1b|torchtune-llama3.2-3b|torchtune-llama3.3-70b|torchtune-qwen2.5-1.5b)$
  patch: |
    - op: add
      path: /spec/template/spec/replicatedJobs/3/template/spec/template/spec/containers/0/image
      value: localhost/shunter-torchtune-efa:0.1.0
