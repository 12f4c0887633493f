"""What a process works out before it loads a model, in our loop and in Megatron's."""

from dataclasses import dataclass, replace
from typing import Any

from shunter.api.layout import Engine
from shunter.api.memory import Workload
from shunter.api.parallelism import check_devices
from shunter.api.settings import Settings
from shunter.api.shape import Shape
from shunter_steps.adjustments import as_trained
from shunter_steps.corpus_store import open_store
from shunter_steps.device_memory import check_device, memory_figures
from shunter_steps.fit import largest_batch
from shunter_steps.token_store import Examples, TokenStore
from shunter_steps.train.data_order import DataOrder
from shunter_steps.train.world import World, real_layout
from shunter_steps.trained_weights import describe_run
from shunter_steps.workspace import Workspace


@dataclass(frozen=True)
class SetUp:
    world: World
    workload: Workload
    examples: Examples
    held_out: Examples
    order: DataOrder

    @classmethod
    def checked(
        cls, workspace: Workspace, settings: Settings, shape: Shape, engine: Engine, world: World
    ) -> "SetUp":
        layout = real_layout(engine, world.device)
        check_devices(settings, layout)
        world = replace(world, tensor=settings.tensor, pipeline=settings.pipeline)
        store = open_store(workspace.prepared, settings, shape)
        store = as_trained(store) if isinstance(store, TokenStore) else store
        examples, held_out = store.split(settings)
        workload = Workload(shape, settings, layout)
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
