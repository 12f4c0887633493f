"""The errors that are shown to the user as one line, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InvalidInput(ValueError):
    """An error in the user's input. It names the field, the problem and the fix."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field
        self.problem = problem


class Unsupported(InvalidInput):
    """Input that Kubeflow Trainer or torchtune accepts, but Shunter does not support."""


class BackendError(RuntimeError):
    """A failure of the cluster or of the local machine."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the fix for an unknown name: the closest known name, or else all of them."""
    names = {name.lower(): name for name in known}
    if nearest := get_close_matches(word[:100].lower(), names, n=1):
        return f'did you mean "{names[nearest[0]]}"?'
    return f"use one of: {', '.join(sorted(names.values()))}" if names else "remove it"
