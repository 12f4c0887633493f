# Each row of `runtimes` becomes one ClusterTrainingRuntime in generated/, through its engine's
# template. Run `make generate` after a change. A test checks that each row's defaults fit 80 GB
# GPUs, its memory and its storage, and that Shunter's loop has the memory to save in the background.
dataset: hf://tatsu-lab/alpaca
corpus: hf://HuggingFaceFW/fineweb/sample/10BT

# Sizes are here so that `shunter plan` and benchmarks need no network. Other jobs read config.json.
# [family, layers, hidden, heads, key-value heads, head size, intermediate, vocabulary, tied, context]
# Any further keys of config.json follow. Of a multimodal model, all are the text model's.
models:
  HuggingFaceTB/SmolLM2-135M-Instruct: [llama, 30, 576, 9, 3, 64, 1536, 49152, true, 8192]
  google/gemma-3-4b-it: [gemma3_text, 34, 2560, 8, 4, 256, 10240, 262208, true, 131072, &gemma3 {sliding_window: 1024}]
  google/gemma-3-12b-it: [gemma3_text, 48, 3840, 16, 8, 256, 15360, 262208, true, 131072, *gemma3]
  google/gemma-3-27b-it: [gemma3_text, 62, 5376, 32, 16, 128, 21504, 262208, true, 131072, *gemma3]
  meta-llama/Llama-3.1-8B-Instruct: [llama, 32, 4096, 32, 8, 128, 14336, 128256, false, 131072]
  meta-llama/Llama-3.1-70B-Instruct: [llama, 80, 8192, 64, 8, 128, 28672, 128256, false, 131072]
  meta-llama/Llama-3.1-405B-Instruct: [llama, 126, 16384, 128, 8, 128, 53248, 128256, false, 131072]
  meta-llama/Llama-3.2-1B-Instruct: [llama, 16, 2048, 32, 8, 64, 8192, 128256, true, 131072]
  meta-llama/Llama-3.2-3B-Instruct: [llama, 28, 3072, 24, 8, 128, 8192, 128256, true, 131072]
  meta-llama/Llama-3.3-70B-Instruct: [llama, 80, 8192, 64, 8, 128, 28672, 128256, false, 131072]
  openai/gpt-oss-20b: [gpt_oss, 24, 2880, 64, 8, 64, 2880, 201088, false, 131072, {num_local_experts: 32, num_experts_per_tok: 4, sliding_window: 128}]
  Qwen/Qwen2.5-1.5B-Instruct: [qwen2, 28, 1536, 12, 2, 128, 8960, 151936, true, 32768]
  Qwen/Qwen3-0.6B: [qwen3, 28, 1024, 16, 8, 128, 3072, 151936, true, 40960]
  Qwen/Qwen3-1.7B: [qwen3, 28, 2048, 16, 8, 128, 6144, 151936, true, 40960]
  Qwen/Qwen3-4B: [qwen3, 36, 2560, 32, 8, 128, 9728, 151936, true, 40960]
  Qwen/Qwen3-8B: [qwen3, 36, 4096, 32, 8, 128, 12288, 151936, false, 40960]
  Qwen/Qwen3-14B: [qwen3, 40, 5120, 40, 8, 128, 17408, 151936, false, 40960]
  Qwen/Qwen3-32B: [qwen3, 64, 5120, 64, 8, 128, 25600, 151936, false, 40960]
  Qwen/Qwen3-30B-A3B: [qwen3_moe, 48, 2048, 32, 4, 128, 6144, 151936, false, 40960, &qwen3_moe {num_experts: 128, num_experts_per_tok: 8, norm_topk_prob: true, moe_intermediate_size: 768}]
  Qwen/Qwen3-235B-A22B: [qwen3_moe, 94, 4096, 64, 4, 128, 12288, 151936, false, 40960, {<<: *qwen3_moe, moe_intermediate_size: 1536}]
  Qwen/Qwen3.5-4B: [qwen3_5_text, 32, 2560, 16, 4, 256, 9216, 248320, true, 262144, &qwen3_5 {full_attention_interval: 4, linear_num_key_heads: 16, linear_num_value_heads: 32}]
  Qwen/Qwen3.5-35B-A3B: [qwen3_5_moe_text, 40, 2048, 16, 2, 256, 512, 248320, false, 262144, {<<: *qwen3_5, num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 512, shared_expert_intermediate_size: 512}]

