"""Terminal input, output and signals. Control characters in users' text are escaped."""

import io
import json
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, Literal

import yaml

from shunter.api.redaction import redact
from shunter.protocol.logs import escaped

Format = Literal["yaml", "json"]


def escape_unencodable_output() -> None:
    """Make stdout escape what the terminal's encoding lacks, as stderr does, and not raise."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(text: str = "") -> None:
    print(escaped(text), flush=True)


def complain(text: str) -> None:
    print(escaped(text), file=sys.stderr, flush=True)


def print_manifest(manifest: dict[str, Any], form: Format) -> None:
    safe = redact(manifest)
    print(json.dumps(safe, indent=2) if form == "json" else yaml.safe_dump(safe, sort_keys=False))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[escaped(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def age(since: str | float) -> str:
    """Return the time since an ISO 8601 or Unix timestamp, such as `3h`."""
    start = datetime.fromisoformat(since).timestamp() if isinstance(since, str) else since
    seconds = max(0, int(time.time() - start))
    units = ((86_400, "d"), (3600, "h"), (60, "m"))
    return next((f"{seconds // n}{unit}" for n, unit in units if seconds >= 2 * n), f"{seconds}s")


def confirm(question: str) -> bool:
    """Ask a question. No answer, as in a script, means no."""
    print(escaped(f"{question} [y/N] "), end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer.endswith("\n") or not sys.stdin.isatty():
        complain("")
    return answer.strip().lower() in ("y", "yes")


def on_signals(handler: Callable[[int], object], *others: int) -> None:
    """Handle SIGTERM, `others`, and SIGHUP unless nohup ignores it."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    for number in (signal.SIGTERM, *hangup, *others):
        signal.signal(number, lambda received, _: handler(received))


def exit_on_signals(status: int | None = None) -> None:
    """Exit through `finally` blocks on a signal, which delete helper pods and partial files."""
    on_signals(lambda number: sys.exit(128 + number if status is None else status))
