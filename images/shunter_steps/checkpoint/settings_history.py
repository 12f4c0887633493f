"""Records which steps were trained under which settings, across the jobs that continued a run."""

import json
import math
from collections.abc import Mapping
from itertools import product
from typing import Any

from shunter.api.annotations import CHECKPOINTS_TO, RESUME_FROM
from shunter.training.engines.torchtune import TuneSettings
from shunter.training.memory import Workload
from shunter_steps.checkpoint.checkpoints import METRICS, Checkpoint
from shunter_steps.checkpoint.fingerprint import describe_changes
from shunter_steps.core.step import StepError, log

# Every other key is recorded. These change the weights by rounding at most, or cannot change from
# one job to the next: the fingerprint covers them, or the tokens that they produce.
_NOT_RECORDED = (
    *("save_", "keep_last_n_", "run_val_every_n_", "device_tflops", "loss", "batch_size"),
    *("parallel.", "compile", "enable_activation_", "epochs", "max_steps", "dataset", "tokenizer."),
    *("seed", "shuffle", "global_batch_size", "pretrain", "model.init", "model.lora_rank"),
    *("objective", "model.lora_target_", "keep_best", "early_stopping_", "evaluation."),
    *(
        "export.",
        "grpo.reward_timeout",
        "grpo.check_",
        "grpo.num_iterations",
        "grpo.num_generations_eval",
    ),
    *("model.lora_alpha", "model.lora_attn_", "model.apply_lora_", "model.quantize_", "model.use_"),
)
_LENGTH = "steps"


def loop_settings(workload: Workload) -> dict[str, Any]:
    """The settings that affect an update, with their defaults. Not for torchtune."""
    values = workload.settings.model_dump(by_alias=True, mode="json")
    values |= {"optimizer.lr": workload.settings.learning_rate, "dtype": workload.dtype}
    del values["model.router_aux_loss_coef"]
    if workload.shape.experts:
        values["model.router_aux_loss_coef"] = workload.settings.balancing_weight
    return {key: value for key, value in values.items() if not key.startswith(_NOT_RECORDED)}


class SettingsHistory:
    """A run's spans of steps, each with its `settings`, or None if they were not recorded."""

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

    def for_summary(self, last_step: int) -> dict[str, Any]:
        """The spans with only the keys that changed. Empty if all steps had this job's settings."""
        spans = self.until(last_step)
        if all(span["settings"] == self._own for span in spans):
            return {}
        known = [self._own, *filter(None, (span["settings"] for span in spans))]
        pairs = product(known, {key for values in known for key in values})
        keys = sorted({key for values, key in pairs if values.get(key) != self._own.get(key)})
        return {
            "settings_history": [
                span | {"settings": span["settings"] and {k: span["settings"].get(k) for k in keys}}
                for span in spans
            ]
        }


def first_length(start: Checkpoint) -> int | None:
    """The number of steps that the run's first job planned, if that was recorded."""
    steps: int | None = (_spans_of(start)[0]["settings"] or {}).get(_LENGTH)
    return steps


def continues(later: Checkpoint, earlier: Checkpoint) -> bool:
    """True if `later` can be a continuation of `earlier`, judging by their settings."""
    return earlier.step <= later.step and all(
        one["settings"] == other["settings"] or None in (one["settings"], other["settings"])
        for one, other in product(_spans_of(earlier), _spans_of(later))
        if one["first_step"] <= other["last_step"] and other["first_step"] <= one["last_step"]
    )


def check_steps_left(
    start: Checkpoint, workload: Workload, steps: int, settings: Mapping[str, Any]
) -> None:
    """Refuse a job that would deliver the checkpoint's weights as the result of other settings.

    One that differs only in its length may end at the checkpoint: that is stopping early.
    """
    if start.step > steps:
        problem = f"the checkpoint is at step {start.step}, and the run has only {steps}"
        raise StepError(f"{problem}; raise max_steps or epochs")
    if start.step == steps and (differences := _differences(start, workload, steps, settings)):
        raise StepError(
            f"this job would train no step: the checkpoint is at its last step, {steps}, and had "
            f"other settings ({'; '.join(differences)}). To start over, give {RESUME_FROM} and "
            f"{CHECKPOINTS_TO} a new URI or remove them; to continue, raise max_steps or epochs"
        )
    if start.step == steps:
        log.info("The checkpoint is at the last step, %d, so no step is left to train", steps)


def _differences(
    start: Checkpoint, workload: Workload, steps: int, settings: Mapping[str, Any]
) -> list[str]:
    own = dict(settings)
    if not workload.settings.dtype:  # it follows the device, which the job does not choose
        own.pop("dtype", None)
    if saved := _spans_of(start)[-1]["settings"]:
        return describe_changes(saved, own, (key for key in own if key in saved))
    if isinstance(workload.settings, TuneSettings):  # 0.1.0 saved none at the last step
        return ["the run was longer"]
    # A checkpoint of 0.1.0 records only each step's learning rate.
    last = json.loads((start.directory / METRICS).read_text().splitlines()[-1])
    rate = workload.settings.learning_rate_at(steps, steps)
    if math.isclose(last["lr"], rate):
        return []
    return [f"the last step's optimizer.lr was {last['lr']:.3g} and is now {rate:.3g}"]


def _spans_of(start: Checkpoint) -> list[dict[str, Any]]:
    unknown = [{"first_step": 1, "last_step": start.step, "settings": None}]
    return list(start.record.get("settings_history", unknown))
