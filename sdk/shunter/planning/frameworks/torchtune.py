"""Builds torchtune's `tune run` command, and translates a job's settings into its overrides."""

import re
from collections.abc import Mapping, Sequence

from shunter.api.errors import InvalidInput, Unsupported
from shunter.api.names import DATASET_PATH, MASTER_PORT, TUNE_COMPONENTS, Role
from shunter.planning.draft import JobDraft, StepDraft, set_values
from shunter.planning.frameworks.base import Launch
from shunter.planning.resources import gpu_count
from shunter.training.engines.torchtune import NULL, TorchtuneSpec, TuneSettings, tune_settings
from shunter.training.settings import (
    ARGS_FIELD,
    EVALUATION_KEYS,
    check_known,
    split_entries,
)
from shunter.training.values import ALL_LINEAR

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


# The defaults of torchtune 0.6.1 that decide step count and memory, and the learning rates that
# differ from the loop's. A test compares them.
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
    "qwen2_5/1.5B_lora": _lora(2, 8, False, 32) | {"optimizer.lr": "2e-5"},
    "qwen2_5/1.5B_lora_single_device": _lora(2, 8, False, 32) | {"optimizer.lr": "2e-3"},
}
MODELS = sorted({name[: name.index("B_") + 1] for name in CONFIGS})


def config_for(model: str, method: str, nodes: int, single: bool) -> str:
    """Return the config that Kubeflow would choose, or else the nearest one that exists."""
    shape = "_single_device" if single else "_multinode" if nodes > 1 else ""
    kinds = {"full": ["full"], "qlora": ["qlora", "lora"]}.get(method, ["lora"])
    names = [f"{model}_{kind}{suffix}" for suffix in (shape, "") for kind in kinds]
    return next((name for name in names if name in CONFIGS), names[0])


TUNE_RUN = ["tune", "run"]
_COMPONENTS = ("model", "optimizer", "lr_scheduler", "loss", "profiler")
_SCHEDULE = "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
_SIZES = "vocab_size num_layers num_heads num_kv_heads embed_dim intermediate_dim max_seq_len"
# Valid keys that TuneSettings does not check. A component that the job names may take any key.
_OTHER_KEYS = [
    *("ac_mode", "ac_option", "collate_fn", "cudnn_deterministic_mode", "custom_sharded_layers"),
    *("fsdp_reshard_after_forward", "log_peak_memory_stats", "low_cpu_ram"),
    *(f"model.{key}" for key in f"{_SIZES} attn_dropout norm_eps rope_base scale_factor".split()),
    *(f"optimizer.{key}" for key in ("betas", "eps", "amsgrad", "foreach")),
    *("lr_scheduler.num_cycles", "loss.num_output_chunks"),
    # The checkpointer finds these by itself.
    *("checkpointer.checkpoint_files", "checkpointer.model_type"),
]
_UNSUPPORTED_KEYS = (
    *("dataset.held_out", "run_val_every_n_steps", "lr_scheduler.type", "device_tflops"),
    *EVALUATION_KEYS,
    *("parallel.tensor", "parallel.pipeline", "tensor_parallel_dim", "dataset.weights"),
    *("objective", "pretrain", "model.init", "dataset.max_tokens", "dataset.cache"),
)
_COMMAND_KEYS = ("model.lora", "model.apply", "model.quantize", "model.use", "global_batch")
_RUNTIME_KEYS = (
    *("output_dir", "tokenizer", "checkpointer", "metric_logger"),
    *("resume_from_checkpoint", "save_adapter_weights_only", "enable_async_checkpointing"),
)
_WORKER = "shunter-tune-worker"
_CPU_OVERRIDES = {
    "device": "cpu",
    "dtype": "fp32",
    "optimizer._component_": "torch.optim.AdamW",  # the paged ones need CUDA
    "compile": "False",
    "fsdp_cpu_offload": "False",
}
_PATHS = ("output_dir", "tokenizer.path", "tokenizer.merges_file", "checkpointer.checkpoint_dir")
_CONFIG = re.compile(r"(\w+/[\d.]+B)_\w+")


def runs_torchtune(draft: JobDraft) -> bool:
    """True for the bare `tune run` of Kubeflow's SDK, or for a Shunter torchtune runtime's own."""
    return draft.spec.command == TUNE_RUN if draft.spec.command else _is_shunters(draft.trainer)


def tune_launch(draft: JobDraft, processes_per_node: int | None) -> Launch:
    """Build the whole `tune run` command: recipe, config and overrides."""
    step = draft.trainer
    single = step.pods_per_job == 1 and 1 in (processes_per_node, gpu_count(step.main))
    if not _is_shunters(step):
        return _on_kubeflows_runtime(draft, single)
    if not single:
        set_values(step.main, {"PYTHON_EXEC": _WORKER})
    return _on_shunters_runtime(draft, single, 1 if single else processes_per_node or 1)


def _is_shunters(step: StepDraft) -> bool:
    command, dataset = step.main.get("command", []), f"dataset._component_={TUNE_COMPONENTS}."
    return command[:2] == TUNE_RUN and any(word.startswith(dataset) for word in command)


