"""Versioned JSON files: a local run's state, and the record in a copy of a job's results."""

import json
import os
from pathlib import Path

from shunter.api.base import Manifest
from shunter.api.errors import BackendError

FORMAT_VERSION = 1


class Damaged(BackendError):
    """A state file cannot be read."""


def write_stored(path: Path, fields: Manifest) -> None:
    draft = path.with_suffix(f".{os.getpid()}.partial")
    draft.write_text(json.dumps({"formatVersion": FORMAT_VERSION, **fields}, indent=1))
    draft.replace(path)


def read_stored(path: Path) -> Manifest:
    """Return the file's fields, or nothing if it does not exist. Raise Damaged if it is invalid."""
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError, PermissionError):
        raise Damaged(f"{path} is damaged or cannot be read") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("formatVersion"), int):
        raise Damaged(f"{path} is damaged")
    if fields.pop("formatVersion") > FORMAT_VERSION:
        raise Damaged(f"{path} was written by a newer Shunter; upgrade this one")
    return fields
