"""Fetches and loads a model or an adapter with plain transformers, for `chat` and `eval`."""

import json
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from shunter.api.names import CACHE_VARIABLE
from shunter.protocol.logs import escaped
from shunter.training.model_files import find_model, is_adapter
from shunter_steps.core.cache import Cache
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.download import download


def fetched(source: str, kind: str, stack: ExitStack) -> Path:
    """Return a path. A URI is downloaded into a directory that lasts as long as `stack`."""
    if "://" not in source:
        return Path(source)
    print(f"Fetching {escaped(source)}", file=sys.stderr)
    # Beside the cache, whose files are then linked and not copied.
    if home := os.environ.get(CACHE_VARIABLE) and Path(os.environ[CACHE_VARIABLE]).parent:
        home.mkdir(parents=True, exist_ok=True)
    scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix=".fetched-", dir=home or None))
    workspace = Workspace(Path(scratch))
    download(source, kind, workspace.root / kind, Cache.from_environment(workspace))
    return workspace.root / kind


def fetched_model(source: str, stack: ExitStack) -> Path:
    return find_model(fetched(source, "model", stack))


def load_pretrained(directory: Path, base: str) -> Any:
    on_gpus = torch.cuda.is_available()
    options = {"dtype": "auto", "device_map": "auto"} if on_gpus else {"dtype": torch.float32}
    if not is_adapter(directory):
        return AutoModelForCausalLM.from_pretrained(directory, **options)
    from peft import PeftModel

    trained_on = json.loads((directory / "adapter_config.json").read_bytes())
    name, revision = base or trained_on["base_model_name_or_path"], trained_on.get("revision")
    try:
        # An adapter names the modules of the whole model, with its vision tower.
        is_whole = "language_model." in json.dumps(trained_on.get("target_modules"))
        kind = AutoModelForImageTextToText if is_whole else AutoModelForCausalLM
        model = kind.from_pretrained(name, revision=revision, **options)
    except (OSError, ValueError):
        fix = (
            "name its directory or URI with --base, or try model/, which has the adapter merged in"
        )
        raise StepError(f'the adapter\'s base model "{name}" cannot be loaded; {fix}') from None
    # A base model's config may lack the token that ends a turn.
    known, stop = model.generation_config.eos_token_id, AutoTokenizer.from_pretrained(directory)
    stops = [*(known if isinstance(known, list) else [known]), stop.eos_token_id]
    merged = directory.resolve().with_name("model") / "generation_config.json"
    stops += json.loads(merged.read_bytes()).get("eos_token_id", []) if merged.exists() else []
    model.generation_config.eos_token_id = [token for token in stops if token is not None]
    return PeftModel.from_pretrained(model, str(directory))
