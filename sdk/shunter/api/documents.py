"""Reads the YAML or JSON files that hold a TrainJob and its runtimes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import Any

import yaml

from shunter.api.base import parse
from shunter.api.errors import InvalidInput, suggestion
from shunter.api.limits import MAX_DEPTH, TOO_DEEP
from shunter.api.runtime import Runtime
from shunter.api.trainjob import TrainJob

MAX_FILE_BYTES = 3 * 2**20  # what the API server accepts in one request
MAX_VALUES = 200_000
_KINDS = ("TrainJob", "TrainingRuntime", "ClusterTrainingRuntime")


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: set[str] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f'"{key.value}" appears twice; keep one'
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# Kubernetes reads 2026-01-01 and a lone = as text.
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


@dataclass(frozen=True)
class JobFiles:
    """The TrainJob and the runtimes in a set of files."""

    job: TrainJob
    runtimes: list[Runtime]
    directory: Path
    """The directory of the TrainJob's file. `file://./` URIs are relative to it."""


def read_job_files(paths: Sequence[Path]) -> JobFiles:
    jobs: list[tuple[TrainJob, Path]] = []
    runtimes: list[Runtime] = []
    for path in paths:
        try:
            for resource in map(_resource, read_documents(path)):
                if isinstance(resource, TrainJob):
                    jobs.append((resource, path.absolute().parent))
                else:
                    runtimes.append(resource)
        except InvalidInput as error:
            raise type(error)(str(path), str(error)) from None
    if len(jobs) != 1:
        files = ", ".join(map(str, paths))
        raise InvalidInput(files, f"found {len(jobs)} TrainJobs; give exactly one")
    return JobFiles(jobs[0][0], runtimes, jobs[0][1])


def read_documents(path: Path) -> Iterator[Any]:
    """Yield the documents of a YAML or JSON file, and the items of a List one by one."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput("", f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InvalidInput("", f"is larger than {MAX_FILE_BYTES // 2**20} MiB; check the path")
    for document in load_yaml(content):
        if isinstance(document, dict) and isinstance(document.get("items"), list):
            yield from document["items"]
        elif document is not None:
            yield document


def load_yaml(content: bytes) -> list[Any]:
    """Parse YAML documents as Kubernetes does, within the limits on size and depth."""
    try:
        _check_size(content)
        return list(yaml.load_all(content, _Loader))
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a token.
        where = f"line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = "; indent with spaces, not tabs" if b"\n\t" in content else ""
        raise InvalidInput(where, f"not valid YAML: {error.problem}{tabs}") from None
    except yaml.YAMLError:
        raise InvalidInput("", "is not UTF-8 text; save it as UTF-8") from None
    except InvalidInput:
        raise
    except (ValueError, KeyError):  # from the constructors of numbers and booleans
        raise InvalidInput("", "has a value that does not fit its YAML type; quote it") from None


def _check_size(content: bytes) -> None:
    """Refuse YAML that is too large with its aliases expanded, before constructing it."""
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    values = 0
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = values - start
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH:
            raise InvalidInput("", TOO_DEEP)
        if values > MAX_VALUES:
            raise InvalidInput("", f"holds more than {MAX_VALUES:,} values, counting aliases")


def _resource(document: Any) -> TrainJob | Runtime:
    if not isinstance(document, dict):
        raise InvalidInput("", "is not a Kubernetes object; start it with apiVersion and kind")
    kind = document.get("kind")
    if kind not in _KINDS:
        found = f'"{str(kind)[:60]}" is not a TrainJob or runtime' if kind else "is required"
        raise InvalidInput("kind", f"{found}; {suggestion(str(kind), _KINDS)}")
    metadata = document.get("metadata")
    if isinstance(metadata, dict) and "name" not in metadata and "generateName" in metadata:
        metadata["name"] = f"{metadata.pop('generateName')}{token_hex(3)[:5]}"
    return parse(TrainJob, document) if kind == "TrainJob" else parse(Runtime, document)
