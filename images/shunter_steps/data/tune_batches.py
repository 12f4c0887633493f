"""Predicts how torchtune's recipes divide the prepared examples into steps."""

import math

from torch.utils.data import DistributedSampler

from shunter.training.engines.torchtune import TuneSettings
from shunter.training.memory import Batch
from shunter.training.topology import Topology
from shunter_steps.core.step import StepError, log
from shunter_steps.data.adjustments import Adjustments, as_trained
from shunter_steps.data.store import TokenStore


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
    if not Adjustments.read(store.directory).fills_last_step:
        return whole_steps_per_epoch(store, settings, processes)
    steps = math.ceil(sequences(as_trained(store), settings) / step_size(settings, processes))
    return min(steps, settings.max_steps_per_epoch or steps)


def whole_steps_per_epoch(store: TokenStore, settings: TuneSettings, processes: int) -> int:
    """Return the steps of an epoch, without a short last one."""
    batches = math.ceil(sequences(store, settings) / processes) // settings.batch_size
    steps = batches // settings.gradient_accumulation_steps
    return min(steps, settings.max_steps_per_epoch or steps)


def fill_last_step(sampler: DistributedSampler[int], per_process: int) -> None:
    """Make the sampler pad the last step with the epoch's first examples."""
    sampler.num_samples += -sampler.num_samples % per_process
    sampler.total_size = sampler.num_samples * sampler.num_replicas


def step_size(settings: TuneSettings, processes: int) -> int:
    return settings.batch_size * settings.gradient_accumulation_steps * processes


def largest_batch(store: TokenStore, settings: TuneSettings, processes: int) -> Batch:
    """Return the largest batch, padded to its longest example."""
    longest = store.record["max_length"]
    if not settings.packed:
        order = list(DistributedSampler[int](range(len(store)), 1, 0, settings.shuffle))  # type: ignore[arg-type]
        seen = max(1, steps_per_epoch(store, settings, processes)) * step_size(settings, processes)
        longest = int(store.lengths()[order[:seen]].max())
    return Batch(settings.batch_size * longest, settings.batch_size * longest, longest)


def check_steps(store: TokenStore, settings: TuneSettings, topology: Topology) -> None:
    if not whole_steps_per_epoch(store, settings, topology.processes):
        raise StepError(
            f"torchtune would take no step: one needs {step_size(settings, topology.processes)} "
            f"sequences (batch_size={settings.batch_size} x gradient_accumulation_steps="
            f"{settings.gradient_accumulation_steps} x {topology.processes} process(es)), and the "
            f"data gives {sequences(store, settings)}; lower those, or add data"
        )
    per_epoch = steps_per_epoch(store, settings, topology.processes)
    steps = per_epoch * (settings.epochs or 1)
    if per_epoch < (settings.max_steps_per_epoch or 0):
        log.warning("Warning: the data lasts for %d steps; raise epochs for more", per_epoch)
    if steps <= (settings.warmup_steps or 0):
        log.warning(
            "Warning: all %d steps fall within the warm-up, so the model will learn little; "
            "lower lr_scheduler.num_warmup_steps from %d",
            steps,
            settings.warmup_steps,
        )
