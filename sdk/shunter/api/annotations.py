"""The `shunter/` annotations: settings for the operator. A runtime's are defaults for its jobs."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from shunter.api.addresses import parse_address
from shunter.api.errors import InvalidInput, Unsupported, suggestion
from shunter.api.model import parse
from shunter.api.names import OBJECT_NAME
from shunter.api.quantity import amount

PREFIX = "shunter/"
EXPORT_TO = f"{PREFIX}export-to"
_RESERVED = ("checkpoints-to", "resume-from", "max-restarts", "stall-timeout")


def _positive(size: str) -> str:
    if not amount(size):
        raise ValueError("must be above zero, such as 50Gi")
    return size


def _address(text: str) -> str:
    parse_address(text, "")
    return text.strip()


class Annotations(BaseModel):
    model_config = ConfigDict(alias_generator=lambda name: PREFIX + name.replace("_", "-"))

    claim: str | None = Field(None, pattern=OBJECT_NAME, max_length=253)
    storage_class: str | None = Field(None, pattern=f"^$|{OBJECT_NAME}", max_length=253)
    storage_size: Annotated[str, AfterValidator(_positive)] | None = None
    keep_claim: bool | None = None
    export_to: Annotated[str, Field(max_length=2048), AfterValidator(_address)] | None = None
    credentials: str | None = Field(None, pattern=OBJECT_NAME, max_length=253)


def without_faulty(annotations: Mapping[str, str]) -> tuple[dict[str, str], list[InvalidInput]]:
    sound, faults = {}, []
    for key, value in annotations.items():
        try:
            read_annotations({key: value})
            sound[key] = value
        except InvalidInput as fault:
            faults.append(fault)
    return sound, faults


def read_annotations(annotations: Mapping[str, str]) -> Annotations:
    known = [str(field.alias) for field in Annotations.model_fields.values()]
    for key in annotations:
        if not key.startswith(PREFIX) or key in known:
            continue
        field = f"metadata.annotations.{key}"
        if key.removeprefix(PREFIX) in _RESERVED:
            raise Unsupported(field, "is not available in this release; remove it")
        raise InvalidInput(field, f"unknown annotation; {suggestion(key, known)}")
    return parse(Annotations, dict(annotations), "metadata.annotations")
