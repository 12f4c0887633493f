"""The entries of `grpo.rewards`: built-in rewards, and functions in files or sent by the SDK."""

import re
from dataclasses import dataclass

from shunter.training.values import items_of

BUILT_IN = ("exact_match", "final_number", "regex", "json_schema", "length")
FROM_SDK, SOURCE_VARIABLE = "sdk", "SHUNTER_REWARDS"
"""What stands for the file in an entry that the SDK wrote, and the variable with its source."""
_MAX_REWARDS = 16


@dataclass(frozen=True)
class RewardSpec:
    """One reward. `file` is empty for a built-in one."""

    file: str
    name: str

    @classmethod
    def of(cls, entry: str) -> "RewardSpec":
        file, _, name = entry.rpartition(":")
        return cls(file.strip(), name.strip())


def reward_entries(text: str) -> list[str]:
    if not 0 < len(entries := items_of(text)) <= _MAX_REWARDS:
        raise ValueError(f"must list 1 to {_MAX_REWARDS} rewards, such as [final_number]")
    specs = list(map(RewardSpec.of, entries))
    for entry, spec in zip(entries, specs, strict=True):
        if not spec.file and not spec.name.endswith(".py") and spec.name not in BUILT_IN:
            fix = f"write path/to/file.py:function, or one of {', '.join(BUILT_IN)}"
            raise ValueError(f'has the unknown reward "{entry[:80]}"; {fix}')
        is_file = spec.file == FROM_SDK or (spec.file.endswith(".py") and "://" not in spec.file)
        is_function = is_file and re.fullmatch(r"(?!\d)\w{1,48}", spec.name, re.ASCII)
        if entry not in BUILT_IN and not is_function:
            raise ValueError(f'has "{entry[:80]}"; write it like path/to/file.py:function')
        if sum(other.name == spec.name for other in specs) > 1:
            raise ValueError(f"has two rewards named {spec.name}; rename or remove one")
    return entries
