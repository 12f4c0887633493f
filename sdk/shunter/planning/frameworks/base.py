"""The interface between planning and a distributed framework such as torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from shunter.api.base import Manifest
from shunter.api.names import POD_INDEX_LABEL
from shunter.api.runtime import Runtime
from shunter.planning.draft import JobDraft, StepDraft, env_value, mount_paths
from shunter.planning.resources import gpu_count

SHARED_MEMORY = "/dev/shm"
NODE_INDEX = {"fieldRef": {"fieldPath": f"metadata.annotations['{POD_INDEX_LABEL}']"}}
"""The `valueFrom` of a variable that holds the node's rank."""


@dataclass(frozen=True)
class Launch:
    """A command that a framework has built to replace the trainer's."""

    command: list[str]
    args: list[str]
    engine: str | None = None
    """A key of ENGINES, if the command runs one of Shunter's engines."""
    settings: Sequence[str] = ()
    """The engine's `key=value` settings, checked, and with their defaults."""
    processes_per_node: int | None = None
    """Set if the command ignores the framework's own count."""


class Framework:
    """Tells a trainer's nodes how to find each other. This base class serves plain runtimes.

    Planning calls `validate`, `set_nodes`, `configure` and `finish`, in that order.
    """

    reserved: ClassVar[tuple[str, ...]] = ()
    """The variables that `trainer.env` may not set, and that auxiliary steps do not inherit."""

    def validate(self, runtime: Runtime) -> None:
        """Raise InvalidInput if the runtime's policy cannot be followed."""

    def set_nodes(self, draft: JobDraft, nodes: int) -> None:
        """Apply numNodes to the step that runs the nodes."""
        draft.trainer.template["spec"]["parallelism"] = nodes

    def configure(self, draft: JobDraft) -> Launch | None:
        """Set variables and ports. The job's resources are applied, its command and env not yet.

        Return None to run the command that the job or its runtime gives.
        """
        return None

    def finish(self, draft: JobDraft) -> None:
        """Add what the auxiliary steps must not inherit from the trainer, such as volumes."""

    def ssh_secret(self, draft: JobDraft) -> Manifest | None:
        """Return the Secret for the job's SSH keys, without them, if it needs one."""
        return None

    def processes_per_node(self, trainer: StepDraft) -> int | None:
        """Return the count, if known. Even a plain runtime may set torchrun's variable."""
        if not (value := env_value(trainer.main, "PET_NPROC_PER_NODE")):
            return None
        return int(value) if value.isdecimal() else gpu_count(trainer.main) or None


def open_port(step: StepDraft, port: int) -> None:
    ports = step.main.setdefault("ports", [])
    if all(entry.get("containerPort") != port for entry in ports):
        ports.append({"containerPort": port})


def add_shared_memory(step: StepDraft) -> None:
    """The default 64 MB of shared memory is too little for NCCL and for data loaders."""
    if SHARED_MEMORY not in mount_paths(step.main):
        volume = {"name": "shunter-shm", "emptyDir": {"medium": "Memory"}}
        step.mount(volume, {"name": volume["name"], "mountPath": SHARED_MEMORY})
