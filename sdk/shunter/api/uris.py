"""Parses the `hf://`, `s3://`, `file://` and `job://` URIs of models, datasets and results."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from shunter.api.errors import InvalidInput, Unsupported


@dataclass(frozen=True)
class HubUri:
    """A repository on the Hugging Face Hub, or a path in one."""

    repository: str
    revision: str | None
    path: str


@dataclass(frozen=True)
class S3Uri:
    """An object or a prefix in an S3 bucket."""

    bucket: str
    key: str


@dataclass(frozen=True)
class FileUri:
    """A file or a directory."""

    path: Path


@dataclass(frozen=True)
class JobUri:
    """The model that a job of the same namespace delivered."""

    name: str


Uri = HubUri | S3Uri | FileUri

_HUB = re.compile(
    r"(?:(?:datasets|models)/(?=[^/@]+/[^/@]))?"
    r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/@]+))?"
    r"(?:/(?P<path>.*))?",
    re.ASCII,
)
_JOB = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_S3 = re.compile(r"(?P<bucket>[\w.-]+)(?:/(?P<key>.*))?", re.ASCII)


def checked_uri(text: str) -> str:
    """Validate a URI in a pydantic field."""
    parse_uri(text, "")
    return text.strip()


def parse_uri(text: str, field: str) -> Uri:
    """Parse a URI. No error quotes `text`, because people paste credentials into URIs."""
    scheme, separator, rest = text.strip().partition("://")
    match scheme.lower() if separator else "":
        case "hf":
            found = _HUB.fullmatch(rest)
            if not found or ".." in rest.split("/"):
                raise InvalidInput(field, "must look like hf://owner/name[@revision][/path]")
            revision = found["revision"] and unquote(found["revision"])
            return HubUri(found["repository"], revision, (found["path"] or "").strip("/"))
        case "s3":
            if not (found := _S3.fullmatch(rest)):
                raise InvalidInput(field, "must look like s3://bucket/prefix, with no credentials")
            return S3Uri(found["bucket"], found["key"] or "")
        case "file" if rest:
            return FileUri(Path(rest))
        case "job":
            problem = "job:// is only for spec.initializer.model"
            raise InvalidInput(field, f"{problem}; use hf://, s3:// or file://")
        case "cache":
            raise Unsupported(field, "cache:// is not supported; use hf://, s3:// or file://")
    raise InvalidInput(field, "must be a URI that starts with hf://, s3:// or file://")


def parse_model_uri(text: str, field: str) -> Uri | JobUri:
    """Parse the URI of a job's model, the only one that may name another job."""
    if not is_job_uri(text):
        return parse_uri(text, field)
    if not _JOB.fullmatch(name := text.strip().partition("://")[2].removesuffix("/")):
        raise InvalidInput(field, "must look like job://NAME, for a job of the same namespace")
    return JobUri(name)


def is_job_uri(text: str) -> bool:
    return text.strip().lower().startswith("job://")
