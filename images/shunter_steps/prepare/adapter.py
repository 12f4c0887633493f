"""Merges a downloaded peft adapter into its base model, so that later steps see a plain model."""

import shutil
from pathlib import Path

from shunter_steps.core.downloads import download_record, staging
from shunter_steps.core.step import log
from shunter_steps.storage.model_source import BASE_DIR, MERGED_ADAPTER_DIR

_BYTES_PER_FILE = 2**30
_DRAFT = ".shunter-merged"
_TOKENIZER_FILES = (
    *("tokenizer", "special_tokens_map", "added_tokens", "vocab.", "merges.", "tekken."),
    *("chat_template", "additional_chat_templates/"),
)
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".index.json")


def merge_adapter(directory: Path) -> None:
    """Replace the adapter in `directory` with the merged model. Do nothing to a model."""
    if not (base := directory / BASE_DIR).is_dir():
        return
    merge_adapter(base)
    own, theirs = download_record(directory), download_record(base)
    files = _config_files(directory, own.pop("files"), base, theirs.pop("files"))
    shutil.rmtree(draft := directory / _DRAFT, ignore_errors=True)
    for name, path in files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, draft / name)
    if any(base.glob("*.safetensors")) or any(base.glob("*.bin")):  # or only a tokenizer is wanted
        log.info("Merging the adapter into its base model")
        _write_merged(directory, base, draft)
    names = [str(path.relative_to(draft)) for path in sorted(draft.rglob("*")) if path.is_file()]
    origin = {"address": own["address"], "adapter": own, "trained_from": theirs}
    with staging(directory, names, origin) as stage:
        draft.replace(stage)
        # The directory may be the user's own, with the only copy of the adapter.
        (directory / MERGED_ADAPTER_DIR).mkdir(exist_ok=True)
        for path in list(directory.glob("adapter_*")):
            path.replace(directory / MERGED_ADAPTER_DIR / path.name)
        shutil.rmtree(base)


def _config_files(adapter: Path, own: list[str], base: Path, theirs: list[str]) -> dict[str, Path]:
    """The base model's files, with the tokenizer and stop tokens that the adapter was given."""
    files = {name: base / name for name in theirs if not name.endswith(_WEIGHT_FILES)}
    if "tokenizer.json" in own:  # what is left of the base's could override parts of this one
        files = {
            name: path for name, path in files.items() if not name.startswith(_TOKENIZER_FILES)
        }
    wanted = (*_TOKENIZER_FILES, "generation_config.json")
    return files | {name: adapter / name for name in own if name.startswith(wanted)}


def _write_merged(adapter: Path, base: Path, directory: Path) -> None:
    from shunter_steps.models.peft_adapter import PeftAdapter  # these load torch
    from shunter_steps.models.tensor_files import in_files, save_model_files

    tensors = PeftAdapter.read(adapter).merged_into(base)
    save_model_files(in_files(tensors, _BYTES_PER_FILE), directory)
