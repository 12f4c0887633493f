"""Opens a text file, compressed or not, and limits the length of its lines."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any, BinaryIO, TextIO

from shunter_steps.core.step import StepError

MAX_LINE_LENGTH = 16 * 2**20
COMPRESSIONS: dict[str, Callable[..., Any]] = {
    ".gz": partial(gzip.open, mode="rt"),
    ".bz2": partial(bz2.open, mode="rt"),
    ".xz": partial(lzma.open, mode="rt"),
}


@dataclass(frozen=True)
class Row:
    """One row of a data file."""

    place: str
    """Its location for error messages, such as `data.jsonl line 3`."""
    value: Any


@contextmanager
def as_text(stream: BinaryIO, name: str) -> Iterator[TextIO]:
    unpack = COMPRESSIONS.get(PurePath(name).suffix.lower(), io.TextIOWrapper)
    try:
        with unpack(stream, encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise StepError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise StepError(f"{name} cannot be decompressed ({error}); replace the file") from None


def lines_of(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise StepError(f"{name} line {number} is over {MAX_LINE_LENGTH // 2**20} MiB long")
        yield line
