"""A job's settings as overrides for torchtune, which passes over any key that it does not know."""

from collections.abc import Mapping

from shunter.api.errors import InvalidInput, Unsupported
from shunter.training.engines.torchtune import NULL, TuneSettings, tune_settings
from shunter.training.settings import check_known

FIELD = "spec.trainer.args"
_COMPONENTS = ("model", "optimizer", "lr_scheduler", "loss", "profiler")
_SCHEDULE = "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
_SIZES = "vocab_size num_layers num_heads num_kv_heads embed_dim intermediate_dim max_seq_len"
# Beside those that TuneSettings checks. A component that the job names may take any others.
_OTHER_KEYS = [
    *("ac_mode", "ac_option", "collate_fn", "cudnn_deterministic_mode", "custom_sharded_layers"),
    *("fsdp_reshard_after_forward", "log_peak_memory_stats", "low_cpu_ram"),
    *(f"model.{key}" for key in f"{_SIZES} attn_dropout norm_eps rope_base scale_factor".split()),
    *(f"optimizer.{key}" for key in ("betas", "eps", "amsgrad", "foreach")),
    *("lr_scheduler.num_cycles", "loss.num_output_chunks"),
    # The checkpointer finds these by itself.
    *("checkpointer.checkpoint_files", "checkpointer.model_type"),
]
_LACKING = (
    *("dataset.held_out", "run_val_every_n_steps", "lr_scheduler.type"),
    *("parallel.tensor", "parallel.pipeline", "tensor_parallel_dim"),
    *(
        "objective",
        "pretrain",
        "model.init",
        "dataset.max_tokens",
        "dataset.cache",
        "device_tflops",
    ),
)
_DECIDE_THE_COMMAND = ("model.lora", "model.apply", "model.quantize", "model.use", "global_batch")
_OWNED = (
    *("output_dir", "tokenizer", "checkpointer", "metric_logger"),
    *("resume_from_checkpoint", "save_adapter_weights_only", "enable_async_checkpointing"),
)


def canonical(values: Mapping[str, str]) -> dict[str, str]:
    """torchtune takes `loss=X` for `loss._component_=X`."""
    spelling = {key: f"{key}._component_" for key in _COMPONENTS}
    spelling["dataset._component_"] = "dataset"
    return {spelling.get(key, key): value for key, value in values.items()}


def checked(values: Mapping[str, str]) -> TuneSettings:
    # Kubernetes fills in $(VARIABLE) later, and `prepare` checks the result.
    return tune_settings({k: v for k, v in values.items() if "$(" not in v}, FIELD)


def check_keys(values: Mapping[str, str]) -> None:
    known = [*TuneSettings.keys(), *_OTHER_KEYS]
    for key, value in values.items():
        group = key.partition(".")[0]
        if key in _LACKING or (key, value) == ("dataset", "synthetic"):
            problem = (
                f"the torchtune runtimes have no {key if key in _LACKING else 'synthetic data'}"
            )
            raise Unsupported(FIELD, f"{problem}; remove it, or use a finetune runtime")
        if group in _OWNED and (key not in known or key == "tokenizer.path"):
            raise InvalidInput(FIELD, f"{key} belongs to the runtime; remove it")
        if group != "profiler" and not (group in _COMPONENTS and f"{group}._component_" in values):
            check_known(key, known, FIELD)
        if "$(" in value and key.startswith(_DECIDE_THE_COMMAND):
            raise InvalidInput(FIELD, f"{key} decides the command, so it cannot be a variable")
        if "=" in value and not is_for_prepare(key):
            raise InvalidInput(FIELD, f'torchtune cannot read the "=" in {key}; remove it')


def is_for_prepare(key: str) -> bool:
    return key.partition(".")[0] == "dataset" and key != "dataset.packed"


def in_torchtunes_terms(
    given: Mapping[str, str], defaults: Mapping[str, str], processes: int
) -> dict[str, str]:
    """`given`, less what only `prepare` reads, and with what torchtune needs to honour it."""
    settings = checked({**defaults, **given})
    values = {key: value for key, value in given.items() if not is_for_prepare(key)}
    # YAML has fewer spellings than we take, and would read any other as text.
    values |= {k: str(v) for k, v in settings.given.items() if k in values and isinstance(v, int)}
    if settings.enable_activation_offloading and (
        settings.device == "cpu" or not settings.enable_activation_checkpointing
    ):
        needs = "a GPU, and enable_activation_checkpointing=True"
        raise InvalidInput(FIELD, f"enable_activation_offloading needs {needs}")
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
    _settle_optimizer(values, defaults)
    return values


def _translate_steps(values: dict[str, str], settings: TuneSettings, processes: int) -> None:
    if steps := values.pop("max_steps", None):
        if (settings.epochs or 1) > 1:
            raise Unsupported(
                FIELD, "with epochs, torchtune has no max_steps; use max_steps_per_epoch"
            )
        values["max_steps_per_epoch"] = steps
    if values.pop("global_batch_size", None):
        share, rest = divmod(settings.global_batch_size, processes)
        if rest:
            problem = f"torchtune cannot deal global_batch_size evenly to {processes} processes"
            raise InvalidInput(FIELD, f"{problem}; use a multiple of that")
        largest = min(share, settings.batch_size, 4096)
        batch = next(size for size in range(largest, 0, -1) if not share % size)
        values |= {"batch_size": str(batch), "gradient_accumulation_steps": str(share // batch)}


def _settle_optimizer(values: dict[str, str], defaults: Mapping[str, str]) -> None:
    """Stepping inside the backward pass rules out accumulation and clipping."""
    merged = {**defaults, **values}
    clips = merged.get("clip_grad_norm", "null") not in NULL
    if merged.get("optimizer_in_bwd") == "True" and (
        clips or checked(merged).gradient_accumulation_steps > 1
    ):
        if "optimizer_in_bwd" in values:
            fix = "set gradient_accumulation_steps=1, and remove clip_grad_norm"
            raise InvalidInput(FIELD, f"optimizer_in_bwd cannot accumulate or clip; {fix}")
        values["optimizer_in_bwd"] = "False"
