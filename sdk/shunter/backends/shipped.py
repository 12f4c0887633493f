"""The runtimes that a machine has without a cluster."""

from shunter.api.runtime import Runtime
from shunter.training import catalogue


class ShippedRuntimes:
    def runtimes(self) -> list[Runtime]:
        return list(filter(None, map(catalogue.shipped_runtime, catalogue.shipped_names())))

    def runtime(self, name: str, kind: str | None = None) -> Runtime | None:
        return None if kind == "TrainingRuntime" else catalogue.shipped_runtime(name)
