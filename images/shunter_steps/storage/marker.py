"""The record at an export's destination, and the rule for what a job may replace there."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePosixPath

from shunter.api.annotations import EXPORT_REPLACE
from shunter.api.names import JOB_VARIABLE
from shunter.protocol.export import JOB_UID_VARIABLE, REPLACE_VARIABLE
from shunter_steps.core.step import StepError
from shunter_steps.storage.destination import (
    MARKER,
    Destination,
    LocalFile,
    StoredFile,
    files_beside,
    is_log,
    patiently,
)

_FORMAT_VERSION = 2
SUMMARY = "summary.json"
# No loader takes a directory for a model without one of these.
MODEL_CONFIGS = ("adapter_config.json", "params.json", "config.json")
# vLLM loads every such file of a directory.
_WEIGHTS = (".safetensors", ".bin", ".pt")
_USUAL_CONFIGS = ("model/config.json", "adapter/adapter_config.json")
# A checkpoint mirror at the same URI writes this too.
_SHARED = "metrics.jsonl"


@dataclass(frozen=True)
class Marker:
    """Whose export the destination holds, and which files belong to it."""

    job: str | None
    uid: str | None
    files: Mapping[str, StoredFile | None]
    """Only the names, in version 1 and while the export is not complete."""
    complete: bool = True

    @classmethod
    def of_this_job(cls, files: Mapping[str, StoredFile | None], *, complete: bool) -> "Marker":
        uid = os.environ.get(JOB_UID_VARIABLE) or None
        return cls(os.environ.get(JOB_VARIABLE), uid, files, complete)

    def encode(self) -> bytes:
        fields = {"format_version": _FORMAT_VERSION, **asdict(self)}
        return json.dumps(fields, indent=1, sort_keys=True).encode()

    @property
    def owner(self) -> str:
        if self.job != os.environ.get(JOB_VARIABLE):
            return f"job {self.job}"
        return f"another job named {self.job}" + (f" (UID {self.uid})" if self.uid else "")

    @property
    def is_this_jobs(self) -> bool | None:
        """None if the name is the same and there are no two UIDs to compare."""
        if self.uid and (uid := os.environ.get(JOB_UID_VARIABLE)):
            return self.uid == uid
        return None if self.job == os.environ.get(JOB_VARIABLE) else False


def read_marker(destination: Destination, uri: str) -> Marker | None:
    if (content := patiently(destination.read, MARKER)) is None:
        return None
    try:
        fields = json.loads(content)
        if (version := fields.get("format_version", 1)) > _FORMAT_VERSION:
            problem = f"{MARKER} at {uri} has format {version}, from a newer Shunter"
            raise StepError(f"{problem}; upgrade this image")
        listed = fields.get("files", [])
        files = {
            name: StoredFile(**known) if known else None
            for name, known in (dict.fromkeys(listed) if version == 1 else listed).items()
            if not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts
        }
        return Marker(fields.get("job"), fields.get("uid"), files, fields.get("complete", True))
    except (ValueError, AttributeError, TypeError):
        raise StepError(f"{MARKER} at {uri} is damaged; remove it") from None


def replaceable_files(
    destination: Destination, uri: str, results: Mapping[str, LocalFile] | None = None
) -> dict[str, StoredFile]:
    """The earlier export's files, which `results` may replace. Raises if they may not go there.

    Before training there are no results yet.
    """
    is_trained, results = results is not None, results or {}
    usual = filter(None, (destination.name_of(PurePosixPath(name)) for name in _USUAL_CONFIGS))
    names = [SUMMARY, *usual, *results]
    marker = read_marker(destination, uri)
    while True:
        recorded = marker.files if marker else {}
        there = files_beside(destination, [*names, *recorded])
        before, marker = marker, read_marker(destination, uri)
        if marker == before:  # or another export began meanwhile, whose files would seem nobody's
            break
    earlier = {name: file for name, file in there.items() if name in recorded}
    if is_trained and all(map(is_log, results)) and not all(map(is_log, earlier)):
        raise StepError(f"this job has only logs to send, so the results at {uri} stay")
    if marker and earlier:
        _check_owner(destination, uri, marker, earlier, results)
    directories = {PurePosixPath(name).parent for name in names if _marks_a_model(name)}
    if not any(name in results for name in MODEL_CONFIGS) and not destination.keeps_history:
        directories.discard(PurePosixPath())  # weights at the top are then beside no config of ours
    for name in sorted(there.keys() - earlier.keys()):
        path = PurePosixPath(name)
        in_a_model = path.parent in directories and (
            _marks_a_model(name) or path.suffix in _WEIGHTS
        )
        overwritten = name in results and name != _SHARED and not destination.keeps_history
        if in_a_model or overwritten or name in (SUMMARY, *MODEL_CONFIGS):
            problem = f"{uri} holds a {name} already, which is part of no job's export"
            raise StepError(f"{problem}; choose another URI, or move that file away")
    return earlier


def has_content(destination: Destination, name: str, listed: StoredFile, file: LocalFile) -> bool:
    return listed.size == file.size and stored_sha256(destination, name, listed) == file.sha256


def stored_sha256(destination: Destination, name: str, listed: StoredFile) -> str:
    return listed.sha256 or patiently(destination.sha256, name)


def _check_owner(
    destination: Destination,
    uri: str,
    marker: Marker,
    earlier: Mapping[str, StoredFile],
    results: Mapping[str, LocalFile],
) -> None:
    if marker.is_this_jobs or os.environ.get(REPLACE_VARIABLE) == "true":
        return
    if marker.is_this_jobs is None and results:
        # A summary holds its run's timings, so no two runs have the same.
        telling = [SUMMARY] if SUMMARY in earlier else [n for n in earlier if not is_log(n)]
        if all(
            name in results and has_content(destination, name, earlier[name], results[name])
            for name in telling
        ):
            return
    what = "the results" if marker.complete else "an unfinished export"
    fix = f'choose another URI, or ask to replace them with the annotation {EXPORT_REPLACE}: "true"'
    raise StepError(f"{uri} holds {what} of {marker.owner}; {fix} or `shunter export --replace`")


def _marks_a_model(name: str) -> bool:
    return PurePosixPath(name).name in MODEL_CONFIGS
