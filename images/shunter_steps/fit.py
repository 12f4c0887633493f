"""Compares what a run needs, on its real data, with what it has."""

import shutil
from dataclasses import replace

import numpy as np

from shunter.api.fit import Device, chosen_device, gib, misfit
from shunter.api.instances import DEVICES
from shunter.api.layout import Layout
from shunter.api.memory import GIB, Batch, Workload
from shunter.api.settings import Settings
from shunter.api.shape import Shape
from shunter.api.tune_settings import TuneSettings
from shunter_steps.step import StepError, log
from shunter_steps.token_store import Examples, Store, TokenStore
from shunter_steps.train.data_order import DataOrder, micro_batches
from shunter_steps.workspace import Workspace

_EXAMPLES_EXAMINED = 100_000


def workload_of(shape: Shape, settings: Settings, layout: Layout, store: Store) -> Workload:
    unsized = Workload(shape, settings, layout)
    if isinstance(settings, TuneSettings):
        from shunter_steps.tune import batches  # loads torch

        assert isinstance(store, TokenStore)
        batch = batches.largest_batch(store, settings, layout.processes)
    else:
        batch = largest_batch(store.split(settings)[0], settings, unsized.replicas)
    return replace(unsized, batch=batch)


def check_before_training(workload: Workload, workspace: Workspace) -> None:
    """What can be known before an accelerator is held, or even chosen."""
    layout = workload.layout
    log.info("Each process needs about %s of memory", gib(workload.device))
    if layout.accelerated:
        largest = Device("the largest GPU", max(DEVICES.values()) * GIB)
        judge(workload, chosen_device(layout) or largest)
        if layout.memory and workload.host > layout.memory:
            need = f"{gib(workload.host)} of host memory, and is limited to {gib(layout.memory)}"
            log.warning("A node may need %s; raise it in resourcesPerNode", need)
    elif layout.memory:
        judge(workload, Device("its share of the limit", layout.memory / layout.processes_per_node))
    free = shutil.disk_usage(workspace.root).free
    written = sum(f.stat().st_size for f in workspace.trained.rglob("*") if f.is_file())
    if 0 < free + written < workload.results:
        raise StepError(
            f"the results need {gib(workload.results)}, and the volume has {gib(free)} free; "
            "free some space or raise shunter/storage-size"
        )
    if 0 < free + written < workload.results + workload.checkpoints:
        log.warning(
            "Warning: checkpoints need %s beside the results, and the volume has %s free, so some "
            "will not be saved; raise shunter/storage-size, or lower keep_last_n_checkpoints",
            gib(workload.checkpoints),
            gib(free),
        )


def judge(workload: Workload, device: Device) -> None:
    if verdict := misfit(workload, device):
        if verdict.impossible:
            raise StepError(verdict.message)
        log.warning("Warning: %s", verdict.message)


def largest_batch(examples: Examples, settings: Settings, processes: int) -> Batch:
    order, lengths = DataOrder(len(examples), settings), examples.store.lengths()[examples.indexes]
    largest, tokens = np.zeros(0, np.int64), 0
    for step in range(min(order.steps, _EXAMPLES_EXAMINED // settings.global_batch_size + 1)):
        batch = np.array(order.batch(step + 1))
        # The first rank is dealt the longest example.
        for positions in micro_batches(lengths[batch].tolist(), 0, processes, settings.batch_size):
            if (total := int(lengths[batch[positions]].sum())) > tokens:
                largest, tokens = batch[positions], total
    targets = sum(int(examples[index].is_target.sum()) for index in largest.tolist())
    return Batch(tokens, targets, int(lengths[largest].max()))
