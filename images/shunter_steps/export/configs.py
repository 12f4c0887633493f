"""Writes config.json and generation_config.json so that every loader reads the same model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shunter.training.families import FAMILIES, is_tied, rope_of
from shunter.training.model_files import has_own_head
from shunter_steps.models.model_directory import generation_config, stop_tokens_in


def write_config(base: Path, dtype: str, token_ids: Mapping[str, Any], directory: Path) -> None:
    """`directory` holds the weights already. `token_ids` replace the base's."""
    config = json.loads((base / "config.json").read_bytes())
    config.pop("auto_map", None)  # it names code that was neither run nor copied
    config["architectures"] = config.get("architectures") or [
        FAMILIES[config["model_type"]].architecture
    ]
    config["tie_word_embeddings"] = is_tied(config) and not has_own_head(directory)
    # transformers loads in the dtype that this names, and would round fp32 weights to the base's.
    config |= {"dtype": dtype, "torch_dtype": dtype, **_earlier_rope_keys(config), **token_ids}
    (directory / "config.json").write_text(json.dumps(config, indent=2))


def write_generation_config(
    base: Path, stop_tokens: list[int], token_ids: Mapping[str, Any], directory: Path
) -> None:
    """A base model stops only at the end of a text, and it has now learnt to end a turn."""
    config = {**generation_config(base), **token_ids}
    config.pop("_from_model_config", None)  # or transformers would go by config.json again
    config["eos_token_id"] = list(dict.fromkeys([*stop_tokens, *stop_tokens_in(config)]))
    (directory / "generation_config.json").write_text(json.dumps(config, indent=2))


def _earlier_rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 and Ollama pass over `rope_parameters`, and would take the default RoPE."""
    if not config.get("rope_parameters") or config.get("rope_scaling"):
        return {}
    scaling = rope_of(config)
    apart = ["rope_theta", "partial_rotary_factor"]
    if is_strict := FAMILIES[config["model_type"]].strict_rope_keys:
        apart.append("original_max_position_embeddings")
    keys = {key: scaling.pop(key) for key in apart if key in scaling}
    if "rope_theta" not in {*config, *config["rope_parameters"]}:
        del keys["rope_theta"]  # each family has its own default
    kind = scaling["type"] = scaling.pop("rope_type") if is_strict else scaling["rope_type"]
    return keys | {"rope_scaling": None if kind == "default" else scaling}
