"""A recipe's metric logger. It holds the process's attempt, from before any weight is read."""

import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import tqdm
from omegaconf import OmegaConf

from shunter.training.engines.torchtune import TorchtuneSpec, tune_settings
from shunter.training.memory import GIB
from shunter.training.shape import Shape
from shunter_steps.checkpoint.trained_weights import describe_run
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.store import TokenStore
from shunter_steps.data.tune_batches import step_size, steps_per_epoch
from shunter_steps.models.model_directory import stored_config
from shunter_steps.models.world import World, real_topology, settle_on_the_cpu
from shunter_steps.telemetry.heartbeat import heartbeat
from shunter_steps.trainer.device_memory import check_device, memory_figures
from shunter_steps.trainer.fit import workload_of
from shunter_steps.trainer.process import reporting_failure, start_trainer
from shunter_steps.trainer.saving import Saver
from shunter_steps.trainer.session import Attempt, Peers

# The config's keys that shape an update, and may change from one job to the next.
_RECORDED = (
    "optimizer.",
    "lr_scheduler.",
    "loss.",
    "clip_grad_norm",
    "dtype",
    "model.lora_dropout",
)


class Recorder:
    def __init__(self, **_: Any) -> None:
        self._workspace = Workspace.from_environment()
        start_trainer(self._workspace)
        self._stack = ExitStack()
        # The recipe's bar would share its line with ours.
        vars(sys.modules["__main__"])["tqdm"] = lambda **_: tqdm.tqdm(disable=True)

    @classmethod
    def beside(cls, recipe: Any, config: Any) -> "Recorder":
        """For any process but the first, where the recipe neither makes nor closes one."""
        (recorder := cls()).log_config(config)
        plain_cleanup = recipe.cleanup

        def cleanup() -> None:
            plain_cleanup()
            recorder.close()

        recipe.cleanup = cleanup
        return recorder

    @reporting_failure()
    def log_config(self, config: Any) -> None:
        values = dict(_flat(OmegaConf.to_container(config)))
        settings = tune_settings(values)
        self._device = torch.device(config.device)
        if self._device.type == "cpu":
            settle_on_the_cpu()
        topology = real_topology(TorchtuneSpec.name, self._device)
        store = TokenStore(self._workspace.prepared)
        shape = Shape.of(stored_config(self._workspace.model))
        self._workload = workload_of(shape, settings, topology, store)
        check_device(self._workload, self._device)

        self._summary = describe_run(self._workload, config.dtype, store)
        self._per_epoch = steps_per_epoch(store, settings, topology.processes)
        self.steps, self._interval = self._per_epoch * config.epochs, settings.log_every_n_steps
        self.seed = settings.seed
        recorded = {
            k: settings.given.get(k, v) for k, v in values.items() if k.startswith(_RECORDED)
        }
        recorded["global_batch_size"] = step_size(settings, topology.processes)
        self.world = World(int(os.environ.get("RANK", 0)), topology.processes, self._device)
        peers = Peers(self.world.rank, self.world.size, self.world.largest)
        begun = Attempt.begin(self._workspace, self._workload, self, peers, recorded)
        self.attempt = self._stack.enter_context(begun)
        self._figures: dict[str, float] = {}
        self._peak, self._unrecorded_seconds, self._ended = 0, 0.0, 0.0
        self.saver: Saver | None = None

    def begin_step(self) -> None:
        self._begun = time.perf_counter()
        self._ended = self._ended or self._begun

    @reporting_failure()
    def log_dict(self, payload: Mapping[str, Any], step: int) -> None:
        self._figures = figures = {name: float(value) for name, value in payload.items()}
        if not math.isfinite(figures["loss"]):
            if self.saver:  # the job ends here, and the save under way may be its only one
                self.saver.wait()
            raise StepError(f"at step {step} the loss is {figures['loss']}; lower optimizer.lr")
        # The recipe resets CUDA's count each time that it reports it.
        self._peak = max(self._peak, round(figures.get("peak_memory_alloc", 0) * GIB))

    @reporting_failure()
    def end_step(self, step: int) -> None:
        now = time.perf_counter()
        seconds, by_the_recipes_clock, self._ended = now - self._begun, now - self._ended, now
        self._unrecorded_seconds += seconds
        if self.world.rank == 0 and not step % self._interval:
            rate = self._figures.pop("tokens_per_second_per_gpu") * self.world.size
            rate *= by_the_recipes_clock / seconds  # which also counts a save before the step
            epoch = (step - 1) // self._per_epoch + 1
            line = {"step": step, **self._figures, "epoch": epoch}
            line["seconds"], self._unrecorded_seconds = round(self._unrecorded_seconds, 4), 0
            self.attempt.add_metrics(line | {"tokens_per_second": round(rate, 1)})
        self.attempt.count_step(step, seconds)

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """The attempt gets to see the error: after `Stopped` it has a mirror to complete."""
        try:
            yield
        except Exception:
            with self._stack:
                raise

    @reporting_failure()
    def close(self) -> None:
        memory = memory_figures(self._workload, self._device)
        memory["peak_memory"] = max(memory["peak_memory"], self._peak)
        self.attempt.finish(self._summary | memory)
        self._stack.close()
        heartbeat.end()


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """As on the command line."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif f"{prefix}{key}" not in ("dataset.source", "tokenizer.path"):
            yield f"{prefix}{key}", str(value)
