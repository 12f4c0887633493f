"""A model's structure without its weights, and whether Shunter's loop can train it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from shunter.api.layout import Layout
from shunter.api.model_rules import check_config, check_family
from shunter.api.settings import Settings
from shunter.api.shape import is_tied
from shunter_steps.base_weights import BaseWeights, parameter_names
from shunter_steps.model_directory import stored_config
from shunter_steps.step import StepError


def model_config(folder: Path) -> Any:
    """With its family's defaults, which the file may leave out."""
    check_family(stored := stored_config(folder))
    with _blaming_the_config():
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.tie_word_embeddings = is_tied(stored)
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
    check_config(model.config.to_dict(), settings, Layout())
    if not settings.from_scratch:
        weights = BaseWeights(folder)
        for parameter, names in parameter_names(model).items():
            weights.stored_name(names, tuple(parameter.shape))