# `gpus` and `memory` are for each node. Memory and storage are in GiB. The exporter needs `export_memory`
# for a model whose largest tensor has over a billion numbers.
runtimes:
  - {name: torch-distributed, engine: nodes, policy: torch, image: trainer}
  - {name: jax-distributed, engine: nodes, policy: jax, image: jax}
  - {name: xgboost-distributed, engine: nodes, policy: xgboost, image: xgboost}
  - {name: deepspeed-distributed, engine: mpi}

  - {name: finetune, engine: finetune, model: HuggingFaceTB/SmolLM2-135M-Instruct, storage: 20, global_batch_size: 8}
  - {name: finetune-gemma3-4b, engine: finetune, model: google/gemma-3-4b-it, gpus: 2, memory: 80, storage: 180, global_batch_size: 32}
  - {name: finetune-gemma3-12b, engine: finetune, model: google/gemma-3-12b-it, gpus: 8, memory: 256, storage: 550, global_batch_size: 32}
  - {name: finetune-gemma3-27b, engine: finetune, model: google/gemma-3-27b-it, nodes: 2, gpus: 8, memory: 288, storage: 1200, export_memory: 24, global_batch_size: 64}
  - {name: finetune-gpt-oss-20b, engine: finetune, model: openai/gpt-oss-20b, gpus: 8, memory: 384, storage: 950, global_batch_size: 32, settings: [parallel.expert=8]}
  - {name: finetune-llama3.1-8b, engine: finetune, model: meta-llama/Llama-3.1-8B-Instruct, gpus: 4, memory: 160, storage: 350, global_batch_size: 32}
  - {name: finetune-llama3.1-70b, engine: finetune, model: meta-llama/Llama-3.1-70B-Instruct, nodes: 4, gpus: 8, memory: 320, storage: 3000, global_batch_size: 128}
  - {name: finetune-llama3.1-405b, engine: finetune, model: meta-llama/Llama-3.1-405B-Instruct, nodes: 32, gpus: 8, memory: 288, storage: 17500, export_memory: 32, global_batch_size: 256, settings: [parallel.tensor=8]}
  - {name: finetune-llama3.2-1b, engine: finetune, model: meta-llama/Llama-3.2-1B-Instruct, gpus: 1, memory: 24, storage: 60, global_batch_size: 32}
  - {name: finetune-llama3.2-3b, engine: finetune, model: meta-llama/Llama-3.2-3B-Instruct, gpus: 1, memory: 56, storage: 150, global_batch_size: 32}
  - {name: finetune-llama3.3-70b, engine: finetune, model: meta-llama/Llama-3.3-70B-Instruct, nodes: 4, gpus: 8, memory: 320, storage: 3000, global_batch_size: 128}
  - {name: finetune-qwen3-0.6b, engine: finetune, model: Qwen/Qwen3-0.6B, gpus: 1, memory: 16, storage: 40, global_batch_size: 32}
  - {name: finetune-qwen3-1.7b, engine: finetune, model: Qwen/Qwen3-1.7B, gpus: 1, memory: 32, storage: 80, global_batch_size: 32}
  - {name: finetune-qwen3-4b, engine: finetune, model: Qwen/Qwen3-4B, gpus: 2, memory: 80, storage: 180, global_batch_size: 32}
  - {name: finetune-qwen3-8b, engine: finetune, model: Qwen/Qwen3-8B, gpus: 4, memory: 160, storage: 350, global_batch_size: 32}
  - {name: finetune-qwen3-14b, engine: finetune, model: Qwen/Qwen3-14B, gpus: 8, memory: 288, storage: 650, global_batch_size: 32}
  - {name: finetune-qwen3-32b, engine: finetune, model: Qwen/Qwen3-32B, nodes: 2, gpus: 8, memory: 320, storage: 1400, global_batch_size: 64}
  - {name: finetune-qwen3-30b-a3b, engine: finetune, model: Qwen/Qwen3-30B-A3B, nodes: 2, gpus: 8, memory: 320, storage: 1350, global_batch_size: 64, settings: [parallel.expert=8]}
  - {name: finetune-qwen3-235b-a22b, engine: finetune, model: Qwen/Qwen3-235B-A22B, nodes: 16, gpus: 8, memory: 320, storage: 10200, export_memory: 48, global_batch_size: 512, settings: [parallel.expert=8]}
  - {name: finetune-qwen3.5-4b, engine: finetune, model: Qwen/Qwen3.5-4B, gpus: 2, memory: 80, storage: 200, global_batch_size: 32}
  - {name: finetune-qwen3.5-35b-a3b, engine: finetune, model: Qwen/Qwen3.5-35B-A3B, nodes: 2, gpus: 8, memory: 336, storage: 1550, global_batch_size: 64, settings: [parallel.expert=8]}

  # `layout` is [tensor, pipeline].
  - {name: pretrain, engine: pretrain, model: HuggingFaceTB/SmolLM2-135M-Instruct, storage: 20, global_batch_size: 8, length: 256, steps: 20}
  - &llama31_8b {name: pretrain-llama3.1-8b, engine: pretrain, model: meta-llama/Llama-3.1-8B, gpus: 8, memory: 192, storage: 400, global_batch_size: 128}
  - &qwen3_600m {name: pretrain-qwen3-0.6b, engine: pretrain, model: Qwen/Qwen3-0.6B, gpus: 1, memory: 16, storage: 40, global_batch_size: 32}
  - &qwen3_1p7b {name: pretrain-qwen3-1.7b, engine: pretrain, model: Qwen/Qwen3-1.7B, gpus: 1, memory: 32, storage: 90, global_batch_size: 32}
  - &qwen3_4b {name: pretrain-qwen3-4b, engine: pretrain, model: Qwen/Qwen3-4B, layout: [2, 1], gpus: 2, memory: 80, storage: 190, global_batch_size: 32}
  - &qwen3_8b {name: pretrain-qwen3-8b, engine: pretrain, model: Qwen/Qwen3-8B, layout: [4, 1], gpus: 4, memory: 160, storage: 400, global_batch_size: 32}
  - &qwen3_14b {name: pretrain-qwen3-14b, engine: pretrain, model: Qwen/Qwen3-14B, layout: [8, 1], gpus: 8, memory: 288, storage: 700, global_batch_size: 32}
  - &qwen3_32b {name: pretrain-qwen3-32b, engine: pretrain, model: Qwen/Qwen3-32B, layout: [8, 2], nodes: 2, gpus: 8, memory: 320, storage: 1500, global_batch_size: 32}
  - {name: pretrain-qwen3-30b-a3b, engine: pretrain, model: Qwen/Qwen3-30B-A3B, nodes: 2, gpus: 8, memory: 320, storage: 1400, global_batch_size: 128, settings: [parallel.expert=8]}
  - {name: benchmark-llama3.1-8b, engine: pretrain, model: meta-llama/Llama-3.1-8B, gpus: 8, cpus: 32, memory: 596, storage: 100, global_batch_size: 128, steps: 50, settings: [dataset=synthetic]}

  # Each is the row above of the same model, with one of Megatron-Bridge's recipes and the memory for its saves.
  - {<<: *llama31_8b, name: megatron-llama3.1-8b, engine: megatron, memory: 288, recipe: llama31_8b_pretrain_config}
  - {<<: *qwen3_600m, name: megatron-qwen3-0.6b, engine: megatron, memory: 24, recipe: qwen3_600m_pretrain_config}
  - {<<: *qwen3_1p7b, name: megatron-qwen3-1.7b, engine: megatron, memory: 60, recipe: qwen3_1p7b_pretrain_config}
  - {<<: *qwen3_4b, name: megatron-qwen3-4b, engine: megatron, memory: 128, recipe: qwen3_4b_pretrain_config}
  - {<<: *qwen3_8b, name: megatron-qwen3-8b, engine: megatron, memory: 256, recipe: qwen3_8b_pretrain_config}
  - {<<: *qwen3_14b, name: megatron-qwen3-14b, engine: megatron, memory: 448, recipe: qwen3_14b_pretrain_config}
  - {<<: *qwen3_32b, name: megatron-qwen3-32b, engine: megatron, memory: 512, recipe: qwen3_32b_pretrain_config, settings: [enable_activation_checkpointing=true]}

  # Each takes all the chips and EFA interfaces of its `instance`.
  - {name: trainium-llama3.1-8b, engine: trainium, model: meta-llama/Llama-3.1-8B, layout: [8, 1], instance: trn1.32xlarge, memory: 448, cpus: 96, storage: 350, global_batch_size: 128, settings: [enable_activation_checkpointing=true]}
  - {name: trainium-distributed, engine: trainium-script, instance: trn1.32xlarge, memory: 448, cpus: 96, storage: 100}

  # `config` is the start of the names of torchtune's configs.
  - {name: torchtune-llama3.1-8b, engine: torchtune, model: meta-llama/Llama-3.1-8B-Instruct, config: llama3_1/8B, gpus: 4, memory: 96, storage: 200}
  - {name: torchtune-llama3.1-70b, engine: torchtune, model: meta-llama/Llama-3.1-70B-Instruct, config: llama3_1/70B, nodes: 2, gpus: 8, memory: 768, storage: 1700}
  - {name: torchtune-llama3.2-1b, engine: torchtune, model: meta-llama/Llama-3.2-1B-Instruct, config: llama3_2/1B, gpus: 2, memory: 24, storage: 40}
  - {name: torchtune-llama3.2-3b, engine: torchtune, model: meta-llama/Llama-3.2-3B-Instruct, config: llama3_2/3B, gpus: 2, memory: 48, storage: 90}
  - {name: torchtune-llama3.3-70b, engine: torchtune, model: meta-llama/Llama-3.3-70B-Instruct, config: llama3_3/70B, nodes: 2, gpus: 8, memory: 512, storage: 1700}
  - {name: torchtune-qwen2.5-1.5b, engine: torchtune, model: Qwen/Qwen2.5-1.5B-Instruct, config: qwen2_5/1.5B, gpus: 2, memory: 24, storage: 50}
  # It borrows Llama's configs, whose accumulation and warm-up are too much for a CPU's few steps.
  - name: torchtune-smollm2-135m
    engine: torchtune
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    config: llama3_2/1B
    storage: 20
    settings: [batch_size=2, gradient_accumulation_steps=1, lr_scheduler.num_warmup_steps=0]
