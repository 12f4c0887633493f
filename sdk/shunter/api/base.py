"""The base classes of the API models, and validation that gives one readable error."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from shunter.api.errors import InvalidInput, suggestion

Manifest = dict[str, Any]
M = TypeVar("M", bound=BaseModel)
T = TypeVar("T", covariant=True)


class ByName(Protocol[T]):
    """Looks up a namespace's objects by name. It has no iteration, so no rule can be quadratic."""

    def get(self, key: str, /) -> T | None: ...


class Model(BaseModel):
    """An API model that is typed as strictly as the API server's, and refuses unknown fields."""

    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", strict=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_field_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = _field_names(cls)
        for key in data:
            if key not in known and cls._refuses(str(key), known):
                raise InvalidInput(str(key), f"unknown field; {suggestion(str(key), known)}")
        # The API server treats `field:` with no value as absent.
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def _refuses(cls, key: str, known: frozenset[str]) -> bool:
        return True

    def manifest(self) -> Manifest:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class OpenModel(Model):
    """A Kubernetes type of which Shunter reads some fields. The API server checks the rest."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def _refuses(cls, key: str, known: frozenset[str]) -> bool:
        # A local run has no API server, so catch typos in the fields that Shunter reads.
        return _is_typo(key[:100], known)


@cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


@lru_cache(maxsize=1024)
def _is_typo(key: str, known: frozenset[str]) -> bool:
    return bool(get_close_matches(key, known, cutoff=0.85))


def parse(model: type[M], data: object, prefix: str = "") -> M:
    """Validate `data`, or raise InvalidInput for its first error. No message quotes a value."""
    try:
        return model.model_validate(data)
    except ValidationError as failure:
        error = failure.errors()[0]
        path = [prefix, *error["loc"]]
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, InvalidInput):
            raise type(cause)(_dotted([*path, cause.field]), cause.problem) from None
        raise InvalidInput(_dotted(path), _problem(error)) from None


def _dotted(path: Sequence[str | int]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in path if part != "")
    return "".join(parts).lstrip(".")


def _problem(error: Mapping[str, Any]) -> str:
    match error["type"]:
        case "missing":
            return "is required; add it"
        case "string_type" if isinstance(error["input"], int | float):
            return "must be text; put the value in quotes"
        case "int_type" if isinstance(error["input"], str):
            return "must be a whole number, without quotes"
        case "model_type" | "dict_type":
            return "must be a mapping of fields (key: value)"
        case "value_error":
            return str(error["ctx"]["error"])
    return re.sub(r"^\w+ should", "must", error["msg"]).replace(" after validation", "")


def keyed_by(key: str) -> Manifest:
    """Return the schema of a list that server-side apply merges entry by entry."""
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


def cel(*rules: tuple[str, str]) -> Manifest:
    """Return the schema of (rule, message) pairs that the API server checks at `kubectl apply`."""
    return {"x-kubernetes-validations": [{"rule": r, "message": m} for r, m in rules]}


def immutable() -> Manifest:
    return cel(("self == oldSelf", "cannot change; delete the TrainJob and create it again"))


def refuse_repeats(field: str, names: Sequence[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise InvalidInput(field, f'"{name}" is listed twice; keep one')
        seen.add(name)
