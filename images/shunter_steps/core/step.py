"""Runs a step's process: logging with secrets masked, progress lines and error reporting."""

import errno
import io
import json
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn, TextIO

from shunter.api.errors import InvalidInput
from shunter.api.names import JOB_VARIABLE, LOCAL_POD_VARIABLE
from shunter.api.redaction import redact_text, secret_values
from shunter.protocol.logs import ERROR_PREFIX, FORMAT_VARIABLE, JSON_KEY, Progress, parse_progress
from shunter.protocol.termination import ATTEMPT_VARIABLE

log = logging.getLogger("shunter")
# Read once at start-up, so that masking does not depend on later changes to the environment.
_secrets: list[str] = []
LESS_MEMORY = "lower batch_size or tokenizer.max_seq_len, set enable_activation_checkpointing=true"


class StepError(Exception):
    """An expected failure. Its message gives the cause and the fix, so no traceback is logged."""


def masked(text: str) -> str:
    """Return `text` with this step's secrets hidden."""
    prefix = ERROR_PREFIX if text.startswith(ERROR_PREFIX) else ""  # a secret may be "shunter"
    return prefix + redact_text(text.removeprefix(prefix), _secrets or secret_values(os.environ))


class _MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))


class _MaskedRecord(logging.LogRecord):
    """Masks secrets also for libraries that install their own log handlers."""

    def getMessage(self) -> str:
        return masked(super().getMessage())


class _MaskedStream:
    """Masks secrets on stderr, where warnings and other threads' tracebacks go."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(masked(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _JsonFormatter(_MaskingFormatter):
    def format(self, record: logging.LogRecord) -> str:
        message, get = super().format(record), os.environ.get
        progress = parse_progress(message)
        fields = {
            JSON_KEY: 1,
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "job": job_name(),
            "rank": int(rank) if (rank := get("RANK", "")).isdecimal() else None,
            "attempt": int(attempt) + 1 if (attempt := get(ATTEMPT_VARIABLE)) else None,
            "message": message,
            "progress": progress and {k: v for k, v in vars(progress).items() if k != "note"},
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})


def job_name() -> str | None:
    """Return the TrainJob's name, if it is in the environment."""
    return os.environ.get(JOB_VARIABLE, "").rpartition("/")[2] or None


def run_step(work: Callable[[], object], log_file: Path | None = None) -> NoReturn:
    """Run `work` as the main function of a step, and exit the process."""
    with exit_on_error():
        start_step(log_file)
        work()
    exit_now(0)


def start_step(log_file: Path | None) -> None:
    """Set up logging and the SIGTERM handler, once."""
    if log.handlers:
        return
    # As a container's first process, Python would otherwise ignore SIGTERM.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    form = os.environ.get(FORMAT_VARIABLE, "").lower() or "text"
    if isinstance(sys.stdout, io.TextIOWrapper):  # logs are read as UTF-8 in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    _secrets[:] = [*secret_values(os.environ), ""]  # never empty, so never read again
    logging.setLogRecordFactory(_MaskedRecord)
    sys.stderr = _MaskedStream(sys.stderr)
    _log_to(output := logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO)
    log.propagate = False
    if log_file:
        log_file.parent.mkdir(parents=True, exist_ok=True)
        _log_to(logging.FileHandler(log_file, encoding="utf-8"))
    if form == "json":
        output.setFormatter(_JsonFormatter())
        logging.root.addHandler(output)  # for the libraries' warnings
        logging.captureWarnings(True)
    elif form != "text":
        raise InvalidInput(FORMAT_VARIABLE, f'is "{form}"; set it to text or json')


@contextmanager
def exit_on_error() -> Iterator[None]:
    """On an exception, exit with an error as the last log line, for the job's status."""
    try:
        yield
    except Exception as error:
        log.error("%s%s", ERROR_PREFIX, explain(error))
        exit_now(1)


def exit_now(code: int) -> NoReturn:
    """Exit without Python's teardown, in which gloo's threads can abort a successful step."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(code)


def _log_to(handler: logging.Handler) -> None:
    handler.setFormatter(_MaskingFormatter())
    log.addHandler(handler)


def is_full_volume(error: BaseException | None) -> bool:
    """True for ENOSPC and EDQUOT. Libraries may wrap the error, or keep only its text."""
    full = (os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT))
    return error is not None and (
        any(words in str(error) for words in full) or is_full_volume(error.__context__)
    )


def is_out_of_memory(error: BaseException) -> bool:
    return _is_out_of_host_memory(error) or _is_out_of_device_memory(error)


def _is_out_of_host_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error)


def _is_out_of_device_memory(error: BaseException) -> bool:
    """cuBLAS, cuDNN and NCCL raise a plain RuntimeError."""
    signs = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    is_named = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_named or type(error).__name__ == "OutOfMemoryError"


def explain(error: BaseException) -> str:
    """Return a one-line message for the user. An unexpected error's traceback is logged."""
    return " ".join(masked(_explain(error)).split())


def _explain(error: BaseException) -> str:
    if isinstance(error, StepError | InvalidInput):
        return str(error)
    if is_full_volume(error):
        return "the volume is full; free some space or raise shunter/storage-size"
    if isinstance(error, PermissionError):
        problem = f"user {os.getuid()} may not use {error.filename}"
        if LOCAL_POD_VARIABLE in os.environ:
            return f"{problem}; check its permissions"
        return (
            f"{problem}; if fsGroup does not apply to that volume, as on most ReadWriteMany ones, "
            f"run chown {os.getuid()} on its top directory as root, or name another PVC in "
            "shunter/claim"
        )
    log.error("%s", "".join(traceback.format_exception(error)).rstrip())
    if _is_out_of_device_memory(error):
        asked = ". ".join(str(error).split(". ")[:2])
        return f"the device ran out of memory ({asked}); {LESS_MEMORY}, or use more devices"
    if _is_out_of_host_memory(error):
        return f"the host ran out of memory; {LESS_MEMORY}, or raise the memory limit"
    return f"{type(error).__name__}: {error}"


class ProgressLog:
    """Logs progress at most once a second, and always at the end."""

    def __init__(self, total: int | None, unit: str) -> None:
        self._total, self._unit = total, unit
        self._next_time = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_time

    def report(self, done: int, note: str = "") -> None:
        if self.due or done == self._total:
            log.info("%s", Progress(done, self._total, self._unit, note))
            self._next_time = time.monotonic() + 1
