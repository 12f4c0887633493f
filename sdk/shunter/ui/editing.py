"""A job as YAML to edit and run again. Its credentials stay here, and are put back afterwards."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import yaml

from shunter.api.annotations import CHECKPOINTS_TO, EXPORT_REPLACE, EXPORT_TO, RESUME_FROM
from shunter.api.base import Manifest
from shunter.api.documents import load_yaml
from shunter.api.errors import InvalidInput
from shunter.api.redaction import HIDDEN, redact
from shunter.backends.base import Backend, StoredJob
from shunter.client.resumption import copy_of, free_name

_Path = tuple[str, ...]


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def editable(backend: Backend, job: StoredJob) -> Manifest:
    body = redact(_wishes(job))
    annotations = body.get("metadata", {}).get("annotations", {})
    return {
        "name": free_name(backend, job),
        "text": yaml.dump(body, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=999),
        "destinations": [key for key in (EXPORT_TO, CHECKPOINTS_TO) if key in annotations],
        "resumes": RESUME_FROM in annotations,
    }


def edited(job: StoredJob, name: str, text: str) -> Manifest:
    match load_yaml(text.encode(errors="replace")):
        case [dict(body)] if isinstance(body.get("metadata", {}), dict):
            body = _with_credentials(body, _wishes(job))
        case _:
            raise InvalidInput("the job", "must be one YAML mapping, with spec and any metadata")
    blank = copy_of(job, name)
    kept = {key: value for key, value in blank["metadata"].items() if key in ("name", "namespace")}
    return blank | body | {"metadata": body.get("metadata", {}) | kept}


def _wishes(job: StoredJob) -> Manifest:
    """The trainer comes first, because it is what people change."""
    body = copy_of(job, job.name)
    # The user agreed to replace one export, and not each later one.
    body["metadata"]["annotations"].pop(EXPORT_REPLACE, None)
    spec = {key: value for key, value in body["spec"].items() if key != "suspend"}
    metadata = {k: v for k, v in body["metadata"].items() if k in ("labels", "annotations") and v}
    return {"spec": {"trainer": {}} | spec} | ({"metadata": metadata} if metadata else {})


def _with_credentials(body: Manifest, original: Manifest) -> Manifest:
    """Each goes back only to the field that it came from."""
    texts, hidden = _texts(original), defaultdict(list)
    for (path, real), (_, masked) in zip(texts, _texts(redact(original)), strict=True):
        hidden[path, masked].append(real)

    def restore(path: _Path, text: str) -> str:
        if HIDDEN not in text:
            return text
        if not hidden[path, text]:
            fix = "leave it as it was, or write it out in full"
            raise InvalidInput(".".join(path), f"has changed, and still holds {HIDDEN}; {fix}")
        return str(hidden[path, text].pop(0))

    restored: Manifest = _map_texts(body, restore)
    return restored


def _texts(value: Any) -> list[tuple[_Path, str]]:
    found: list[tuple[_Path, str]] = []
    _map_texts(value, lambda path, text: found.append((path, text)))
    return found


def _map_texts(value: Any, change: Callable[[_Path, str], object], path: _Path = ()) -> Any:
    """A list's entries go by their names, so that adding or moving one disturbs no other."""
    if isinstance(value, dict):
        return {key: _map_texts(item, change, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change, (*path, *_name(item))) for item in value]
    return change(path, value) if isinstance(value, str) else value


def _name(entry: object) -> _Path:
    return (str(entry["name"]),) if isinstance(entry, dict) and "name" in entry else ()
