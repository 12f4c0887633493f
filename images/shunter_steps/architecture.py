"""A model's structure without its weights, and whether Shunter's loop can train it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from shunter.api.parallelism import check_shape
from shunter.api.settings import Settings
from shunter.api.shape import Shape
from shunter_steps.base_weights import BaseWeights, parameter_names
from shunter_steps.step import StepError

# Examples share a sequence, and only our attention function keeps them apart. A family is listed
# once a test shows that it mixes tokens nowhere else.
FAMILIES = ("gemma", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")


def model_config(folder: Path) -> Any:
    """With its family's defaults, which the file may leave out."""
    if not (folder / "config.json").exists():
        raise StepError("the model has no config.json; give the address of the model's folder")
    with _blaming_the_config():
        family = json.loads((folder / "config.json").read_bytes()).get("model_type")
        if family not in FAMILIES:
            raise StepError(f"{family} models are not supported; use one of {', '.join(FAMILIES)}")
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise StepError("the model's weights are quantized; use the original weights")
    return config


def empty_model(folder: Path) -> Any:
    """Parameters are on the meta device. Buffers, which no checkpoint holds, are real."""
    config = model_config(folder)
    with _blaming_the_config(), init_empty_weights(include_buffers=False), no_init_weights():
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    model.tie_weights()
    return model


@contextmanager
def _blaming_the_config() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise StepError(f"the model's config.json is not valid: {error}") from None


def check_trainable(model: Any, folder: Path, settings: Settings) -> None:
    check_shape(settings, Shape.of(config := model.config.to_dict()))
    if settings.tensor > 1 and (config.get("attention_bias") or config.get("mlp_bias")):
        raise StepError("parallel.tensor cannot cut an output projection with a bias; set it to 1")
    if not settings.from_scratch:
        weights = BaseWeights(folder)
        for parameter, names in parameter_names(model).items():
            weights.stored_name(names, tuple(parameter.shape))
    if settings.uses_lora:
        _check_lora_modules(model, settings)


def _check_lora_modules(model: Any, settings: Settings) -> None:
    linear = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
    }
    if missing := [name for name in settings.lora_modules if name not in linear]:
        raise StepError(
            f"{model.config.model_type} models have no {', '.join(missing)}; change "
            "model.lora_attn_modules or model.apply_lora_to_mlp, or train without LoRA"
        )
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    if settings.apply_lora_to_output and tied:
        raise StepError(
            "model.apply_lora_to_output needs an output layer of its own, but this model's is "
            "tied to its embeddings; remove the setting"
        )