def _on_shunters_runtime(draft: JobDraft, single: bool, processes_per_node: int) -> Launch:
    step = draft.trainer
    fixed: dict[str, str] = {}
    preferred: dict[str, str] = {}
    for key, value in _entries(step.main["command"]).items():
        owned = key in _PATHS or key.startswith(("dataset.", "checkpointer."))
        (fixed if owned or TUNE_COMPONENTS in value else preferred)[key] = value
    asked = _canonical(split_entries(step.main.get("args", []), ARGS_FIELD))
    _check_keys(asked)
    asked = _with_lora_targets(asked)
    given = _canonical(preferred) | asked
    method = _parse(given).method
    command = _command(draft, method, single)
    for_cpu = {} if gpu_count(step.main) else _CPU_OVERRIDES
    fixed |= for_cpu
    if method != "full":
        # Only torchtune can merge its 4-bit weights. Otherwise the exporter merges, on a CPU.
        fixed["save_adapter_weights_only"] = str(not method.startswith("q"))
    defaults = CONFIGS.get(command[-1], {}) | for_cpu
    overrides = _overrides(given, defaults, step.pods_per_job * processes_per_node)
    command += _as_words(fixed)
    # Only PyTorch's own optimizers take the config's `fused`.
    optimizer = given.get("optimizer._component_", "torch.optim.")
    if "optimizer.fused" in defaults and not optimizer.startswith("torch.optim."):
        command.append("~optimizer.fused")
    data = {key: value for key, value in given.items() if _is_for_prepare(key)}
    settings = _as_words(defaults | data | overrides)
    return Launch(command, _as_words(overrides), TorchtuneSpec.name, settings, processes_per_node)


def _on_kubeflows_runtime(draft: JobDraft, single: bool) -> Launch:
    command, args = draft.trainer.main.get("command", []), draft.trainer.main.get("args", [])
    asked = _entries(args)
    if path := next((key for key in _PATHS if key in asked), None):
        raise InvalidInput(ARGS_FIELD, f"{path} belongs to the runtime; remove it")
    known = {k: v for k, v in asked.items() if k.startswith("model.") or k == "epochs"}
    method = _parse(known).method
    kept = {key: value for key, value in _entries(command).items() if key in _PATHS}
    # Without these, each config downloads Alpaca and trains on that.
    if draft.step(Role.DATASET):
        if "dataset.source" not in asked:
            kept["dataset.source"] = DATASET_PATH
        elif not asked.keys() & {"dataset.data_dir", "dataset.data_files"}:
            kept["dataset.data_dir"] = DATASET_PATH
    return Launch([*_command(draft, method, single), *_as_words(kept)], args)


def _command(draft: JobDraft, method: str, single: bool) -> list[str]:
    """Return the start of the command, which ends with the config's name."""
    family = "full" if method == "full" else "lora"
    recipe = f"{family}_finetune_{'single_device' if single else 'distributed'}"
    endpoint = [] if single else [f"--rdzv_endpoint={draft.hostname(draft.trainer)}:{MASTER_PORT}"]
    config = config_for(_model(draft), method, draft.trainer.pods_per_job, single)
    return [*TUNE_RUN, *endpoint, recipe, "--config", config]


def _model(draft: JobDraft) -> str:
    """Return the model of the runtime's config, or else the one in the runtime's name."""
    for word in draft.trainer.main.get("command", []):
        if found := _CONFIG.fullmatch(word):
            return found[1]
    parts = draft.runtime.name.split("-")
    model = f"{parts[1].replace('.', '_')}/{parts[2].upper()}" if len(parts) == 3 else ""
    if model not in MODELS:
        raise Unsupported(
            "spec.runtimeRef.name",
            "`tune run` needs to know the model; give the runtime's command a config such as "
            "--config llama3_2/1B_full, or name the runtime like torchtune-llama3.2-1b",
        )
    return model


