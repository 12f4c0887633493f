"""Keeps credentials out of plans, logs, statuses and events."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

from shunter.api.names import CREDENTIALS_PREFIX

HIDDEN = "<hidden>"
# Planning repeats a Secret reference under this prefix if its own name does not look secret.
SECRET_PREFIX = "SHUNTER_SECRET_"
_SECRET_NAME = re.compile(
    rf"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIALS?|KEY|KEY_ID|APIKEY)$"
    rf"|^({SECRET_PREFIX}|{CREDENTIALS_PREFIX})",
    re.IGNORECASE,
)
# The text before the @ of a URL, even a password with a slash, but not a port and a path.
# In hf:// an @ starts the revision.
_USER_INFO = r'(?<=://)(?<!hf://)(?:[^/\s"]+|[\w.%+-]{0,99}:(?!\d+/|/)[^\s"@]{1,200})(?=@)'
_IN_A_QUERY = r"([?&](?:[\w-]{0,20}[-_])?(?i:signature|sig|token|password|secret|api_?key)=)"
_SECRET_TEXT = re.compile(rf"{_USER_INFO}|\bhf_[A-Za-z0-9]{{20,}}|{_IN_A_QUERY}[^&#\s\"'$<]+")
_SHORTEST_SECRET = 6  # hiding "1" or "true" wherever it occurs would garble a message
# The shortest prefix or suffix of a secret that is hidden: anywhere, and next to an ellipsis.
_SHORTEST_PIECE, _SHORTEST_CUT = 12, 4
_ELLIPSES = ("...", "…")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secret_values(variables: Mapping[str, str]) -> list[str]:
    """Return the values of variables that are named like credentials, and passwords in URLs."""
    named = [value for name, value in variables.items() if is_secret_name(name)]
    users = (
        user
        for value in variables.values()
        if "@" in value
        for user in re.findall(_USER_INFO, value)
    )
    passwords = [user.partition(":")[2] for user in users if ":" in user]
    return [*named, *passwords, *map(unquote, passwords)]


def secrets_in(manifest: Any) -> Iterator[str]:
    """Yield the values of a manifest's environment variables that are named like credentials."""
    if isinstance(manifest, dict):
        if _is_secret_variable(manifest):
            yield manifest["value"]
        manifest = list(manifest.values())
    if isinstance(manifest, list):
        for item in manifest:
            yield from secrets_in(item)


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide credentials in text, even where a secret was escaped or truncated."""
    spans: list[tuple[int, int]] = []
    for secret in _encodings(tuple(secrets)):
        # A variable such as TOKEN may hold a path or an endpoint, whose prefix is not secret.
        if secret.startswith(("/", "http://", "https://", "s3://")):
            spans += (found.span() for found in re.finditer(re.escape(secret), text))
            continue
        spans += _prefix_spans(secret, text)
        if secret[-_SHORTEST_CUT:] in text:
            ends = _prefix_spans(secret[::-1], text[::-1])
            spans += ((len(text) - end, len(text) - start) for start, end in ends)
    parts, shown_from = [], 0
    for start, end in sorted(spans):
        if start >= shown_from:
            parts += [text[shown_from:start], HIDDEN]
        shown_from = max(shown_from, end)
    text = "".join([*parts, text[shown_from:]])
    return _SECRET_TEXT.sub(lambda found: (found[1] or "") + HIDDEN, text)


@lru_cache(maxsize=4)
def _encodings(secrets: tuple[str, ...]) -> set[str]:
    encodings = set()
    for secret in (secret.strip() for secret in secrets):
        if len(secret) >= _SHORTEST_SECRET:
            escaped = quote(secret, safe="", errors="replace")
            encodings |= {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], escaped}
            lines = map(str.strip, secret.splitlines())
            encodings |= {line for line in lines if len(line) >= _SHORTEST_PIECE}
            encodings.add(" ".join(secret.split()))
    return encodings


def _prefix_spans(secret: str, text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of `text` that hold the secret, or a long enough prefix of it."""
    start = text.find(secret[:_SHORTEST_CUT])
    while start >= 0:
        end = start
        while end - start < len(secret) and text.startswith(secret[end - start], end):
            end += 1
        is_cut = text.startswith(_ELLIPSES, end)
        if is_hidden := is_cut or end - start >= min(len(secret), _SHORTEST_PIECE):
            yield start, end
        start = text.find(secret[:_SHORTEST_CUT], end if is_hidden else start + 1)


def redact(manifest: Any) -> Any:
    """Return a copy of `manifest` that is safe to show."""
    secrets = tuple(set(secrets_in(manifest)))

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
