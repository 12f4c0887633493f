"""What a process works out before it loads a model, in our loop and in Megatron's."""

from dataclasses import dataclass, replace
from typing import Any

from shunter.training.engines import estimate_workload
from shunter.training.memory import Workload
from shunter.training.parallelism import check_devices
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter_steps.checkpoint.trained_weights import describe_run
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.adjustments import as_trained
from shunter_steps.data.sampler import DataOrder
from shunter_steps.data.store import Examples, TokenStore, open_store
from shunter_steps.models.world import World, real_topology
from shunter_steps.trainer.device_memory import check_device, memory_figures
from shunter_steps.trainer.fit import largest_batch


@dataclass(frozen=True)
class SetUp:
    world: World
    workload: Workload
    examples: Examples
    held_out: Examples
    order: DataOrder

    @classmethod
    def checked(
        cls,
        workspace: Workspace,
        settings: Settings,
        shape: Shape,
        engine: str,
        world: World,
    ) -> "SetUp":
        topology = real_topology(engine, world.device)
        check_devices(settings, topology)
        world = replace(world, tensor=settings.tensor, pipeline=settings.pipeline)
        store = open_store(workspace.prepared, settings, shape)
        store = as_trained(store) if isinstance(store, TokenStore) else store
        examples, held_out = store.split(settings)
        workload = estimate_workload(shape, settings, topology)
        if world.rank == 0:  # it alone judges and reports the memory
            workload = replace(workload, batch=largest_batch(examples, settings, world.replicas))
            check_device(workload, world.device)
        return cls(world, workload, examples, held_out, DataOrder(len(examples), settings))

    def summary(self, dtype: str) -> dict[str, Any]:
        described = describe_run(self.workload, dtype, self.examples.store)
        return described | {"examples": len(self.examples)}

    def memory(self) -> dict[str, int]:
        """Every rank must call this."""
        figures = memory_figures(self.workload, self.world.device)
        return figures | {"peak_memory": self.world.largest(figures["peak_memory"])}
