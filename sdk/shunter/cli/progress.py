"""The display of a running job's progress."""

import time
from collections.abc import Iterable, Mapping
from typing import Self

from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from shunter.cli.status import BAR_WIDTH, plain_bar
from shunter.protocol import logs

_PLAIN_INTERVAL = 5.0


class _Bars(Progress):
    footer: tuple[str, ...] = ()

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        yield from (Text(line, no_wrap=True, overflow="ellipsis") for line in self.footer)


class ProgressDisplay:
    """Shows each step as a progress bar on a terminal, and as plain lines elsewhere."""

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bars = _Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(BAR_WIDTH),
            TimeElapsedColumn(),
            TextColumn(
                "{task.fields[note]}", markup=False, table_column=Column(no_wrap=True, ratio=1)
            ),
            console=self._console,
            disable=not self._console.is_terminal,
            refresh_per_second=4,
            expand=True,
        )
        self._tasks: dict[str, TaskID] = {}
        self._states: dict[str, str] = {}
        self._notes: dict[str, str] = {}
        self._next_line: dict[str, float] = {}
        self._time_left: str | None = None

    @property
    def can_draw(self) -> bool:
        return self._console.is_terminal and not self._console.options.ascii_only

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def say(self, text: str) -> None:
        self._console.print(logs.escaped(text))

    def set_metrics(self, metrics: Mapping[str, str]) -> None:
        """Show metrics under the bars. Plain lines get only the time left."""
        self._time_left = metrics.get("Time left")
        width = max(map(len, metrics), default=0) + 1
        lines = (
            f"{label + ':':<{width}} {' '.join(text.split())}" for label, text in metrics.items()
        )
        self._bars.footer = tuple(map(logs.escaped, lines))

    def set_state(self, step: str, state: str) -> None:
        task = self._task(step)
        if self._states.get(step) == state:
            return
        self._states[step] = state
        if state == "running":
            self._bars.reset(task, note="starting")
            self._bars.tasks[task].total = None  # pulses until the step reports its progress
        elif state == "done":
            self._bars.update(task, total=1, completed=1, note=self._notes.get(step, state))
        else:
            self._bars.update(task, total=1, completed=0, note=state)
        if state != "running" and self._bars.tasks[task].started:
            self._bars.stop_task(task)
        if not self._console.is_terminal and state not in ("waiting", "unfinished"):
            self.say(f"{step}: {state}")

    def set_progress(self, step: str, progress: logs.Progress) -> None:
        self._notes[step] = note = _describe(progress)
        if self._states.get(step) == "running":
            self._bars.update(self._task(step), total=progress.total, completed=progress.done)
        if self._states.get(step) in ("running", "done"):
            self._bars.update(self._task(step), note=note)
        due = time.monotonic() >= self._next_line.get(step, 0) or progress.done == progress.total
        if due and not self._console.is_terminal:
            has_more = self._time_left and progress.done != progress.total
            left = f", {self._time_left} left" if has_more else ""
            self.say(f"{step}: {plain_bar(progress.done, progress.total)} {note}{left}")
            self._next_line[step] = time.monotonic() + _PLAIN_INTERVAL

    def _task(self, step: str) -> TaskID:
        if step not in self._tasks:
            name = logs.escaped(step)
            self._tasks[step] = self._bars.add_task(name, start=False, total=1, note="waiting")
        return self._tasks[step]


def _describe(progress: logs.Progress) -> str:
    amounts = [n for n in (progress.done, progress.total) if n is not None]
    if progress.unit == "bytes":
        count = " of ".join(map(decimal, amounts))
    elif progress.unit == "%":
        count = f"{progress.done}%"
    else:
        count = f"{'/'.join(map(str, amounts))} {progress.unit}"
    return logs.escaped(f"{count}, {progress.note}" if progress.note else count)
