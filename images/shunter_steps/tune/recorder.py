"""The metric logger that Shunter gives a recipe."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tqdm
from omegaconf import OmegaConf

from shunter.training.engines.torchtune import TorchtuneSpec, tune_settings
from shunter.training.memory import GIB
from shunter.training.shape import Shape
from shunter_steps.checkpoint.trained_weights import describe_run
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.store import TokenStore
from shunter_steps.data.tune_batches import step_size, steps_per_epoch
from shunter_steps.models.model_directory import stored_config
from shunter_steps.models.world import World, real_topology, settle_on_the_cpu
from shunter_steps.telemetry.heartbeat import heartbeat
from shunter_steps.trainer.engine import check_device, memory_metrics
from shunter_steps.trainer.fit import workload_of
from shunter_steps.trainer.process import reporting_failure, start_trainer
from shunter_steps.trainer.session import BackgroundWrite, TrainingSession

# The config's keys that affect an update, and may change from one job to the next.
_RECORDED = (
    "optimizer.",
    "lr_scheduler.",
    "loss.",
    "clip_grad_norm",
    "dtype",
    "model.lora_dropout",
)


class Recorder:
    """A torchtune metric logger that holds the training session, from before the model loads."""

    def __init__(self, **_: Any) -> None:
        self._workspace = Workspace.from_environment()
        start_trainer(self._workspace)
        self._stack = ExitStack()
        # The recipe's bar would share its line with ours.
        vars(sys.modules["__main__"])["tqdm"] = lambda **_: tqdm.tqdm(disable=True)

    @classmethod
    def beside(cls, recipe: Any, config: Any) -> "Recorder":
        """Make a recorder on a rank other than 0, where the recipe neither makes nor closes one."""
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
        steps, self._interval = self._per_epoch * config.epochs, settings.log_every_n_steps
        recorded = {
            k: settings.given.get(k, v) for k, v in values.items() if k.startswith(_RECORDED)
        }
        recorded["global_batch_size"] = step_size(settings, topology.processes)
        self.world = World(int(os.environ.get("RANK", 0)), topology.processes, self._device)
        begun = TrainingSession.begin(self._workspace, self._workload, steps, self.world, recorded)
        self.session = self._stack.enter_context(begun)
        self._metrics: dict[str, float] = {}
        self._peak, self._ended = 0, 0.0

    def begin_step(self, step: int) -> None:
        self.world.seed_step(self._workload.settings.seed, step)
        self._begun = time.perf_counter()
        self._ended = self._ended or self._begun

    def log_dict(self, payload: Mapping[str, Any], step: int) -> None:
        self._metrics = {name: float(value) for name, value in payload.items()}
        # The recipe resets CUDA's count each time that it reports it.
        self._peak = max(self._peak, round(self._metrics.get("peak_memory_alloc", 0) * GIB))

    def end_step(self, step: int, save: Callable[[Path], BackgroundWrite | None]) -> None:
        now = time.perf_counter()
        seconds, by_the_recipes_clock, self._ended = now - self._begun, now - self._ended, now
        speed = self._metrics.pop("tokens_per_second_per_gpu", 0) * self.world.size
        speed *= by_the_recipes_clock / seconds  # which also counts a save before the step
        line = {"step": step, **self._metrics, "epoch": (step - 1) // self._per_epoch + 1}
        line |= {"seconds": seconds, "tokens_per_second": round(speed, 1)}
        try:
            if directory := self.session.end_step(line, logged=not step % self._interval):
                self.session.save(partial(save, directory))
        except Exception:
            with self._stack:  # after `Stopped`, the session has a mirror to complete
                raise

    @reporting_failure()
    def close(self) -> None:
        memory = memory_metrics(self._workload, self._device)
        memory["peak_memory"] = max(memory["peak_memory"], self._peak)
        self.session.finish(self._summary | memory)
        self._stack.close()
        heartbeat.end()


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield a config's entries as they are spelt on the command line."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif f"{prefix}{key}" not in ("dataset.source", "tokenizer.path"):
            yield f"{prefix}{key}", str(value)
