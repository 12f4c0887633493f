"""Which series a TrainJob has, and for how long. And the log's JSON form."""

import json
import logging
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from shunter.api.status import timestamp
from shunter_operator.cache import Cache, JobKey
from shunter_operator.kinds import TRAINJOB
from shunter_operator.logs import JsonFormatter, about
from shunter_operator.metrics import JobMetrics
from tests.support.builders import train_job
from tests.support.commands import BIN, ROOT, TOOLS, run


def stored(name="job", spec=None, **status):
    job = train_job(name, **spec or {})
    job["metadata"] |= {"namespace": "team", "uid": name, "resourceVersion": "1"}
    return job | {"status": status}


def filled(*jobs):
    cache = Cache(lambda key: None)
    for job in jobs:
        cache.put(TRAINJOB, job)
    return cache


def series(cache, job="job"):
    """By name, with the values of its labels beyond the job's own."""
    samples = (sample for family in JobMetrics(cache).collect() for sample in family.samples)
    return {
        " ".join([s.name.removeprefix("shunter_trainjob_"), *list(s.labels.values())[2:]]): s.value
        for s in samples
        if s.labels.get("trainjob") == job
    }


def test_a_job_has_its_series_until_it_is_deleted():
    figures = [{"name": "loss", "value": "1.5"}, {"name": "mine", "value": "7"}]
    progress = {"progressPercentage": 40, "estimatedRemainingSeconds": 60, "metrics": figures}
    job = stored(
        phase="Training", reason="StepRunning", restarts=2, goodput=0.9, trainerStatus=progress
    )
    cache = filled(job)
    assert series(cache) == {
        "phase Training StepRunning": 1,
        "progress_ratio": 0.4,
        "remaining_seconds": 60,
        "loss": 1.5,
        "restarts": 2,
        "counted_restarts": 0,
        "goodput_ratio": 0.9,
    }
    cache.remove(TRAINJOB, job)
    assert series(cache) == {}


def test_no_status_can_add_a_label_or_spoil_the_scrape():
    wordy = {"metrics": [{"name": "loss", "value": "high"}], "lastUpdatedTime": "noon"}
    cache = filled(stored(phase="x", reason="y", trainerStatus=wordy), stored("bad", restarts=[]))
    assert series(cache) == {"phase Pending ": 1, "restarts": 0, "counted_restarts": 0}


@pytest.mark.parametrize(("minutes", "is_shown"), [(59, True), (61, False)])
def test_a_finished_job_is_only_counted_after_an_hour(minutes, is_shown):
    time = timestamp(datetime.now(UTC) - timedelta(minutes=minutes))
    ending = {"type": "Failed", "status": "True", "reason": "", "message": ""}
    cache = filled(stored(conditions=[ending | {"lastTransitionTime": time}]))
    assert bool(series(cache)) == is_shown
    totals = next(f for f in JobMetrics(cache).collect() if f.name == "shunter_trainjobs")
    assert {s.labels["phase"]: s.value for s in totals.samples if s.value} == {"Failed": 1}


def test_another_controllers_job_has_none():
    assert series(filled(stored(spec={"managedBy": "kueue.x-k8s.io/multikueue"}))) == {}


def test_the_manifests_build():
    built = run(TOOLS / "kubectl", "kustomize", ROOT / "manifests/monitoring", check=True).stdout
    objects = {item["kind"]: item for item in yaml.safe_load_all(built)}
    assert objects.keys() == {"ConfigMap", "PodMonitor", "PrometheusRule"}
    assert json.loads(objects["ConfigMap"]["data"]["shunter.json"])["uid"] == "shunter"


def test_a_json_log_keeps_a_traceback_on_its_line(caplog):
    caplog.handler.setFormatter(JsonFormatter())
    job = about(JobKey("team", "job"))
    logging.getLogger("test").warning("a\n%s", "b", exc_info=KeyError("c"), extra=job)
    (line,) = map(json.loads, caplog.text.splitlines())
    assert line["level"] == "warning"
    assert line["message"] == "a\nb"
    assert line["trainjob"] == "job"
    assert line["exception"] == "KeyError: 'c'"


def test_the_operators_last_words_are_json_too():
    done = run(BIN / "shunter-operator", "--log-format=json", env={"KUBECONFIG": "/no/such"})
    assert done.returncode == 1
    assert json.loads(done.stderr)["level"] == "error"
    assert "set KUBECONFIG" in done.stderr
