"""Writes the tokenizer that training used, in a form that older libraries and servers read too."""

import json
import shutil
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

# transformers 5 no longer writes these, which slow tokenizers, Ollama and llama.cpp read.
_VOCABULARY_FILES = (
    *("tokenizer.model", "tokenizer.model.v*", "tekken.json", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
)
_NOT_PORTABLE = ("auto_map", "backend", "is_local", "local_files_only")


def write_tokenizer(trained: Path, source: Path, directory: Path) -> None:
    """`trained` is what `prepare` saved, and `source` the directory that it loaded that from."""
    # Without their modes: in the cache they are read-only.
    shutil.copytree(trained, directory, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for path in (path for pattern in _VOCABULARY_FILES for path in source.glob(pattern)):
        shutil.copyfile(path, directory / path.name)

    core = json.loads((trained / "tokenizer.json").read_bytes())
    merges = core["model"].get("merges") or []
    if merges and all(len(pair) == 2 and " " not in pair[0] + pair[1] for pair in merges):
        core["model"]["merges"] = [" ".join(pair) for pair in merges]  # for tokenizers before 0.20
    _write(directory / "tokenizer.json", core)
    _write(directory / "tokenizer_config.json", _portable_config(trained, core))


def special_token_ids(trained: Path) -> dict[str, int | None]:
    """The tokenizer's values for a config's `bos_token_id`, `eos_token_id` and `pad_token_id`."""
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
        # Or transformers 4 adds token_type_ids, which `generate` refuses.
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if config["tokenizer_class"].startswith("LlamaTokenizer") and config.get("add_prefix_space"):
        del config["add_prefix_space"]  # the default. If set, transformers 4 ignores tokenizer.json
    return config | _added_ends(trained, config) | _templates(trained)


def _added_ends(trained: Path, config: dict[str, Any]) -> dict[str, bool]:
    """transformers 4 and Ollama go by these keys, where training went by the post-processor."""
    added = Tokenizer.from_file(str(trained / "tokenizer.json")).encode("a")
    ends = {"bos": 0, "eos": -1}
    return {
        f"add_{name}_token": bool(added.ids)
        and bool(added.special_tokens_mask[at])
        and added.tokens[at] == config.get(f"{name}_token")
        for name, at in ends.items()
    }


def _templates(trained: Path) -> dict[str, Any]:
    """Ollama and earlier releases of transformers 4 read no .jinja file."""
    paths = {"default": trained / "chat_template.jinja"}
    paths |= {path.stem: path for path in sorted(trained.glob("*chat_templates/*.jinja"))}
    texts = {name: path.read_text("utf-8") for name, path in paths.items() if path.exists()}
    if list(texts) == ["default"]:
        return {"chat_template": texts["default"]}
    named = [{"name": name, "template": text} for name, text in texts.items()]
    return {"chat_template": named} if named else {}


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
