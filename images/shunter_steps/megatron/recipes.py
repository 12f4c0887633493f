"""Megatron-Bridge's recipes, around the job's own model."""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from megatron.bridge import AutoBridge
from megatron.bridge.recipes.llama import llama3
from megatron.bridge.recipes.qwen import qwen3
from transformers import AutoConfig

from shunter.api.errors import suggestion
from shunter.training.engines.megatron import RECIPE_VARIABLE, MegatronSpec
from shunter.training.families import FAMILIES, is_tied
from shunter_steps.core.step import StepError
from shunter_steps.megatron.config import override
from shunter_steps.models.model_directory import stored_config

RECIPES = {
    "qwen3_600m_pretrain_config": qwen3,
    "qwen3_1p7b_pretrain_config": qwen3,
    "qwen3_4b_pretrain_config": qwen3,
    "qwen3_8b_pretrain_config": qwen3,
    "qwen3_14b_pretrain_config": qwen3,
    "qwen3_32b_pretrain_config": qwen3,
    "llama31_8b_pretrain_config": llama3,
}


def model_bridge(folder: Path) -> Any:
    """Converts between the model of `folder`'s config.json and Megatron's."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.tie_word_embeddings = is_tied(stored_config(folder))
    for problem in MegatronSpec().model_problems(config.to_dict()):
        raise StepError(problem)
    # The bridge goes by this, which a config.json that came without weights may lack.
    config.architectures = [FAMILIES[config.model_type].architecture]
    return AutoBridge.from_hf_config(config)


def load_recipe(name: str, bridge: Any) -> Any:
    """The recipe's ConfigContainer."""
    if name not in RECIPES:
        raise StepError(f'{RECIPE_VARIABLE}="{name}" is no recipe; {suggestion(name, RECIPES)}')
    recipe = getattr(RECIPES[name], name)
    # A recipe takes no arguments, and would read its model from the Hub.
    local = SimpleNamespace(from_hf_pretrained=lambda *_, **__: bridge)
    with patch.object(sys.modules[recipe.__module__], "AutoBridge", local):
        config = recipe()
    override(config.model, init_method_std=bridge.hf_pretrained.initializer_range)
    return config
