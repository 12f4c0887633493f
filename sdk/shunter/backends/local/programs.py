"""Turns a container into a command line for this machine and its Python environment."""

import os
import re
import socket
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from shunter.api import names
from shunter.api.errors import InvalidInput
from shunter.api.model import Manifest
from shunter.api.names import Role
from shunter.backends.local.devices import device_variables
from shunter.backends.local.mounts import mount_folders, rewrite_paths
from shunter.backends.local.run_folder import RunFolder
from shunter.backends.local.variables import container_variables, expand
from shunter.planning.initializers import STORAGE_URI
from shunter.planning.resources import gpu_count

LOOPBACK = "127.0.0.1"
# Those of the machine stay, so that ~/.aws and a saved Hub token are found.
_KEPT_FROM_SHELL = ("HOME", "USER")
_INITIALIZERS = {Role.DATASET.container: names.DATASET_PATH, Role.MODEL.container: names.MODEL_PATH}


@dataclass(frozen=True)
class Program:
    container: str
    command: list[str]
    environment: dict[str, str]
    folder: Path


def command_of(container: Manifest) -> list[str]:
    target = _INITIALIZERS.get(container["name"])
    if command := container.get("command"):
        return [*command, *container.get("args", [])]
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

        def localize(text: str) -> str:
            return rewrite_paths(self._to_loopback(text, metadata, pod), folders)

        declared = container_variables(self.run, metadata, container)
        index = metadata["labels"][names.POD_INDEX_LABEL]
        variables = {"JOB_COMPLETION_INDEX": index, "SHUNTER_WORKSPACE": names.WORKSPACE} | declared
        variables = {name: localize(value) for name, value in variables.items()}
        variables["SHUNTER_SCRATCH"] = str(self.run.path)
        if _is_on_this_machine(address := declared.get(STORAGE_URI, "")):
            variables[STORAGE_URI] = address
        if "PET_MASTER_PORT" in variables:
            variables["PET_MASTER_PORT"] = str(self.port)
        if processes := variables.get("PET_NPROC_PER_NODE"):
            nodes = int(variables.get("PET_NNODES", 1))
            is_loop = names.TRAINING_LOOP_MODULE in command_of(container)
            gpus = gpu_count(container)
            shares = device_variables(int(index), nodes, processes, gpus, any_layout=is_loop)
            variables.pop(names.GPUS_VARIABLE, None)  # a laptop rehearses a GPU job on its CPU
            variables = shares | variables | {"PET_NPROC_PER_NODE": shares["PET_NPROC_PER_NODE"]}

        command = [expand(localize(word), variables) for word in command_of(container)]
        # The TrainJob's folder stands in for the image's files.
        working = container.get("workingDir", names.HOME)
        folder = Path(localize(working)) if working != names.HOME else self.job_folder
        return Program(container["name"], command, _environment(variables), folder)

    def _to_loopback(self, text: str, metadata: Manifest, pod: Manifest) -> str:
        job = metadata["labels"][names.JOBSET_NAME_LABEL]
        peer = rf"\b{job}-[a-z0-9-]{{1,63}}-\d+-\d+\.{pod.get('subdomain', job)}\b"
        text = re.sub(
            rf"(?:{peer}|\blocalhost):{names.MASTER_PORT}\b", f"{LOOPBACK}:{self.port}", text
        )
        return re.sub(peer, LOOPBACK, text)


def _is_on_this_machine(address: str) -> bool:
    """A laptop may have a /workspace of its own."""
    return address.startswith("file://") and Path(address.removeprefix("file://")).exists()


def _environment(variables: dict[str, str]) -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    own = {name: value for name, value in variables.items() if name not in _KEPT_FROM_SHELL}
    environment = {"GLOO_SOCKET_IFNAME": loopback, "PYTHONUNBUFFERED": "1", **os.environ, **own}
    python = [str(Path(sys.executable).parent), sysconfig.get_path("scripts")]
    environment["PATH"] = os.pathsep.join([*python, environment.get("PATH", os.defpath)])
    return environment
