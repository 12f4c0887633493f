"""Keeps the results and checkpoints out of the way of a script's compile run.

That run would overwrite them with values that were never computed. Each move is a rename within
its folder, and `put_back` completes whatever an earlier pod left half done.
"""

import shutil
from pathlib import Path

from shunter_steps.core.workspace import Workspace

ASIDE = ".before-compiling"
_ALL_MOVED = ".all-moved"


def set_aside(workspace: Workspace) -> None:
    for folder in (workspace.output, workspace.checkpoints):
        (folder / ASIDE).mkdir(parents=True)
        for entry in _entries(folder, workspace):
            entry.rename(folder / ASIDE / entry.name)
        (folder / ASIDE / _ALL_MOVED).touch()


def put_back(workspace: Workspace) -> None:
    """Deletes what was written in their place."""
    for folder in (workspace.output, workspace.checkpoints):
        if (mark := folder / ASIDE / _ALL_MOVED).exists():
            for entry in _entries(folder, workspace):
                is_folder = entry.is_dir() and not entry.is_symlink()
                shutil.rmtree(entry) if is_folder else entry.unlink()
            mark.unlink()
        if (folder / ASIDE).exists():
            for entry in list((folder / ASIDE).iterdir()):
                entry.rename(folder / entry.name)
            (folder / ASIDE).rmdir()


def _entries(folder: Path, workspace: Workspace) -> list[Path]:
    kept = (folder / ASIDE, folder / "lost+found", workspace.compile_cache)
    return [entry for entry in folder.iterdir() if entry not in kept and not entry.is_mount()]
