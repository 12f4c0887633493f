"""Downloads a model with what it builds on: an adapter's base, or an earlier job's own base."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from shunter.api.errors import InvalidInput
from shunter_steps.core.cache import Cache
from shunter_steps.core.downloads import amend_download_record, download_record
from shunter_steps.core.step import StepError, log
from shunter_steps.storage import open_storage
from shunter_steps.storage.credentials import Credentials
from shunter_steps.storage.download import download

ADAPTER_CONFIG = "adapter_config.json"
BASE_DIR = ".shunter-base"
"""Within an adapter's directory, its base model, until `prepare` has merged the two."""
MERGED_ADAPTER_DIR = ".shunter-adapter"
"""Within the model's directory, the adapter that `prepare` has merged into it."""
_BASE_VARIABLE = "ADAPTER_BASE_URI"
_FIX = f"set {_BASE_VARIABLE} in the model initializer's env to the base model's URI"
_MAX_ADAPTERS = 8
_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# Anybody may publish an adapter, and it must not make a job read the user's bucket or disk.
_MAY_NAME = {"hf": ("hf",), "s3": ("hf", "s3"), "file": ("hf", "s3", "file")}


def download_model(uri: str, kind: str, directory: Path, cache: Cache | None) -> bool:
    """As `download`, for the kinds "model" and "tokenizer"."""
    shutil.rmtree(directory / BASE_DIR, ignore_errors=True)
    was_cached, adapters = download(uri, kind, directory, cache), 0
    while _holds_adapter(directory):
        if (adapters := adapters + 1) > _MAX_ADAPTERS:
            raise StepError(f"over {_MAX_ADAPTERS} adapters each name another as base; {_FIX}")
        given = os.environ.get(_BASE_VARIABLE, "").strip() if adapters == 1 else ""
        uri, directory = given or _base_uri(directory, uri), directory / BASE_DIR
        log.info("That is an adapter, so its base model is needed too")
        try:
            was_cached &= download(uri, kind, directory, cache)
        except (StepError, InvalidInput) as error:
            raise StepError(f"the adapter's base model: {error}. If it moved, {_FIX}") from None
    if base := _base_in_summary(download_record(directory)):
        amend_download_record(directory, {"trained_from": base})
    return was_cached


def read_adapter_config(directory: Path) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(config := json.loads((directory / ADAPTER_CONFIG).read_bytes()), dict):
            return config
    raise StepError(f"the model's {ADAPTER_CONFIG} is not a JSON object; save the adapter again")


def _holds_adapter(directory: Path) -> bool:
    """Some trainers save the base model's config.json beside an adapter."""
    names = download_record(directory)["files"]
    has_model = any(re.fullmatch(r"(pytorch_)?model[^/]*\.(safetensors|bin)", n) for n in names)
    return ADAPTER_CONFIG in names and not has_model


def _base_uri(directory: Path, own_uri: str) -> str:
    config = read_adapter_config(directory)
    name, revision = str(config.get("base_model_name_or_path") or ""), config.get("revision")
    if _REPOSITORY.fullmatch(name):
        return f"hf://{name}" + (f"@{revision}" if revision else "")
    uri = f"file://{name}" if name.startswith("/") else name
    if uri.partition("://")[0] not in _MAY_NAME[own_uri.strip().partition("://")[0].lower()]:
        problem = f"the base model that {ADAPTER_CONFIG} names cannot be fetched from here"
        raise StepError(f"{problem}; {_FIX}")
    return uri


def _base_in_summary(origin: dict[str, Any]) -> dict[str, Any] | None:
    """If the model is the `model/` of a job's results, return what that job started from."""
    results, _, name = origin["address"].rstrip("/").rpartition("/")
    if name != "model" or "repository" in origin:
        return None
    with (
        suppress(StepError, ValueError, TypeError, KeyError),  # it may be anybody's directory
        open_storage(results, Credentials.from_environment()) as storage,
    ):
        summary = json.loads(storage.read("summary.json") or "{}")
        is_new = (
            summary["method"] == "pretrain" and "checkpoint" not in summary["settings"].values()
        )
        return dict(summary["model"]) if summary["shunter_version"] and not is_new else None
    return None
