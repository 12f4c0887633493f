"""A reward for measuring speed. It costs nothing, and differs within every group."""

from typing import Any


def even_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 == 0 for token in tokens) / len(tokens) for tokens in completion_ids]
