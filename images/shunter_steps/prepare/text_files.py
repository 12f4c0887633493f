"""Opens a text file, compressed or not, and bounds what one line of it may cost."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from fsspec.implementations.local import LocalFileSystem

from shunter_steps.step import StepError

MAX_LINE_LENGTH = 16 * 2**20
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}


@dataclass(frozen=True)
class Row:
    place: str
    """How a message names it: `data.jsonl line 3`."""
    value: Any


@contextmanager
def open_text(path: Path, name: str) -> Iterator[TextIO]:
    compression = COMPRESSIONS.get(path.suffix.lower())
    try:
        with LocalFileSystem().open(
            str(path), "rt", compression=compression, encoding="utf-8-sig"
        ) as file:
            yield file
    except UnicodeDecodeError:
        raise StepError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise StepError(f"{name} does not unpack ({error}); fetch or pack it again") from None


def lines_of(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise StepError(f"{name} line {number} is over {MAX_LINE_LENGTH // 2**20} MiB long")
        if "\0" in line:
            raise StepError(f"{name} is not UTF-8 text; save it as UTF-8")
        yield line.removeprefix("\ufeff")  # files that were joined keep one mark each
