"""Keeps credentials out of plans, statuses and events."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIALS?|KEY|KEY_ID|APIKEY)$", re.IGNORECASE
)
# Whatever stands before the @ of a URL, and Hub tokens. In hf:// an @ starts the revision.
_SECRET_TEXT = re.compile(r"(?<=://)(?<!hf://)[^/\s\"]+(?=@)|\bhf_[A-Za-z0-9]{20,}")
_SHORTEST_SECRET = 6  # hiding "1" or "true" wherever it occurs would garble a message


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secret_values(variables: Mapping[str, str]) -> list[str]:
    return [value for name, value in variables.items() if is_secret_name(name)]


def secrets_in(manifest: Any) -> Iterator[str]:
    """The values of the environment variables, at any depth, that are named like credentials."""
    if isinstance(manifest, dict):
        if _is_secret_variable(manifest):
            yield manifest["value"]
        manifest = list(manifest.values())
    if isinstance(manifest, list):
        for item in manifest:
            yield from secrets_in(item)


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in sorted((secret.strip() for secret in secrets), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return _SECRET_TEXT.sub(HIDDEN, text)


def redact(manifest: Any) -> Any:
    """A copy of `manifest` that is safe to show."""
    secrets = set(secrets_in(manifest))

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            hidden = {"value": HIDDEN} if _is_secret_variable(value) else {}
            return {key: clean(item) for key, item in value.items()} | hidden
        if isinstance(value, list):
            return [clean(item) for item in value]
        return redact_text(value, secrets) if isinstance(value, str) else value

    return clean(manifest)


def _is_secret_variable(entry: dict[str, Any]) -> bool:
    return isinstance(entry.get("value"), str) and is_secret_name(str(entry.get("name")))
