"""The `key=value` settings of Shunter's training loop, in torchtune's spelling."""

from collections.abc import Iterable
from typing import Annotated, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from shunter.api.errors import InvalidInput, Unsupported, suggestion
from shunter.api.model import parse

MAX_SETTING_LENGTH = 20_000
_RESERVED = ("save_every_n_steps", "parallel.tensor", "parallel.pipeline")
_ONLY_FALSE = ("model.quantize_base", "model.use_dora")
_LORA_PREFIXES = ("model.lora_", "model.apply_lora_")


def _items(text: str) -> list[str]:
    items = (item.strip().strip("'\"") for item in text.strip("[] ").split(","))
    return [item for item in items if item]


def _mapping(text: str) -> object:
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError("must look like {input: question, output: answer}") from None


Positive = Annotated[int, Field(ge=1, le=2**31 - 1)]
AttentionModule = Literal["q_proj", "k_proj", "v_proj", "output_proj", "o_proj"]
Column = Literal["instruction", "input", "output", "system", "messages"]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    epochs: Positive | None = None
    max_steps: Positive | None = None
    global_batch_size: Positive = 8
    batch_size: Positive = 4
    seed: int = Field(0, ge=0, le=2**32 - 1)
    shuffle: bool = True
    dtype: Annotated[Literal["fp32", "bf16"], BeforeValidator(str.lower)] | None = None
    clip_grad_norm: float = Field(1.0, ge=0)
    enable_activation_checkpointing: bool = False
    # Kubeflow's SDK can send this name. The loss is the same cross-entropy either way.
    loss: Literal["torchtune.modules.loss.CEWithChunkedOutputLoss"] | None = None

    lr: float | None = Field(None, gt=0, alias="optimizer.lr")
    weight_decay: float = Field(0.0, ge=0, alias="optimizer.weight_decay")
    schedule: Literal["cosine", "linear", "constant"] = Field("cosine", alias="lr_scheduler.type")
    warmup_steps: int | None = Field(None, ge=0, alias="lr_scheduler.num_warmup_steps")
    max_seq_len: int | None = Field(None, ge=2, alias="tokenizer.max_seq_len")

    lora_rank: int = Field(8, ge=1, le=4096, alias="model.lora_rank")
    lora_alpha: float | None = Field(None, gt=0, alias="model.lora_alpha")
    lora_dropout: float = Field(0.0, ge=0, lt=1, alias="model.lora_dropout")
    lora_attn_modules: Annotated[list[AttentionModule], BeforeValidator(_items)] = Field(
        ["q_proj", "v_proj", "output_proj"], alias="model.lora_attn_modules"
    )
    apply_lora_to_mlp: bool = Field(True, alias="model.apply_lora_to_mlp")
    apply_lora_to_output: bool = Field(False, alias="model.apply_lora_to_output")
    quantize_base: bool = Field(False, alias="model.quantize_base")
    use_dora: bool = Field(False, alias="model.use_dora")

    dataset: Literal["torchtune.datasets.instruct_dataset"] | None = None
    source: Literal["json", "parquet"] | None = Field(None, alias="dataset.source")
    data_files: Annotated[list[str], BeforeValidator(_items)] = Field(
        [], alias="dataset.data_files"
    )
    data_dir: str | None = Field(None, alias="dataset.data_dir")
    split: str = Field("train", pattern=r"^\w+$", alias="dataset.split")
    column_map: Annotated[dict[Column, str], BeforeValidator(_mapping)] = Field(
        {}, alias="dataset.column_map"
    )
    new_system_prompt: str | None = Field(None, alias="dataset.new_system_prompt")
    train_on_input: bool = Field(False, alias="dataset.train_on_input")
    skip_unanswered: bool | None = Field(None, alias="dataset.skip_unanswered")

    @property
    def uses_lora(self) -> bool:
        given = (Settings.model_fields[name].alias or "" for name in self.model_fields_set)
        return any(key.startswith(_LORA_PREFIXES) for key in given)

    @property
    def learning_rate(self) -> float:
        return self.lr or (3e-4 if self.uses_lora else 2e-5)

    @property
    def lora_modules(self) -> list[str]:
        """As transformers names them."""
        attention = [name.replace("output_proj", "o_proj") for name in self.lora_attn_modules]
        mlp = ["gate_proj", "up_proj", "down_proj"] if self.apply_lora_to_mlp else []
        return sorted({*attention, *mlp, *(["lm_head"] if self.apply_lora_to_output else [])})


def parse_settings(entries: Iterable[str], field: str = "trainer.args") -> Settings:
    """A later entry wins, so a job's args override its runtime's command."""
    values = dict(_key_and_value(entry, field) for entry in entries)
    try:
        settings = parse(Settings, values)
    except InvalidInput as error:
        raise InvalidInput(field, f"{error.field} {error.problem}") from None
    for key in _ONLY_FALSE:
        if settings.model_dump(by_alias=True)[key]:
            raise Unsupported(field, f"{key} is not available in this release; remove it")
    if settings.uses_lora and not settings.lora_modules:
        raise InvalidInput(field, "model.lora_attn_modules is empty; list one, such as [q_proj]")
    return settings


def _key_and_value(entry: str, field: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in entry.partition("="))
    known = [info.alias or name for name, info in Settings.model_fields.items()]
    if len(entry) > MAX_SETTING_LENGTH:
        raise InvalidInput(field, f"{key[:40]} is over {MAX_SETTING_LENGTH:,} characters long")
    if key in _RESERVED:
        raise Unsupported(field, f"{key} is not available in this release; remove it")
    if not equals:
        raise InvalidInput(field, f'"{key[:80]}" is not key=value; write it like epochs=3')
    if key not in known:
        # `lr` is far from `optimizer.lr` letter by letter, but it is what was meant.
        same_ending = [name for name in known if name.endswith(f".{key}")]
        fix = suggestion(same_ending[0] if same_ending else key, known)
        raise InvalidInput(field, f'unknown key "{key[:80]}"; {fix}')
    return key, value
