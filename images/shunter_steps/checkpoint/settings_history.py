"""Which steps of a run were trained under which settings, over all the jobs that continued it."""

import json
import math
from collections.abc import Mapping
from itertools import product
from typing import Any

from shunter.api.annotations import CHECKPOINTS_TO, RESUME_FROM
from shunter.training.engines.torchtune import TuneSettings
from shunter.training.memory import Workload
from shunter_steps.checkpoint.checkpoints import METRICS, Checkpoint
from shunter_steps.core.step import StepError
from shunter_steps.trainer.schedule import learning_rate

# Every other key is recorded. These change the weights by rounding at most, or cannot change from
# one job to the next: `identity` compares them, or the tokens that come of them.
_NOT_RECORDED = (
    *("save_every_n_", "keep_last_n_", "run_val_every_n_", "device_tflops", "loss", "batch_size"),
    *("parallel.", "compile", "enable_activation_", "epochs", "max_steps", "dataset", "tokenizer."),
    *("seed", "shuffle", "global_batch_size", "pretrain", "model.init", "model.lora_rank"),
    *("model.lora_alpha", "model.lora_attn_", "model.apply_lora_", "model.quantize_", "model.use_"),
)
_LENGTH = "steps"


def loop_settings(workload: Workload) -> dict[str, Any]:
    """Those that shape an update, defaults included, for every engine but torchtune."""
    values = workload.settings.model_dump(by_alias=True, mode="json")
    values |= {"optimizer.lr": workload.settings.learning_rate, "dtype": workload.dtype}
    return {key: value for key, value in values.items() if not key.startswith(_NOT_RECORDED)}


class SettingsHistory:
    """Spans of steps, each with its `settings`. Those are None if the checkpoint has no record."""

    def __init__(self, start: Checkpoint | None, settings: Mapping[str, Any], steps: int) -> None:
        self._own = {**settings, _LENGTH: steps}
        self._earlier = _spans_of(start) if start else []

    def until(self, step: int) -> list[dict[str, Any]]:
        spans = list(self._earlier)
        first = spans[-1]["last_step"] + 1 if spans else 1
        if first > step:
            return spans
        if spans and spans[-1]["settings"] == self._own:
            first = spans.pop()["first_step"]
        return [*spans, {"first_step": first, "last_step": step, "settings": self._own}]

    def for_summary(self) -> dict[str, Any]:
        """Only the keys that changed, and nothing if all steps ran under this job's settings."""
        spans = self.until(self._own[_LENGTH])
        if all(span["settings"] == self._own for span in spans):
            return {}
        known = [self._own, *filter(None, (span["settings"] for span in spans))]
        keys = sorted({k for values in known for k in values if _differs(k, known)})
        return {
            "settings_history": [
                span | {"settings": span["settings"] and {k: span["settings"].get(k) for k in keys}}
                for span in spans
            ]
        }


def continues(later: Checkpoint, earlier: Checkpoint) -> bool:
    """Whether the steps of `earlier` are the first of `later`, as far as their settings tell."""
    return earlier.step <= later.step and all(
        one["settings"] == other["settings"] or None in (one["settings"], other["settings"])
        for one, other in product(_spans_of(earlier), _spans_of(later))
        if one["first_step"] <= other["last_step"] and other["first_step"] <= one["last_step"]
    )


def check_steps_left(
    start: Checkpoint, workload: Workload, steps: int, settings: Mapping[str, Any]
) -> None:
    """Refuses a job that would deliver the checkpoint's weights as the result of other settings.

    One that differs only in its length may end at the checkpoint: that is stopping early.
    """
    if start.step > steps:
        problem = f"the checkpoint is of step {start.step}, and the run has {steps}"
        raise StepError(f"{problem}; raise max_steps or epochs")
    if start.step == steps and (differences := _differences(start, workload, steps, settings)):
        raise StepError(
            f"this job would train no step: the checkpoint is of its last, step {steps}, and was "
            f"trained otherwise ({'; '.join(differences)}). To train anew, give {RESUME_FROM} and "
            f"{CHECKPOINTS_TO} a new URI or remove them; to train on, raise max_steps or epochs"
        )


def _differences(
    start: Checkpoint, workload: Workload, steps: int, settings: Mapping[str, Any]
) -> list[str]:
    own = dict(settings)
    if not workload.settings.dtype:  # it follows the device, which the job does not choose
        own.pop("dtype", None)
    if saved := _spans_of(start)[-1]["settings"]:
        changed = (key for key in own if key in saved and saved[key] != own[key])
        return [f"{key} is {saved[key]} there and {own[key]} here" for key in changed]
    if isinstance(workload.settings, TuneSettings):  # whose older checkpoints are never of the end
        return ["the run was longer there"]
    # An older checkpoint tells only each step's learning rate.
    last = json.loads((start.folder / METRICS).read_text().splitlines()[-1])
    rate = learning_rate(workload.settings, steps, steps)
    if math.isclose(last["lr"], rate):
        return []
    return [f"optimizer.lr and its schedule end at {last['lr']:.3g} there and {rate:.3g} here"]


def _spans_of(start: Checkpoint) -> list[dict[str, Any]]:
    unknown = [{"first_step": 1, "last_step": start.step, "settings": None}]
    return list(start.record.get("settings_history", unknown))


def _differs(key: str, among: list[dict[str, Any]]) -> bool:
    return any(values.get(key) != among[0].get(key) for values in among)
