"""A directory that an initializer fills, with files or with links to files read in place."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import read_record, write_record

_LINKS = ".shunter-links.json"


def note_links(directory: Path) -> None:
    links = (path for path in directory.rglob("*") if path.is_symlink())
    if states := {link.relative_to(directory).as_posix(): _state(link) for link in links}:
        write_record(directory / _LINKS, {"links": states})
    else:
        (directory / _LINKS).unlink(missing_ok=True)


def require_unchanged(directory: Path) -> None:
    if not (record := directory / _LINKS).exists():
        return
    for name, state in read_record(record, "an initializer")["links"].items():
        if _state(link := directory / name) != state:
            raise StepError(
                f"{link.resolve()} is read in place, and has changed since the job began; put it "
                f"back with its time, or delete {record} if its content is the same"
            )


def _state(link: Path) -> list[int] | None:
    """Whole seconds, since some file systems forget the rest."""
    if not link.exists():
        return None
    found = link.stat()
    return [found.st_size, int(found.st_mtime)]


# Inside the folder, not beside it: the folder may be a mount point.
_STAGING = ".shunter-partial"
_RECORD = ".shunter-download.json"


@contextmanager
def staging(folder: Path, files: Sequence[str], origin: dict[str, Any]) -> Iterator[Path]:
    """Yield a hidden folder for `files`, and move them into `folder` once all have arrived."""
    stage = folder / _STAGING
    stage.mkdir(parents=True, exist_ok=True)
    yield stage
    for stale in download_record(folder).get("files", []):
        (folder / stale).unlink(missing_ok=True)
    # Loaders take config.json as the sign of a model, so it comes last.
    for name in sorted(files, key=lambda name: name == "config.json"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (stage / name).replace(folder / name)
    note_links(folder)
    write_record(folder / _RECORD, {**origin, "files": list(files)})
    shutil.rmtree(stage)


def download_record(folder: Path) -> dict[str, Any]:
    """Where the files came from. Empty if something other than Shunter put them there."""
    return read_record(folder / _RECORD, "an initializer") if (folder / _RECORD).exists() else {}


def require_whole(folder: Path) -> None:
    if (folder / _STAGING).exists():
        raise StepError(f"the download into {folder} did not finish; run its initializer again")
    if not folder.is_dir():
        raise StepError(f"{folder} is missing; set spec.initializer.{folder.name}.storageUri")
