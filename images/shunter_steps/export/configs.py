"""Writes the model's configuration and tokenizer files, so that older loaders read them too."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from shunter.training.families import FAMILIES, is_multimodal, is_tied, rope_of
from shunter.training.model_files import has_own_head
from shunter_steps.models.model_directory import generation_config, stop_tokens_in

# transformers 5 no longer writes these, which slow tokenizers, Ollama and llama.cpp read.
_VOCABULARY_FILES = (
    *("tokenizer.model", "tokenizer.model.v*", "tekken.json", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
)
_NOT_PORTABLE = ("auto_map", "backend", "is_local", "local_files_only")


def write_config(base: Path, dtype: str, token_ids: Mapping[str, Any], directory: Path) -> None:
    """Write config.json beside the weights. `token_ids` replace those of the base model."""
    config = json.loads((base / "config.json").read_bytes())
    config.pop("auto_map", None)  # it names code that was neither run nor copied
    config.pop("quantization_config", None)  # the weights were unpacked
    # transformers loads in the dtype that this names, and would round fp32 weights to the base's.
    own = {"dtype": dtype, "torch_dtype": dtype, **token_ids}
    own["tie_word_embeddings"] = is_tied(config) and not has_own_head(directory)
    if is_multimodal(config):
        config["text_config"] |= own
        for path in base.glob("*processor_config.json"):
            shutil.copyfile(path, directory / path.name)
    else:
        architecture = FAMILIES[config["model_type"]].architecture
        config["architectures"] = config.get("architectures") or [architecture]
        config |= _legacy_rope_keys(config)
    if config["model_type"] == "qwen3_moe" and "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")  # as transformers 4 names it
    config |= own
    (directory / "config.json").write_text(json.dumps(config, indent=2))


def write_generation_config(
    base: Path, stop_tokens: list[int], token_ids: Mapping[str, Any], directory: Path
) -> None:
    """Write generation_config.json, adding the stop tokens that the model was trained on."""
    config = {**generation_config(base), **token_ids}
    config.pop("_from_model_config", None)  # or transformers would use config.json instead
    config["eos_token_id"] = list(dict.fromkeys([*stop_tokens, *stop_tokens_in(config)]))
    (directory / "generation_config.json").write_text(json.dumps(config, indent=2))


def _legacy_rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the older RoPE keys, since transformers 4 and Ollama ignore `rope_parameters`."""
    if not config.get("rope_parameters") or config.get("rope_scaling"):
        return {}
    scaling = rope_of(config)
    if "full_attention" in scaling:  # Gemma 3 has a RoPE for each kind of layer
        local = scaling.get("sliding_attention", {}).get("rope_theta", 10_000)
        keys = _legacy_rope_keys({**config, "rope_parameters": scaling["full_attention"]})
        return keys | {"rope_local_base_freq": local}
    top_level = ["rope_theta", "partial_rotary_factor"]
    if is_strict := FAMILIES[config["model_type"]].strict_rope_keys:
        top_level.append("original_max_position_embeddings")
    keys = {key: scaling.pop(key) for key in top_level if key in scaling}
    if "rope_theta" not in {*config, *config["rope_parameters"]}:
        del keys["rope_theta"]  # each family has its own default
    kind = scaling["type"] = scaling.pop("rope_type") if is_strict else scaling["rope_type"]
    return keys | {"rope_scaling": None if kind == "default" else scaling}


def write_tokenizer(trained: Path, source: Path, directory: Path) -> None:
    """Write the tokenizer that `prepare` loaded from `source` and saved in `trained`."""
    # copyfile drops the files' modes, which are read-only in the cache.
    shutil.copytree(trained, directory, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for path in (path for pattern in _VOCABULARY_FILES for path in source.glob(pattern)):
        shutil.copyfile(path, directory / path.name)

    core = json.loads((trained / "tokenizer.json").read_bytes())
    merges = core["model"].get("merges") or []
    if merges and all(len(pair) == 2 and " " not in pair[0] + pair[1] for pair in merges):
        core["model"]["merges"] = [" ".join(pair) for pair in merges]  # for tokenizers before 0.20
    _write_json(directory / "tokenizer.json", core)
    _write_json(directory / "tokenizer_config.json", _portable_config(trained, core))


def special_token_ids(trained: Path) -> dict[str, int | None]:
    """Return the tokenizer's `bos_token_id`, `eos_token_id` and `pad_token_id`."""
    config = json.loads((trained / "tokenizer_config.json").read_bytes())
    core = Tokenizer.from_file(str(trained / "tokenizer.json"))
    tokens = {key: config.get(key) for key in ("bos_token", "eos_token", "pad_token")}
    return {f"{key}_id": core.token_to_id(text) if text else None for key, text in tokens.items()}


def _portable_config(trained: Path, core: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((trained / "tokenizer_config.json").read_bytes())
    for key in _NOT_PORTABLE:
        config.pop(key, None)
    # transformers 4 takes a mapping under this key, and the list under its earlier name.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named
    config["added_tokens_decoder"] = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in core["added_tokens"]
    }
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        # Otherwise transformers 4 adds token_type_ids, which `generate` refuses.
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if config["tokenizer_class"].startswith("LlamaTokenizer") and config.get("add_prefix_space"):
        del config["add_prefix_space"]  # the default. If set, transformers 4 ignores tokenizer.json
    return config | _bos_eos_flags(trained, config) | _templates(trained)


def _bos_eos_flags(trained: Path, config: dict[str, Any]) -> dict[str, bool]:
    """Return `add_bos_token` and `add_eos_token`, which transformers 4 and Ollama read.

    They must match the post-processor, which training used.
    """
    added = Tokenizer.from_file(str(trained / "tokenizer.json")).encode("a")
    ends = {"bos": 0, "eos": -1}
    return {
        f"add_{name}_token": bool(added.ids)
        and bool(added.special_tokens_mask[at])
        and added.tokens[at] == config.get(f"{name}_token")
        for name, at in ends.items()
    }


def _templates(trained: Path) -> dict[str, Any]:
    """Inline the chat templates: Ollama and early transformers 4 read no .jinja file."""
    paths = {"default": trained / "chat_template.jinja"}
    paths |= {path.stem: path for path in sorted(trained.glob("*chat_templates/*.jinja"))}
    texts = {name: path.read_text("utf-8") for name, path in paths.items() if path.exists()}
    if list(texts) == ["default"]:
        return {"chat_template": texts["default"]}
    named = [{"name": name, "template": text} for name, text in texts.items()]
    return {"chat_template": named} if named else {}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
