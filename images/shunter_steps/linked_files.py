"""Files that are read in place, through links. Their owner may change them while a job runs."""

from pathlib import Path

from shunter_steps.step import StepError
from shunter_steps.workspace import read_record, write_record

_RECORD = ".shunter-links.json"


def note_links(directory: Path) -> None:
    links = (path for path in directory.rglob("*") if path.is_symlink())
    if states := {link.relative_to(directory).as_posix(): _state(link) for link in links}:
        write_record(directory / _RECORD, {"links": states})
    else:
        (directory / _RECORD).unlink(missing_ok=True)


def require_unchanged(directory: Path) -> None:
    if not (record := directory / _RECORD).exists():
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
