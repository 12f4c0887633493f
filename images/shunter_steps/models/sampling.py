"""The interface through which GRPO gets completions. An inference server could stand behind it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Request:
    """A prompt's tokens, and the numbers that alone decide which completion is drawn for it."""

    prompt: list[int]
    seed: tuple[int, ...]


class Sampler(Protocol):
    """Draws completions from the current weights."""

    def sample(
        self,
        requests: Sequence[Request],
        limit: int,
        temperature: float,
        stop_tokens: Collection[int],
    ) -> list[list[int]]:
        """Each request's tokens, up to and with a stop token, or `limit` of them.

        Every rank calls this, with its replica's requests.
        """
