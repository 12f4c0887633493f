"""The part of a torchtune config that Shunter reads: to check it, and to size the run."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from shunter.api.layout import Engine
from shunter.api.settings import Positive, Settings, parse_settings, split_entries, validated

CHUNKED_LOSS = "torchtune.modules.loss.CEWithChunkedOutputLoss"
NULL = ("null", "None")
_NULLABLE = ("seed", "clip_grad_norm", "max_steps_per_epoch", "tokenizer.max_seq_len")


class TuneSettings(Settings):
    gradient_accumulation_steps: Positive = 1
    max_steps_per_epoch: Positive | None = None
    log_every_n_steps: Positive = 1
    device: Literal["cuda", "cpu"] | None = None
    loss_class: str = Field(CHUNKED_LOSS, alias="loss._component_")
    optimizer_class: str = Field("torch.optim.AdamW", alias="optimizer._component_")
    fused: bool = Field(False, alias="optimizer.fused")
    optimizer_in_bwd: bool = False
    enable_activation_offloading: bool = False
    fsdp_cpu_offload: bool = False
    dtype: Annotated[Literal["fp32", "bf16"], BeforeValidator(str.lower)] | None = None
    packed: bool = Field(False, alias="dataset.packed")


def tune_settings(values: Mapping[str, str], field: str = "trainer.args") -> TuneSettings:
    """Keys that only torchtune reads are passed over."""
    known = {
        key: value for key, value in values.items() if key not in _NULLABLE or value not in NULL
    }
    return validated(TuneSettings, known, field)


def settings_of(engine: Engine, entries: Iterable[str], field: str = "trainer.args") -> Settings:
    if engine is Engine.TORCHTUNE:
        return tune_settings(split_entries(entries, field), field)
    return parse_settings(entries, field)
