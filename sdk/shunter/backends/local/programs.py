"""Turns a container into a command line for this machine and its Python environment."""

import os
import re
import socket
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from shunter.api import names
from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.api.names import Role
from shunter.api.redaction import secret_values
from shunter.backends.local.devices import device_variables
from shunter.backends.local.lone_rank import without_torchrun
from shunter.backends.local.mounts import mount_folders, plain_path, rewrite_paths
from shunter.backends.local.run_folder import RunFolder
from shunter.backends.local.variables import container_variables, expand
from shunter.planning.initializers import STORAGE_URI
from shunter.planning.neuron import without_launcher
from shunter.planning.progress import NO_PROXY
from shunter.planning.resources import gpu_count
from shunter.planning.secret_variables import with_secret_copies
from shunter.planning.trainer import TIDY_HEAP
from shunter.protocol import progress, termination
from shunter.protocol.cache import CACHE_FOLDER
from shunter.training.topology import TOPOLOGY_VARIABLE, Topology

LOOPBACK = "127.0.0.1"
# Those of the machine stay, so that ~/.aws and a saved Hub token are found.
_KEPT_FROM_SHELL = ("HOME", "USER")
_ADDRESSES = (
    *(STORAGE_URI, names.CORPUS_PREFIX + STORAGE_URI, names.EXPORT_VARIABLE),
    *(termination.MIRROR_VARIABLE, termination.RESUME_VARIABLE),
)
_OWN_MODULE = re.compile(r"shunter_steps(\.\w+)+")
_INITIALIZERS = {Role.DATASET.container: names.DATASET_PATH, Role.MODEL.container: names.MODEL_PATH}


@dataclass(frozen=True)
class Program:
    container: str
    command: list[str]
    environment: dict[str, str]
    folder: Path
    secrets: list[str]
    linked: list[Path]
    """The mounts' directories that it reaches by `plain_path`."""


def command_of(container: Manifest) -> list[str]:
    target = _INITIALIZERS.get(container["name"])
    if command := container.get("command"):
        return [*without_launcher(command), *container.get("args", [])]
    if target:  # Kubeflow's initializer images do the same job
        return ["python", "-m", names.INITIALIZER_MODULE, Path(target).name, target]
    fix = "set spec.trainer.command" if container["name"] == names.TRAINER_CONTAINER else "add one"
    problem = "has no command, and a local run cannot use its image's"
    raise InvalidInput(f'container "{container["name"]}"', f"{problem}; {fix}")


