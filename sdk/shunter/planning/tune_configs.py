"""The configs that torchtune 0.6.1 ships for Shunter's models. A test compares the two."""

_ADAMW = {"optimizer._component_": "torch.optim.AdamW", "optimizer.fused": "True"}
_PAGED = {"optimizer._component_": "bitsandbytes.optim.PagedAdamW8bit", "optimizer_in_bwd": "True"}
_OFFLOADED = _ADAMW | {"optimizer.fused": "False", "fsdp_cpu_offload": "True"}
_PACKED = {"dataset.packed": "True", "tokenizer.max_seq_len": "1024", "compile": "True"}


def _full(
    batch: int, accumulation: int, checkpointing: bool, rest: dict[str, str] = _ADAMW
) -> dict[str, str]:
    return {
        "batch_size": str(batch),
        "gradient_accumulation_steps": str(accumulation),
        "enable_activation_checkpointing": str(checkpointing),
        **rest,
    }


def _lora(batch: int, accumulation: int, checkpointing: bool, rank: int) -> dict[str, str]:
    adapter = {"model.lora_rank": str(rank), "lr_scheduler.num_warmup_steps": "100"}
    return _full(batch, accumulation, checkpointing) | adapter


# The defaults of torchtune 0.6.1 that decide step count and memory. A test compares them.
CONFIGS = {
    "llama3_1/8B_full": _full(2, 1, True),
    "llama3_1/8B_full_single_device": _full(2, 1, True, _PAGED),
    "llama3_1/8B_lora": _lora(2, 8, False, 8),
    "llama3_1/8B_lora_single_device": _lora(2, 8, True, 8),
    "llama3_1/8B_qlora_single_device": _lora(2, 8, True, 8),
    "llama3_1/70B_full": _full(2, 1, True, _OFFLOADED),
    "llama3_1/70B_lora": _lora(2, 1, True, 16),
    "llama3_2/1B_full": _full(4, 8, False),
    "llama3_2/1B_full_single_device": _full(4, 1, False, _PAGED),
    "llama3_2/1B_lora": _lora(4, 8, False, 64),
    "llama3_2/1B_lora_single_device": _lora(4, 8, False, 64),
    "llama3_2/1B_qlora_single_device": _lora(4, 8, False, 64),
    "llama3_2/3B_full": _full(4, 8, True),
    "llama3_2/3B_full_single_device": _full(4, 1, True, _PAGED),
    "llama3_2/3B_lora": _lora(4, 8, False, 64),
    "llama3_2/3B_lora_single_device": _lora(4, 8, True, 64),
    "llama3_2/3B_qlora_single_device": _lora(4, 8, True, 64),
    "llama3_3/70B_full": _full(2, 1, True, _OFFLOADED),
    "llama3_3/70B_full_multinode": _full(4, 1, True, _ADAMW | _PACKED),
    "llama3_3/70B_lora": _lora(2, 1, True, 16),
    "llama3_3/70B_qlora": _lora(2, 1, True, 16),
    "qwen2_5/1.5B_full": _full(2, 1, True),
    "qwen2_5/1.5B_full_single_device": _full(
        4, 1, True, _PAGED | {"optimizer._component_": "bitsandbytes.optim.PagedAdamW"}
    ),
    "qwen2_5/1.5B_lora": _lora(2, 8, False, 32),
    "qwen2_5/1.5B_lora_single_device": _lora(2, 8, False, 32),
}
MODELS = sorted({name[: name.index("B_") + 1] for name in CONFIGS})


def config_for(model: str, method: str, nodes: int, single: bool) -> str:
    """Return the config that Kubeflow would choose, or else the nearest one that exists."""
    shape = "_single_device" if single else "_multinode" if nodes > 1 else ""
    kinds = {"full": ["full"], "qlora": ["qlora", "lora"]}.get(method, ["lora"])
    names = [f"{model}_{kind}{suffix}" for suffix in (shape, "") for kind in kinds]
    return next((name for name in names if name in CONFIGS), names[0])
