"""A remote file that can be read and sought, by asking for ranges of it."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO

from shunter_steps.storage.retries import TransientError, with_retries

_BUFFER = 4 * 2**20


def ranged_file(size: int, fetch: Callable[[str], bytes]) -> BinaryIO:
    """`fetch` takes the value of a Range header."""
    return io.BufferedReader(_Ranges(size, fetch), _BUFFER)


class _Ranges(io.RawIOBase):
    def __init__(self, size: int, fetch: Callable[[str], bytes]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        buffer[:count] = with_retries(lambda: self._exactly(count), "DOWNLOAD_RETRIES")
        self._position += count
        return count

    def _exactly(self, count: int) -> bytes:
        content = self._fetch(f"bytes={self._position}-{self._position + count - 1}")
        if len(content) != count:
            raise TransientError(f"the server sent {len(content):,} bytes for a range of {count:,}")
        return content
