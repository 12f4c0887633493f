"""What torchtune would crash on, or get wrong in silence. `prepare` checks it without torchtune."""

from collections.abc import Mapping
from typing import Any

from shunter.api.layout import Layout
from shunter.api.shape import Shape
from shunter.api.tune_settings import TuneSettings
from shunter_steps.step import StepError, log
from shunter_steps.token_store import TokenStore
from shunter_steps.tune.batches import sequences, step_size, steps_per_epoch

_NF4_UNIT = 64 * 256  # torchao quantizes the scales of its blocks in blocks too
_LLAMA3_ROPE = {
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
_OTHER_ENGINE = "use a finetune runtime"


def rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 keeps these together, and earlier releases apart."""
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = given.get("rope_type") or given.get("type") or "default"
    return {"rope_theta": config.get("rope_theta", 10_000), **given, "rope_type": kind}


def check_model(config: Mapping[str, Any], settings: TuneSettings, layout: Layout) -> None:
    shape, rope = Shape.of(config), rope_of(config)
    is_llama3_rope = rope["rope_type"] == "llama3" and _LLAMA3_ROPE.items() <= rope.items()
    lacks = {
        f"{shape.family} models": shape.family not in ("llama", "qwen2"),
        "this head_dim": shape.head_size * shape.heads != shape.hidden,
        "biases in a Llama": config.get("attention_bias") or config.get("mlp_bias"),
        "this hidden_act": config.get("hidden_act", "silu") != "silu",
        "a sliding window": config.get("use_sliding_window"),
        "this RoPE scaling": rope["rope_type"] != "default" and not is_llama3_rope,
    }
    if lacking := next((what for what, applies in lacks.items() if applies), None):
        raise StepError(f"the torchtune runtimes do not support {lacking}; {_OTHER_ENGINE}")
    unit = _NF4_UNIT * layout.processes
    for name, (rows, columns) in shape.projections.items() if settings.quantize_base else ():
        if rows * columns % unit:
            raise StepError(
                f"model.quantize_base: on {layout.processes} process(es) torchtune needs a "
                f"multiple of {unit:,} weights in each matrix, and {name} is {rows} x {columns}; "
                f"remove the setting, or {_OTHER_ENGINE}"
            )


def check_steps(store: TokenStore, settings: TuneSettings, layout: Layout) -> None:
    if not (per_epoch := steps_per_epoch(store, settings, layout.processes)):
        raise StepError(
            f"torchtune would take no step: one needs {step_size(settings, layout.processes)} "
            f"sequences (batch_size={settings.batch_size} x gradient_accumulation_steps="
            f"{settings.gradient_accumulation_steps} x {layout.processes} process(es)), and the "
            f"data gives {sequences(store, settings)}; lower those, or add data"
        )
    steps = per_epoch * (settings.epochs or 1)
    if per_epoch < (settings.max_steps_per_epoch or 0):
        log.warning("Warning: the data lasts for %d steps; raise epochs for more", per_epoch)
    if steps <= (settings.warmup_steps or 0):
        log.warning(
            "Warning: all %d steps fall within the warm-up, so the model will learn little; "
            "lower lr_scheduler.num_warmup_steps from %d",
            steps,
            settings.warmup_steps,
        )
