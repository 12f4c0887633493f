"""The report, as text and as JSON. It is written anew after every part."""

import getpass
import json
import os
import re
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hack.gpu_check.bundle import ROOT
from hack.gpu_check.parts import MACHINE, PEER, ROWS, Check, Part, Result, Status
from shunter.api.redaction import redact_text, secret_values

# The first step of a speed row, against its peer's. Both are in bf16, through all the layers.
_FIRST_STEP = {"loss": 0.002, "grad_norm": 0.05}


class Report:
    """The results so far. A part that has none yet is listed as out of time."""

    def __init__(self, directory: Path, parts: list[Part], scratch: Path, started: float) -> None:
        self._directory, self._started = directory, started
        self._secrets = secret_values(os.environ)
        self._places = {scratch: "<scratch>", ROOT: ".", Path(sys.prefix): "<python>"}
        self._places |= {Path(sys.base_prefix): "<python>", Path.home(): "~"}
        unstarted = Result(Status.OUT_OF_TIME, "the check ended before it; run it alone")
        self.results = dict.fromkeys((part.name for part in [MACHINE, *parts]), unstarted)
        self.write()

    @property
    def passed(self) -> bool:
        return all(each.status in (Status.PASSED, Status.NOT_RUN) for each in self.results.values())

    def add(self, name: str, result: Result) -> None:
        if name.endswith(PEER):
            result = self._compared(result, self._figures(name.removesuffix(PEER)))
        result = replace(result, reason=self._scrub(result.reason), log=self._scrub(result.log))
        self.results[name] = result
        self.write()
        print(_line(name, result), flush=True)

    def write(self) -> None:
        parts = {name: asdict(result) for name, result in self.results.items()}
        whole = {"passed": self.passed, "seconds": self._seconds, "speed": self._speeds()}
        as_json = json.dumps(_finite(whole | {"parts": parts}), indent=2) + "\n"
        for name, text in {"report.json": as_json, "report.txt": self.text()}.items():
            (draft := self._directory / f".{name}.partial").write_text(text, encoding="utf-8")
            draft.replace(self._directory / name)

    def text(self) -> str:
        lines = [*self._machine(), ""]
        for name, result in self.results.items():
            lines += [_line(name, result), *_execution(result.figures)]
            lines += (f"    {c.name}: {c.value:.3g} (at most {c.limit:g})" for c in result.checks)
        if speeds := self._speeds():
            lines += ["", *_table(speeds)]
        for name, result in self.results.items():
            lines += ["", f"From the log of {name}:", result.log] if result.log else []
        statuses = [result.status for result in self.results.values()]
        counts = ", ".join(f"{statuses.count(s)} {s}" for s in Status if s in statuses)
        machine = self._figures(MACHINE.name)
        where = f", on {machine.get('card', 'the CPU')}" if "matmul_flops" in machine else ""
        return "\n".join([*lines, "", f"{counts}, in {self._seconds} s{where}", ""])

    @property
    def _seconds(self) -> int:
        return round(time.monotonic() - self._started)

    def _figures(self, name: str) -> dict[str, Any]:
        return self.results.get(name, Result()).figures

    def _machine(self) -> Iterator[str]:
        if not (figures := self._figures(MACHINE.name)):
            return
        if "card" in figures:
            memory = f"{figures['card_memory'] / 2**30:.1f} GiB"
            yield f"{figures['card']}, {memory}, driver {figures['driver'] or 'unknown'}"
        elif "matmul_flops" in figures:
            yield "No GPU: this ran on the CPU at toy size, so its speeds say nothing of a GPU's."
        yield ", ".join(f"{name} {version}" for name, version in figures["versions"].items())
        if flops := figures.get("matmul_flops"):
            yield f"{figures['cores']} cores. The fastest matmul ran at {flops / 1e12:.4g} TFLOP/s."

    def _compared(self, peer: Result, ours: dict[str, Any]) -> Result:
        """Add to a peer's result how far Shunter's first step is from its own."""
        if not (ours and peer.figures):
            return peer
        checks = []
        for key, limit in _FIRST_STEP.items():
            error = abs(ours["first_step"][key] / peer.figures["first_step"][key] - 1)
            checks.append(Check(f"Shunter's first {key}, relative error", error, limit))
        return replace(Result.of(checks, peer.figures), seconds=peer.seconds)

    def _speeds(self) -> dict[str, dict[str, Any]]:
        machine, speeds = self._figures(MACHINE.name), {}
        first = self._figures(next(iter(ROWS))).get("tokens_per_second")
        for name, row in ROWS.items():
            ours, theirs = self._figures(name), self._figures(name + PEER)
            if not (ours or theirs):
                continue
            speed, peer = (side.get("tokens_per_second") for side in (ours, theirs))
            limit = machine.get("matmul_flops")
            target = row.target or (first and row.target_share and first * row.target_share)
            applies = "H100" in machine.get("card", "")
            speeds[name] = {
                "tokens_per_second": speed,
                "peer_tokens_per_second": peer,
                "ratio": speed and peer and speed / peer,
                "share_of_matmul_limit": speed and limit and speed * ours["token_flops"] / limit,
                "h100_target": target,
                "target_met": speed >= target if applies and speed and target else None,
            }
        return speeds

    def _scrub(self, text: str) -> str:
        """Hide secrets, and whatever names the user or the host."""
        text = redact_text(text, self._secrets)
        for path in sorted(self._places, key=lambda path: -len(str(path))):
            if len(path.parts) > 1:
                text = re.sub(rf"{re.escape(str(path))}\b", self._places[path], text)
        names = {socket.gethostname(): "<host>"}
        with suppress(KeyError, OSError):  # a container's user may have no name
            names[getpass.getuser()] = "<user>"
        for name in filter(None, names):
            word = rf"(?<![a-zA-Z0-9]){re.escape(name)}(?![a-zA-Z0-9])"
            text = re.sub(word, names[name], text)
        return text


def _line(name: str, result: Result) -> str:
    return f"{name:<20} {result.status:<11} {result.seconds:4.0f} s  {result.reason}".rstrip()


def _execution(figures: dict[str, Any]) -> Iterator[str]:
    if "rate" in figures:
        yield f"    {figures['rate']}"
    if "tokens_per_pass" in figures:
        passes, layers = f"{figures['tokens_per_pass']:,}", figures["recomputed_layers"]
        warm_up = figures.get("warm_up_seconds")
        ending = "" if warm_up is None else f", {warm_up:.0f} s to warm up"
        yield f"    up to {passes} tokens in a pass, {layers} layers recomputed{ending}"


def _table(speeds: dict[str, dict[str, Any]]) -> Iterator[str]:
    def cell(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    rows = [["LoRA, tokens/s", "Shunter", "Peer", "Ratio", "Of the matmul limit", "H100's target"]]
    for name, speed in speeds.items():
        outcome = {True: ", met", False: ", missed", None: ""}[speed["target_met"]]
        share = ROWS[name].target_share
        target = f"{share:.0%} of row 1" if share else cell(speed["h100_target"], ",.0f")
        rows.append(
            [
                ROWS[name].title,
                cell(speed["tokens_per_second"], ",.0f"),
                cell(speed["peer_tokens_per_second"], ",.0f"),
                cell(speed["ratio"], ".2f"),
                cell(speed["share_of_matmul_limit"], ".0%"),
                target + outcome,
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for title, *cells in rows:
        yield "  ".join([title.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