def _as_words(values: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


def _entries(words: Sequence[str]) -> dict[str, str]:
    overrides = (word for word in words if "=" in word and word[0] not in "-~")
    return split_entries(overrides, ARGS_FIELD)


def _canonical(values: Mapping[str, str]) -> dict[str, str]:
    """Expand short keys: torchtune accepts `loss=X` for `loss._component_=X`."""
    spelling = {key: f"{key}._component_" for key in _COMPONENTS}
    spelling["dataset._component_"] = "dataset"
    return {spelling.get(key, key): value for key, value in values.items()}


def _parse(values: Mapping[str, str]) -> TuneSettings:
    # Kubernetes fills in $(VARIABLE) later, and `prepare` checks the result.
    return tune_settings({k: v for k, v in values.items() if "$(" not in v}, ARGS_FIELD)


def _check_keys(values: Mapping[str, str]) -> None:
    """Refuse unknown and unsupported keys, which torchtune would silently ignore."""
    known = [*TuneSettings.keys(), *_OTHER_KEYS]
    for key, value in values.items():
        group = key.partition(".")[0]
        if key in _UNSUPPORTED_KEYS or (key, value) == ("dataset", "synthetic"):
            what = key if key in _UNSUPPORTED_KEYS else "synthetic data"
            what += f"={value[:40]}" if key == "objective" else ""
            problem = f"the torchtune runtimes have no {what}"
            raise Unsupported(ARGS_FIELD, f"{problem}; remove it, or use a finetune runtime")
        if group in _RUNTIME_KEYS and (key not in known or key == "tokenizer.path"):
            raise InvalidInput(ARGS_FIELD, f"{key} belongs to the runtime; remove it")
        if group != "profiler" and not (group in _COMPONENTS and f"{group}._component_" in values):
            check_known([key], known, ARGS_FIELD)
        if "$(" in value and key.startswith(_COMMAND_KEYS):
            raise InvalidInput(ARGS_FIELD, f"{key} decides the command, so it cannot be a variable")
        if "=" in value and not _is_for_prepare(key):
            raise InvalidInput(ARGS_FIELD, f'torchtune cannot read the "=" in {key}; remove it')


def _with_lora_targets(values: dict[str, str]) -> dict[str, str]:
    """Translate model.lora_target_modules into the two keys that torchtune has for it."""
    if not (targets := (settings := _parse(values)).lora_target_modules):
        return values
    replacement = {
        "model.lora_attn_modules": "[q_proj,k_proj,v_proj,output_proj]",
        "model.apply_lora_to_mlp": "True",
    }
    if targets != [ALL_LINEAR] or replacement.keys() & settings.given.keys():
        problem = f"the torchtune runtimes take only model.lora_target_modules={ALL_LINEAR}"
        raise Unsupported(ARGS_FIELD, f"{problem}; use either that, or {' and '.join(replacement)}")
    return {k: v for k, v in values.items() if k != "model.lora_target_modules"} | replacement


def _is_for_prepare(key: str) -> bool:
    is_data = key.partition(".")[0] == "dataset" and key != "dataset.packed"
    return is_data or key.startswith(("tokenizer.chat_template", "export."))


def _overrides(
    given: Mapping[str, str], defaults: Mapping[str, str], processes: int
) -> dict[str, str]:
    """Translate the job's settings into overrides, without those that only `prepare` reads."""
    settings = _parse({**defaults, **given})
    values = {key: value for key, value in given.items() if not _is_for_prepare(key)}
    # Normalize booleans and integers: YAML would read some accepted spellings as strings.
    values |= {k: str(v) for k, v in settings.given.items() if k in values and isinstance(v, int)}
    if settings.enable_activation_offloading and (
        settings.device == "cpu" or not settings.enable_activation_checkpointing
    ):
        needs = "a GPU, and enable_activation_checkpointing=True"
        raise InvalidInput(ARGS_FIELD, f"enable_activation_offloading needs {needs}")
    if "dtype" in values and settings.dtype:
        values["dtype"] = settings.dtype
    if modules := values.get("model.lora_attn_modules", "") and settings.lora_attn_modules:
        spelled = ",".join("output_proj" if name == "o_proj" else name for name in modules)
        values["model.lora_attn_modules"] = f"[{spelled}]"
    if not settings.uses_lora:
        values.pop("model.use_dora", None)
        values.pop("model.quantize_base", None)
        if any(key.startswith("lr_scheduler.") for key in values):  # the full configs have none
            values.setdefault("lr_scheduler._component_", _SCHEDULE)
    if "clip_grad_norm" in values and not settings.clip_grad_norm:
        values["clip_grad_norm"] = "null"
    _translate_steps(values, settings, processes)
    _resolve_optimizer_in_bwd(values, defaults)
    return values


def _translate_steps(values: dict[str, str], settings: TuneSettings, processes: int) -> None:
    if steps := values.pop("max_steps", None):
        if (settings.epochs or 1) > 1:
            problem = "torchtune cannot combine epochs and max_steps; use max_steps_per_epoch"
            raise Unsupported(ARGS_FIELD, problem)
        values["max_steps_per_epoch"] = steps
    if values.pop("global_batch_size", None):
        share, rest = divmod(settings.global_batch_size, processes)
        if rest:
            problem = f"global_batch_size does not divide among {processes} processes"
            raise InvalidInput(ARGS_FIELD, f"{problem}; use a multiple of that")
        largest = min(share, settings.batch_size, 4096)
        batch = next(size for size in range(largest, 0, -1) if not share % size)
        values |= {"batch_size": str(batch), "gradient_accumulation_steps": str(share // batch)}


def _resolve_optimizer_in_bwd(values: dict[str, str], defaults: Mapping[str, str]) -> None:
    """Turn off `optimizer_in_bwd` if the job accumulates or clips gradients, which it forbids."""
    merged = {**defaults, **values}
    clips = merged.get("clip_grad_norm", "null") not in NULL
    if merged.get("optimizer_in_bwd") == "True" and (
        clips or _parse(merged).gradient_accumulation_steps > 1
    ):
        if "optimizer_in_bwd" in values:
            fix = "set gradient_accumulation_steps=1, and remove clip_grad_norm"
            raise InvalidInput(ARGS_FIELD, f"optimizer_in_bwd cannot accumulate or clip; {fix}")
        values["optimizer_in_bwd"] = "False"
