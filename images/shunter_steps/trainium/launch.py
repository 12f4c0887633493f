"""The Trainium launcher: python -m shunter_steps.trainium.launch COMMAND...

It fills the compile cache by running the command under neuron_parallel_compile, and then runs it.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import sys
from contextlib import nullcontext, suppress
from importlib import metadata
from pathlib import Path

from shunter.api.annotations import StallLimits
from shunter.api.version import VERSION
from shunter.protocol.termination import STALL_VARIABLE
from shunter.training.engines.trainium import TrainiumSpec
from shunter_steps.checkpoint.mirror import mirroring
from shunter_steps.core.step import StepError, exit_now, exit_on_error, log, start_step
from shunter_steps.core.workspace import Workspace
from shunter_steps.trainium.processes import STOPPED, Nodes, run_command

SWITCH_VARIABLE = "SHUNTER_PRECOMPILE"
_COMPILER = "neuron_parallel_compile"
_PACKAGES = ("neuronx-cc", "torch-neuronx", "neuronx-distributed", "optimum-neuron", "transformers")
_SHAPES_GRAPHS = re.compile(r"PET_NNODES|PET_NPROC_PER_NODE|XLA_.*|NEURON_(?!RT_|PJRT_).*")
_LARGEST_SCRIPT = 2**20
ASIDE = ".before-compiling"
_ALL_MOVED = ".all-moved"
_REPORTING_OFF = {"WANDB_MODE": "disabled"}


def launch(command: list[str], workspace: Workspace) -> int:
    if not command:
        raise StepError("there is nothing to run; set spec.trainer.command")
    wanted = _precompiling_is_wanted()
    is_own_loop = TrainiumSpec.module in command
    nodes = Nodes.meet(StallLimits.of(os.environ.get(STALL_VARIABLE, "")).start)
    if nodes.rank == 0:
        put_back(workspace)
        _clear_locks(workspace)
    nodes.wait_for_all()

    mark = workspace.compile_cache / "precompiled" / _fingerprint(command, workspace)
    if nodes.all_agree(wanted):
        if nodes.all_agree(mark.exists()):
            log.info("The compile cache is warm")
        elif code := _precompile(command, workspace, nodes, guarded=not is_own_loop):
            log.warning("The compile run ended with exit code %d", code)
            return code
        else:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.write_text(f"{VERSION}\n")
    # Our loop mirrors for itself.
    with mirroring(workspace) if nodes.rank == 0 and not is_own_loop else nullcontext():
        return run_command(command)


def _precompiling_is_wanted() -> bool:
    if (switch := os.environ.get(SWITCH_VARIABLE, "true").lower()) not in ("true", "false"):
        raise StepError(f"{SWITCH_VARIABLE} in spec.trainer.env must be true or false")
    if switch == "true" and not shutil.which(_COMPILER):
        log.warning("Warning: the image has no %s, so nothing is compiled ahead", _COMPILER)
        return False
    return switch == "true"


def _precompile(command: list[str], workspace: Workspace, nodes: Nodes, *, guarded: bool) -> int:
    """Run the compile trial. If `guarded`, keep the user's script from overwriting results."""
    log.info("Compiling the graphs ahead. This run computes nothing: ignore any loss in its log")
    if keeper := guarded and nodes.rank == 0:
        set_aside(workspace)
    nodes.wait_for_all()
    # In one word, or the compiler would take the script's --world_size or --log_level for its own.
    trial = [_COMPILER, "sh", "-c", f"exec {shlex.join(command)}"]
    if not (code := run_command(trial, os.environ | _REPORTING_OFF, saves=False)):
        nodes.wait_for_all()
    if keeper and code and nodes.links:
        # The other nodes may still be writing.
        log.warning("Earlier results and checkpoints stay in %s until the next attempt", ASIDE)
    elif keeper:
        put_back(workspace)
    if not code:
        nodes.wait_for_all()
    return code


def _clear_locks(workspace: Workspace) -> None:
    """Clear the locks of a pod that died while compiling, if the cache is the job's own."""
    cache, flags = workspace.compile_cache, os.environ.get("NEURON_CC_FLAGS", "")
    is_own = os.environ.get("NEURON_COMPILE_CACHE_URL") == str(cache) and "cache_dir" not in flags
    is_used = is_own and cache.exists() and shutil.which(_COMPILER)
    if is_used and run_command([_COMPILER, "--command", "clear-locks"], saves=False) == STOPPED:
        exit_now(STOPPED)


def _fingerprint(command: list[str], workspace: Workspace) -> str:
    """A digest of what determines the graphs. Any that it misses is compiled during training."""
    variables = {k: v for k, v in os.environ.items() if _SHAPES_GRAPHS.fullmatch(k)}
    versions = {"shunter": VERSION}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    digest = hashlib.sha256(json.dumps([command, variables, versions], sort_keys=True).encode())
    words = re.split(r"""[\s=;"']+""", " ".join(command))
    for path in [workspace.model / "config.json", *map(Path, words)]:
        with suppress(OSError):
            if path.is_file() and path.stat().st_size <= _LARGEST_SCRIPT:
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def set_aside(workspace: Workspace) -> None:
    """Move the results and checkpoints out of the way of a script's compile run."""
    for directory in (workspace.output, workspace.checkpoints):
        (directory / ASIDE).mkdir(parents=True)
        for entry in _entries(directory, workspace):
            entry.rename(directory / ASIDE / entry.name)
        (directory / ASIDE / _ALL_MOVED).touch()


def put_back(workspace: Workspace) -> None:
    """Undo `set_aside`, even a half-done one, and delete what the compile run wrote."""
    for directory in (workspace.output, workspace.checkpoints):
        if (mark := directory / ASIDE / _ALL_MOVED).exists():
            for entry in _entries(directory, workspace):
                is_directory = entry.is_dir() and not entry.is_symlink()
                shutil.rmtree(entry) if is_directory else entry.unlink()
            mark.unlink()
        if (directory / ASIDE).exists():
            for entry in list((directory / ASIDE).iterdir()):
                entry.rename(directory / entry.name)
            (directory / ASIDE).rmdir()


def _entries(directory: Path, workspace: Workspace) -> list[Path]:
    kept = (directory / ASIDE, directory / "lost+found", workspace.compile_cache)
    return [entry for entry in directory.iterdir() if entry not in kept and not entry.is_mount()]


if __name__ == "__main__":
    with exit_on_error():
        start_step(None)
        exit_now(launch(sys.argv[1:], Workspace.from_environment()))
