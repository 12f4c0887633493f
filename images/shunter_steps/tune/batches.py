"""How torchtune's recipes will cut the prepared examples into steps."""

import math

from torch.utils.data import DistributedSampler

from shunter.api.memory import Batch
from shunter.api.tune_settings import TuneSettings
from shunter_steps.token_store import TokenStore


def sequences(store: TokenStore, settings: TuneSettings) -> int:
    if not settings.packed:
        return len(store)
    packs, room = 0, 0
    for length in store.lengths().tolist():
        if length > room:
            packs, room = packs + 1, store.record["max_length"]
        room -= length
    return packs


def steps_per_epoch(store: TokenStore, settings: TuneSettings, processes: int) -> int:
    """What does not fill a last step is left out."""
    batches = math.ceil(sequences(store, settings) / processes) // settings.batch_size
    steps = batches // settings.gradient_accumulation_steps
    return min(steps, settings.max_steps_per_epoch or steps)


def step_size(settings: TuneSettings, processes: int) -> int:
    return settings.batch_size * settings.gradient_accumulation_steps * processes


def largest_batch(store: TokenStore, settings: TuneSettings, processes: int) -> Batch:
    """A batch is padded to its longest example."""
    longest = store.record["max_length"]
    if not settings.packed:
        order = list(DistributedSampler[int](range(len(store)), 1, 0, settings.shuffle))  # type: ignore[arg-type]
        seen = max(1, steps_per_epoch(store, settings, processes)) * step_size(settings, processes)
        longest = int(store.lengths()[order[:seen]].max())
    return Batch(settings.batch_size * longest, settings.batch_size * longest, longest)
