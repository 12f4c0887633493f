"""The page's "Run again": a job as editable YAML without credentials, and checks of the edit."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from shunter.api.annotations import CHECKPOINTS_TO, EXPORT_REPLACE, EXPORT_TO, RESUME_FROM
from shunter.api.base import Manifest, parse
from shunter.api.documents import load_yaml
from shunter.api.errors import InvalidInput
from shunter.api.redaction import HIDDEN, redact
from shunter.api.trainjob import TrainJob
from shunter.api.uris import FileUri, S3Uri, Uri, parse_uri
from shunter.backends.base import Backend, StoredJob, Submission
from shunter.backends.local.preflight import absolute_uri
from shunter.client.resumption import copy_of, free_name
from shunter.lifecycle.retention import exported_to
from shunter.planning.plan import job_annotations

_Path = tuple[str, ...]


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def editable(backend: Backend, job: StoredJob) -> Manifest:
    body = redact(_editable_fields(job))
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
            body = _with_credentials(body, _editable_fields(job))
        case _:
            raise InvalidInput("the job", "must be one YAML mapping, with spec and any metadata")
    blank = copy_of(job, name)
    kept = {key: value for key, value in blank["metadata"].items() if key in ("name", "namespace")}
    return blank | body | {"metadata": body.get("metadata", {}) | kept}


def _editable_fields(job: StoredJob) -> Manifest:
    """Return the job's spec and metadata, with the trainer first, as it is edited most."""
    body = copy_of(job, job.name)
    # Permission to replace an export applies to one job only.
    body["metadata"]["annotations"].pop(EXPORT_REPLACE, None)
    spec = {key: value for key, value in body["spec"].items() if key != "suspend"}
    metadata = {k: v for k, v in body["metadata"].items() if k in ("labels", "annotations") and v}
    return {"spec": {"trainer": {}} | spec} | ({"metadata": metadata} if metadata else {})


def _with_credentials(body: Manifest, original: Manifest) -> Manifest:
    """Restore the redacted credentials, each only to the field that it came from."""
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
    """Apply `change` to every string. Paths use list entries' names, which survive reordering."""
    if isinstance(value, dict):
        return {key: _map_texts(item, change, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change, (*path, *_name(item))) for item in value]
    return change(path, value) if isinstance(value, str) else value


def _name(entry: object) -> _Path:
    return (str(entry["name"]),) if isinstance(entry, dict) and "name" in entry else ()


def check_destinations(backend: Backend, first: StoredJob, submission: Submission) -> None:
    """Refuse an export or checkpoint URI that the new job cannot share with the first."""
    if not (runtime := backend.runtime_of(first)):
        return
    try:
        earlier = job_annotations(parse(TrainJob, first.body), runtime)
    except InvalidInput:  # so it never ran
        return
    new = job_annotations(submission.job, backend.runtime_for(submission))
    status, is_local = first.status, backend.shares_files

    def place(uri: str | None) -> Uri | None:
        if not uri:
            return None
        parsed = parse_uri(absolute_uri(uri, submission.directory) if is_local else uri, "")
        if isinstance(parsed, S3Uri):
            return S3Uri(parsed.bucket, parsed.key.strip("/"))
        return parsed

    def conflict(destination: Uri | None, what: str) -> str | None:
        if not first.is_over:
            return f'is where "{first.name}" sends its {what}'
        if is_local and isinstance(destination, FileUri) and _is_empty(destination.path):
            return None
        return f'holds the {what} of "{first.name}"'

    exports = [exported_to(first.body, status), None if first.is_over else earlier.export_to]
    export = place(new.export_to)
    is_shared = export and export in map(place, exports) and not new.export_replace
    if is_shared and (problem := conflict(export, "results")):
        fix = f'choose another URI, or add the annotation {EXPORT_REPLACE}: "true" to replace them'
        raise InvalidInput(EXPORT_TO, f"{problem}; {fix}")

    mirror, start = place(new.checkpoints_to), place(new.resume_from)
    is_shared = mirror and mirror == place(earlier.checkpoints_to)
    # `prepare` accepts a used mirror if the job resumes from it, or from the same run.
    resumes = start and (start == mirror or start != place(earlier.resume_from))
    is_free = first.is_over and (resumes or not status.checkpoint)
    if is_shared and not is_free and (problem := conflict(mirror, "checkpoints")):
        other = f", or set {RESUME_FROM} to the same URI to resume from them"
        fix = f"choose another URI{other if first.is_over else ''}"
        raise InvalidInput(CHECKPOINTS_TO, f"{problem}; {fix}")


def _is_empty(directory: Path) -> bool:
    return not any(path.name[0] != "." for path in directory.glob("*"))
