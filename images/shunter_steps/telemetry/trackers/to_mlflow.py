"""Sends metrics to MLflow."""

import hashlib
import json
import os
import time
from collections.abc import Mapping, Sequence

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from shunter_steps.telemetry.trackers.senders import Outcome, TrackedRun

_ID, _SENT = "shunter.run", "shunter.sent"
_DEFAULT_EXPERIMENT = "0"


class MlflowRun:
    """A run in MLflow. Its tags hold the `TrackedRun`'s ID and the last step sent."""

    def __init__(self, run: TrackedRun) -> None:
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # it may hold a password
        self._client = MlflowClient()
        found = self._find_or_create(run)
        self._id = found.info.run_id
        self.location = f"run {self._id} at {self._client.tracking_uri}"
        self._client.update_run(self._id, status="RUNNING")

        parameters = {key: str(value) for key, value in run.parameters().items()}
        self._add_parameters(parameters, found.data.params, run.from_step)
        self._digest = hashlib.sha256(json.dumps(parameters).encode()).hexdigest()[:12]
        step, _, digest = found.data.tags.get(_SENT, "0").partition(" ")
        # A repeated step has the same metrics, unless the settings changed. Then it is sent again.
        self.sent = int(step) if digest == self._digest else min(int(step), run.from_step)

    def send(self, steps: Sequence[tuple[int, Mapping[str, float]]]) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(*item, now, step) for step, values in steps for item in values.items()]
        sent = RunTag(_SENT, f"{steps[-1][0]} {self._digest}")
        self._client.log_batch(self._id, metrics, tags=[sent], synchronous=True)

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._id, outcome.value)

    def _find_or_create(self, run: TrackedRun) -> Run:
        if given := os.environ.get("MLFLOW_RUN_ID"):
            return self._client.get_run(given)
        experiment = self._experiment()
        if found := self._client.search_runs([experiment], f"tags.`{_ID}` = {run.id!r}"):
            return found[-1]
        tags = json.loads(os.environ.get("MLFLOW_TAGS") or "{}") | {_ID: run.id}
        name = os.environ.get("MLFLOW_RUN_NAME") or run.name
        return self._client.create_run(experiment, tags=tags, run_name=name)

    def _experiment(self) -> str:
        if not (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or _DEFAULT_EXPERIMENT
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id) if found else self._client.create_experiment(name)

    def _add_parameters(
        self, new: Mapping[str, str], existing: Mapping[str, str], step: int
    ) -> None:
        """Log parameters. MLflow cannot change one, so a later job's value gets a new name."""
        named = {
            f"after_step_{step}.{key}" if key in existing else key: value
            for key, value in new.items()
            if existing.get(key) != value
        }
        if added := [Param(key, value) for key, value in named.items() if key not in existing]:
            self._client.log_batch(self._id, params=added, synchronous=True)
