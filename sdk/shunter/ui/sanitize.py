"""Removes terminal escapes and credentials from whatever is sent to the page."""

import os
from collections.abc import Sequence
from typing import Any

from shunter.api.redaction import redact_text, secret_values, secrets_in
from shunter.api.runtime import Runtime
from shunter.backends.base import StoredJob
from shunter.protocol.logs import as_plain_text


def secrets_of(job: StoredJob, runtime: Runtime | None = None) -> list[str]:
    """Return the values to redact, including this shell's, which a local run inherits."""
    manifests = [job.body["spec"], runtime and runtime.manifest()]
    values = [*secrets_in(manifests), *secret_values(os.environ)]
    # Logs are redacted line by line.
    return [line for value in values for line in value.splitlines()]


def shown(value: Any, secrets: Sequence[str]) -> Any:
    if isinstance(value, str):
        return redact_text(as_plain_text(value), secrets)
    if isinstance(value, dict):
        return {key: shown(item, secrets) for key, item in value.items()}
    return [shown(item, secrets) for item in value] if isinstance(value, list) else value
