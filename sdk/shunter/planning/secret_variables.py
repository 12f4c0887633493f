"""Tells Shunter's own steps which of their variables come from a Secret, so that they mask them.

Planning reads no Secret, so it cannot name the keys of an `envFrom`. Each reference is repeated
under a prefix instead.
"""

from collections.abc import Sequence

from shunter.api.base import Manifest
from shunter.api.names import STEPS_MODULE_PREFIX
from shunter.api.redaction import SECRET_PREFIX, is_secret_name
from shunter.planning.draft import StepDraft


def mark_secret_variables(steps: Sequence[StepDraft]) -> None:
    """Tell Shunter's own programs which variables come from a Secret, so that they mask them."""
    for container in (container for step in steps for container in step.containers):
        words = [*container.get("command", []), *container.get("args", [])]
        if any(STEPS_MODULE_PREFIX in word for word in words):
            container.update(with_secret_copies(container))


def with_secret_copies(container: Manifest) -> Manifest:
    """Return the container with each Secret reference repeated under SECRET_PREFIX.

    Planning reads no Secret, so it cannot list the keys of an `envFrom`. References whose names
    already look secret are not repeated.
    """
    variables = (
        entry
        for entry in container.get("env", [])
        if "secretKeyRef" in entry.get("valueFrom", {}) and not is_secret_name(entry["name"])
    )
    sources = (
        source
        for source in container.get("envFrom", [])
        if "secretRef" in source and not is_secret_name(source.get("prefix", "") + "*")
    )
    copies = {
        "env": [entry | {"name": f"{SECRET_PREFIX}{n}"} for n, entry in enumerate(variables)],
        "envFrom": [
            source | {"prefix": f"{SECRET_PREFIX}{n}_"} for n, source in enumerate(sources)
        ],
    }
    return container | {field: [*container[field], *new] for field, new in copies.items() if new}
