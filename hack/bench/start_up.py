"""How soon the first step ends, beside stock torchtune's, and how soon the command line answers."""

import compileall
import contextlib
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

import shunter
import shunter_steps
from hack.bench.report import OURS, Metrics, Row, in_turn, table
from hack.bench.workload import BIN, MODEL, FineTuning, downloaded_model, environment

PEER = "torchtune"
_FIRST_STEP = Row("From the command to the end of step 1", "s", 1)
_HELP, _PLAN = Row("`--help`", "s", 2), Row("`plan`", "s", 2)
_POLL_SECONDS, _TIMEOUT_SECONDS = 0.02, 600


def run(data: Path, rounds: int) -> str:
    workload = FineTuning(downloaded_model(), data, steps=1)
    # pip has compiled the peer, but not an editable install.
    for directory in (*shunter.__path__, *shunter_steps.__path__):
        compileall.compile_dir(directory, quiet=1)
    with tempfile.TemporaryDirectory(prefix="shunter-bench-") as scratch:
        bench = _Bench(workload, Path(scratch))
        contenders = {OURS: bench.shunter, PEER: bench.torchtune}
        for fill_caches in contenders.values():
            fill_caches()
        runs = in_turn(contenders, rounds)
    return table("Start-up, with warm caches", [_FIRST_STEP, _HELP, _PLAN], runs, PEER)


@dataclass(frozen=True)
class _Bench:
    workload: FineTuning
    directory: Path

    def shunter(self) -> Metrics:
        job, command = self._job(), str(BIN / "shunter")
        variables = environment() | {"SHUNTER_HOME": str(self.directory / "home")}
        metrics = "home/runs/*/volumes/*/output/metrics.jsonl"
        seconds = self._until_written(metrics, [command, "run", "--local", job], variables)
        _seconds_of([command, "delete", "--local", "--yes", "bench"], variables)
        return {
            _FIRST_STEP.label: seconds,
            _HELP.label: _seconds_of([command, "--help"], variables),
            _PLAN.label: _seconds_of([command, "plan", job], variables),
        }

    def torchtune(self) -> Metrics:
        variables = environment() | {"HF_DATASETS_CACHE": str(self.directory / "datasets")}
        output = Path(tempfile.mkdtemp(dir=self.directory))
        command = self.workload.tune_command(output)
        return {_FIRST_STEP.label: self._until_written(f"{output.name}/logs/*", command, variables)}

    def _job(self) -> str:
        """It takes the model from the cache, and the first examples of the file, as the peer."""
        path = self.workload.train_job(self.directory, f"hf://{MODEL}")
        job = yaml.safe_load(path.read_text())
        job["spec"]["trainer"]["args"].append("shuffle=false")
        path.write_text(yaml.safe_dump(job))
        return str(path)

    def _until_written(
        self, pattern: str, command: Sequence[str], variables: Mapping[str, str]
    ) -> float:
        """Seconds until the file that gets a line for each step has one."""
        log, began = self.directory / "printed", time.monotonic()
        with _running(command, variables, log) as process:
            while process.poll() is None and time.monotonic() - began < _TIMEOUT_SECONDS:
                if any(path.stat().st_size for path in self.directory.glob(pattern)):
                    return time.monotonic() - began
                time.sleep(_POLL_SECONDS)
        raise RuntimeError(f"{' '.join(command)} took no step:\n{log.read_text()}")


@contextlib.contextmanager
def _running(
    command: Sequence[str], variables: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    with (
        log.open("wb") as file,
        subprocess.Popen(command, env=variables, stdout=file, stderr=file) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


def _seconds_of(command: Sequence[str], variables: Mapping[str, str]) -> float:
    began = time.monotonic()
    subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began
