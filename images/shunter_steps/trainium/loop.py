"""A run of the Trainium engine, and the short one from which its graphs are compiled."""

import json
import os
import time
from dataclasses import dataclass, replace

import torch

from shunter.training.engines import estimate_workload
from shunter.training.engines.trainium import TrainiumSpec
from shunter.training.memory import Workload
from shunter.training.parallelism import check_devices, check_shape
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter.training.topology import Topology
from shunter_steps.checkpoint.trained_weights import describe_run
from shunter_steps.core.step import log
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.sampler import DataOrder
from shunter_steps.data.store import Examples, open_store
from shunter_steps.models.world import real_topology
from shunter_steps.trainer.figures import NOTES, check_finite, notes_before_training, step_metrics
from shunter_steps.trainer.schedule import learning_rate
from shunter_steps.trainer.session import Attempt, Peers, StepMetrics
from shunter_steps.trainium.cores import Cores, join_cores, on_neuron
from shunter_steps.trainium.learner import Learner
from shunter_steps.trainium.model import dtype_name, read_config
from shunter_steps.trainium.saving import save_if_due, write_weights

_STEPS_TRACED = 3
# Dense bf16, for a physical core.
_TFLOPS = {"trn1": 190 / 2, "trn2": 667 / 8}


@dataclass(frozen=True)
class Run:
    workspace: Workspace
    workload: Workload
    examples: Examples
    held_out: Examples
    order: DataOrder
    cores: Cores

    @classmethod
    def join(cls, workspace: Workspace, settings: Settings) -> "Run":
        shape = Shape.of(read_config(workspace.model).to_dict())
        chip = {"device": Topology.from_environment().device if on_neuron() else None}
        topology = real_topology(TrainiumSpec.name, torch.device("cpu")).model_copy(update=chip)
        TrainiumSpec().validate(settings, shape)
        check_shape(settings, shape)
        check_devices(settings, topology)
        examples, held_out = open_store(workspace.prepared, settings, shape).split(settings)
        workload, order = (
            estimate_workload(shape, settings, topology),
            DataOrder(len(examples), settings),
        )
        return cls(workspace, workload, examples, held_out, order, join_cores(settings.tensor))

    def trace(self) -> None:
        """Under neuron_parallel_compile the device computes nothing, so nothing is kept."""
        learner = Learner.load(self.workspace.model, None, self.workload, self.cores)
        few = Examples(self.held_out.store, self.held_out.indexes[:1])
        for step in range(1, _STEPS_TRACED + 1):
            batch = [self.examples[index] for index in self.order.batch(step)]
            learner.step(batch, self.order.settings.learning_rate)
            learner.held_out_loss(few)

    def train(self) -> None:
        workload, cores, settings = self.workload, self.cores, self.workload.settings
        summary = describe_run(workload, dtype_name(settings), self.examples.store) | {
            "device": "neuron" if on_neuron() else "cpu",
            "examples": len(self.examples),
            "estimated_memory": round(workload.device),
            "peak_memory": None,
        }
        heading = "{method}, {dtype}, {device}".format_map(summary)
        heading += ", synthetic data" if settings.synthetic else ""
        log.info("Rank %d of %d: %s", cores.rank, cores.size, heading)

        peers = Peers(cores.rank, cores.size, cores.largest)
        with Attempt.begin(self.workspace, workload, self.order, peers) as attempt:
            learner = Learner.load(self.workspace.model, attempt.start, workload, cores)
            if attempt.start:
                notes = json.loads((attempt.start.folder / NOTES).read_bytes())
            else:
                before = learner.held_out_loss(self.held_out)
                notes = notes_before_training(before, len(self.held_out))
            if notes and attempt.first_step > self.order.steps:  # it may have had no evaluation
                notes["held_out_loss"] = learner.held_out_loss(self.held_out)
            attempt.carry_on()
            for step in range(attempt.first_step, self.order.steps + 1):
                attempt.record(self._step(learner, step))
                save_if_due(attempt, learner, step, notes)
            if not settings.synthetic:  # nobody wants weights that learnt noise
                write_weights(attempt.trained, learner, self.order.steps)
            attempt.finish(summary | notes, _peak_tflops(workload))

    def _step(self, learner: Learner, step: int) -> StepMetrics:
        order, started = self.order, time.perf_counter()
        batch = [self.examples[index] for index in order.batch(step)]
        rate = learning_rate(order.settings, step, order.steps)
        loss, grad_norm = learner.step(batch, rate)
        check_finite(step, loss, grad_norm)
        figures = step_metrics(order, step, batch, started, loss=loss, lr=rate, grad_norm=grad_norm)
        if order.evaluates_after(step):
            return replace(figures, held_out_loss=learner.held_out_loss(self.held_out))
        return figures


def _peak_tflops(workload: Workload) -> float | None:
    chip = workload.topology.device
    if chip not in _TFLOPS or dtype_name(workload.settings) != "bf16":
        return None
    paired = int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", 2)) if chip == "trn2" else 1
    return _TFLOPS[chip] * paired
