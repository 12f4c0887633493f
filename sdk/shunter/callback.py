"""`ShunterCallback`, for transformers' `Trainer` in a job's own code."""

import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback

from shunter.client.reporting import update_trainjob_status

_COMPLETE = "shunter-complete"


class ShunterCallback(TrainerCallback):  # type: ignore[misc]
    """Reports progress. On SIGTERM it saves a checkpoint and exits, for the job to go on later."""

    def __init__(self) -> None:
        self._got_sigterm = self._is_stopping = False
        self._metrics: dict[str, float] = {}
        self._start = time.monotonic(), sys.maxsize

    @staticmethod
    def last_checkpoint(output_dir: str | Path) -> str | None:
        """The newest checkpoint that every rank finished, for `resume_from_checkpoint`."""
        whole = (marker.parent for marker in Path(output_dir).glob(f"checkpoint-*/{_COMPLETE}"))
        newest = max(whole, key=lambda path: int(path.name.partition("-")[2]), default=None)
        return str(newest) if newest else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._start = time.monotonic(), state.global_step
        self._handler = signal.signal(signal.SIGTERM, self._on_sigterm)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        stops = torch.tensor(int(self._got_sigterm), device=args.device)
        if dist.is_initialized():  # only one pod may have been told to stop
            dist.all_reduce(stops)
        if stops:
            self._is_stopping = control.should_save = True
        self._report(state)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        numbers = {name: value for name, value in logs.items() if isinstance(value, int | float)}
        self._metrics |= {name.replace("learning_rate", "lr"): n for name, n in numbers.items()}
        self._report(state)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._barrier()
        if state.is_world_process_zero:
            Path(args.output_dir, f"checkpoint-{state.global_step}", _COMPLETE).touch()
        if self._is_stopping:
            self._barrier()  # or torchrun would kill the first rank when another exits
            print(f"Stopping: it got SIGTERM, and saved step {state.global_step}", flush=True)
            sys.exit(128 + signal.SIGTERM)  # Kubernetes must not count a success

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        signal.signal(signal.SIGTERM, self._handler)

    def _on_sigterm(self, *_: object) -> None:
        self._got_sigterm = True

    def _barrier(self) -> None:
        if dist.is_initialized():
            dist.barrier()

    def _report(self, state: Any) -> None:
        (since, first), step, steps = self._start, state.global_step, state.max_steps
        if state.is_world_process_zero and step > first:
            left = (time.monotonic() - since) / (step - first) * (steps - step)
            metrics = {"step": step, "steps": steps, **self._metrics}
            update_trainjob_status(100 * step // steps, round(left), metrics)
