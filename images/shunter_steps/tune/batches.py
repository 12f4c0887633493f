"""How torchtune's recipes will cut the prepared examples into steps."""

import math

from torch.utils.data import DistributedSampler

from shunter.api.memory import Batch
from shunter.api.tune_settings import TuneSettings
from shunter_steps.adjustments import Adjustments, as_trained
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
    if not Adjustments.read(store.folder).fills_last_step:
        return whole_steps_per_epoch(store, settings, processes)
    steps = math.ceil(sequences(as_trained(store), settings) / step_size(settings, processes))
    return min(steps, settings.max_steps_per_epoch or steps)


def whole_steps_per_epoch(store: TokenStore, settings: TuneSettings, processes: int) -> int:
    """Without a short last step."""
    batches = math.ceil(sequences(store, settings) / processes) // settings.batch_size
    steps = batches // settings.gradient_accumulation_steps
    return min(steps, settings.max_steps_per_epoch or steps)


def fill_last_step(sampler: DistributedSampler[int], per_process: int) -> None:
    """The sampler then repeats the epoch's first examples, as it does to even out its ranks."""
    sampler.num_samples += -sampler.num_samples % per_process
    sampler.total_size = sampler.num_samples * sampler.num_replicas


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