@dataclass(frozen=True)
class Translator:
    run: RunFolder
    job_folder: Path
    port: int
    """Stands for 29500, so that runs can go side by side."""

    def program(self, job: Manifest, metadata: Manifest, container: Manifest) -> Program:
        pod = job["spec"]["template"]["spec"]
        folders = mount_folders(self.run, metadata["name"], pod, container)
        # Anything but Shunter's own steps may hand a path to a shell.
        is_own = any(map(_OWN_MODULE.fullmatch, command_of(container)))
        linked = [] if is_own else list(folders.values())
        paths = {path: str(f) if is_own else plain_path(f) for path, f in folders.items()}
        escaped = {path: here.replace("$", "$$") for path, here in paths.items()}

        def localize(text: str, paths: dict[str, str] = paths) -> str:
            return rewrite_paths(self._to_loopback(text, metadata, pod), paths)

        declared = container_variables(self.run, metadata, container)
        index = metadata["labels"][names.POD_INDEX_LABEL]
        variables = {"JOB_COMPLETION_INDEX": index, "SHUNTER_WORKSPACE": names.WORKSPACE} | declared
        variables = {name: localize(value) for name, value in variables.items()}
        variables |= self._addresses_here(declared)
        variables["SHUNTER_SCRATCH"] = str(self.run.path)
        variables[names.CACHE_VARIABLE] = str(self.run.home / CACHE_FOLDER)
        for name in (names.LINKABLE_WORKSPACE_VARIABLE, names.EFA_VARIABLE):
            variables.pop(name, None)
        if termination.REPORT_VARIABLE in variables:
            variables[termination.REPORT_VARIABLE] = str(self.run.report(metadata["name"]))
            variables[termination.COMMAND_VARIABLE] = termination.resume_command(
                self.run.path.name, None
            )
        variables |= self._reporting_here(variables)
        if "PET_MASTER_PORT" in variables:
            variables["PET_MASTER_PORT"] = str(self.port)
        if topology := variables.get(TOPOLOGY_VARIABLE):
            variables[TOPOLOGY_VARIABLE] = _without_limits(topology)
        if "PET_NPROC_PER_NODE" in variables:
            variables = _with_devices(variables, container, int(index))

        command = [expand(localize(word, escaped), variables) for word in command_of(container)]
        # The TrainJob's folder stands in for the image's files.
        working = container.get("workingDir", names.HOME)
        folder = Path(localize(working)) if working != names.HOME else self.job_folder
        command, environment = without_torchrun(command, _environment(variables))
        marked = container_variables(self.run, metadata, with_secret_copies(container))
        secrets = secret_values(marked | environment)
        return Program(container["name"], command, environment, folder, secrets, linked)

    def _reporting_here(self, variables: dict[str, str]) -> dict[str, str]:
        if not variables.get(progress.URL_VARIABLE, "").startswith(f"http://{LOOPBACK}:"):
            return {}
        given = {**os.environ, **variables}
        either = next(filter(None, map(given.get, NO_PROXY)), "")
        lists = {name: given.get(name) or either for name in NO_PROXY}
        direct = {
            n: f"{hosts},{LOOPBACK}".lstrip(",") for n, hosts in lists.items() if hosts != "*"
        }
        return direct | {progress.TOKEN_VARIABLE: str(self.run.token)}

    def _addresses_here(self, declared: dict[str, str]) -> dict[str, str]:
        """A laptop may have a /workspace of its own."""
        paths = {
            name: Path(declared[name].removeprefix("file://"))
            for name in _ADDRESSES
            if declared.get(name, "").startswith("file://")
        }
        return {
            name: declared[name]
            for name, path in paths.items()
            if path.exists() or path.is_relative_to(self.job_folder)
        }

    def _to_loopback(self, text: str, metadata: Manifest, pod: Manifest) -> str:
        job = metadata["labels"][names.JOBSET_NAME_LABEL]
        peer = rf"\b{job}-[a-z0-9-]{{1,63}}-\d+-\d+\.{pod.get('subdomain', job)}\b"
        text = re.sub(
            rf"(?:{peer}|\blocalhost):{names.MASTER_PORT}\b", f"{LOOPBACK}:{self.port}", text
        )
        return re.sub(peer, LOOPBACK, text)


def _with_devices(variables: dict[str, str], container: Manifest, node: int) -> dict[str, str]:
    words = command_of(container)
    shares = device_variables(
        node,
        int(variables.get("PET_NNODES", 1)),
        variables["PET_NPROC_PER_NODE"],
        gpu_count(container),
        any_layout=names.TRAINING_LOOP_MODULE in words and not any("parallel." in w for w in words),
    )
    # A laptop rehearses a GPU job on its CPU.
    own = {name: value for name, value in variables.items() if name != names.GPUS_VARIABLE}
    if names.GPUS_VARIABLE in variables and not shares.get("CUDA_VISIBLE_DEVICES"):
        shares |= TIDY_HEAP
    return shares | own | {"PET_NPROC_PER_NODE": shares["PET_NPROC_PER_NODE"]}


def _without_limits(topology: str) -> str:
    """They are the cluster's. The trainer compares the run with what this machine has."""
    unknown = {"memory": None, "on_gpus": False, "device": None}
    return Topology.model_validate_json(topology).model_copy(update=unknown).model_dump_json()


def _environment(variables: dict[str, str]) -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    own = {name: value for name, value in variables.items() if name not in _KEPT_FROM_SHELL}
    environment = {"GLOO_SOCKET_IFNAME": loopback, "PYTHONUNBUFFERED": "1", **os.environ, **own}
    python = [str(Path(sys.executable).parent), sysconfig.get_path("scripts")]
    environment["PATH"] = os.pathsep.join([*python, environment.get("PATH", os.defpath)])
    return environment
