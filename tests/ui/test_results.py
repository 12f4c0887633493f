"""Where the page says that a cluster job's model is, and where a second job may not write."""

import pytest

from shunter.api.annotations import CHECKPOINTS_TO, EXPORT_REPLACE, EXPORT_TO, RESUME_FROM
from shunter.api.base import parse
from shunter.api.errors import InvalidInput
from shunter.api.trainjob import TrainJob
from shunter.backends.base import RuntimeSource, StoredJob, Submission
from shunter.backends.kubernetes.backend import KubernetesBackend
from shunter.training.catalogue import shipped_runtime
from shunter.ui.results import locations
from shunter.ui.run_again import check_destinations
from tests.support.builders import planned, train_job

URI, OTHER = "s3://bucket/first", "s3://bucket/other"


class Runtimes(RuntimeSource):
    shares_files = False

    def runtime_of(self, job):
        return shipped_runtime(job.runtime_ref.name)


def stored(phase, annotations=None, runtime="finetune", args=(), **status):
    body = train_job(runtime=runtime, annotations=annotations, trainer={"args": list(args)})
    body["metadata"] |= {"namespace": "team", "uid": "uid"}
    status |= {"phase": phase, "exportTo": (annotations or {}).get(EXPORT_TO)}
    if phase in ("Complete", "Failed"):
        ending = {"type": phase, "status": "True", "reason": "", "message": ""}
        status["conditions"] = [ending | {"lastTransitionTime": "2026-01-01T00:00:00Z"}]
    return StoredJob(body | {"status": status})


def shown(job):
    plan = planned({key: job.body[key] for key in job.body if key != "status"})
    found = locations(KubernetesBackend(None, "team"), job, plan)
    return {location["label"]: (location["value"], location["note"]) for location in found}


@pytest.mark.parametrize(
    ("uri", "model"),
    [
        (URI, f"{URI}/model"),
        ("hf://me/tuned", 'from_pretrained("me/tuned")'),
        ("hf://me/tuned@v2/a", 'from_pretrained("me/tuned", revision="v2", subfolder="a")'),
    ],
)
def test_a_model_on_a_cluster_has_its_command_and_its_export(uri, model):
    found = shown(stored("Complete", {EXPORT_TO: uri}, claim={"name": "pvc"}))
    command, note = found["To fetch them"]
    assert command == "shunter results -n team job ./job"
    assert "./job/model" in note
    assert found["Exported to"][0] == uri
    assert model in found["Exported to"][1]


def test_no_model_is_promised_where_none_is_made():
    benchmark = stored("Complete", None, "pretrain", ["dataset=synthetic"], claim={"name": "pvc"})
    assert "model" not in str(shown(benchmark))
    assert shown(stored("Complete", runtime="torch-distributed")).keys() == {"Results"}
    assert not shown(stored("Failed", {EXPORT_TO: URI}, claim={"name": "pvc"}))


def test_an_export_that_failed_is_not_named():
    steps = [{"name": "node", "succeeded": 1}]
    job = stored("Failed", {EXPORT_TO: URI}, claim={"name": "pvc"}, jobsStatus=steps)
    assert shown(job).keys() == {"Results", "To fetch them"}


@pytest.mark.parametrize(
    ("phase", "checkpoint", "first", "changes", "refused"),
    [
        ("Complete", 5, {EXPORT_TO: URI}, {}, EXPORT_TO),
        ("Complete", 5, {EXPORT_TO: URI}, {EXPORT_TO: f"{URI}/"}, EXPORT_TO),
        ("Training", None, {EXPORT_TO: URI}, {}, EXPORT_TO),
        ("Complete", 5, {EXPORT_TO: URI}, {EXPORT_TO: OTHER}, None),
        ("Complete", 5, {EXPORT_TO: URI}, {EXPORT_REPLACE: "true"}, None),
        ("Failed", 5, {EXPORT_TO: URI}, {}, None),
        ("Failed", 5, {CHECKPOINTS_TO: URI}, {}, CHECKPOINTS_TO),
        ("Failed", 5, {CHECKPOINTS_TO: URI, RESUME_FROM: OTHER}, {}, CHECKPOINTS_TO),
        ("Training", 5, {CHECKPOINTS_TO: URI, RESUME_FROM: URI}, {}, CHECKPOINTS_TO),
        ("Failed", None, {CHECKPOINTS_TO: URI}, {}, None),
        ("Failed", 5, {CHECKPOINTS_TO: URI}, {RESUME_FROM: URI}, None),
        ("Failed", 5, {CHECKPOINTS_TO: URI}, {CHECKPOINTS_TO: OTHER}, None),
    ],
)
def test_a_second_job_is_refused_a_uri_that_must_fail(phase, checkpoint, first, changes, refused):
    job = stored(phase, first, checkpoint=checkpoint)
    second = Submission(parse(TrainJob, train_job("second", "finetune", first | changes)))
    try:
        check_destinations(Runtimes(), job, second)
        field = None
    except InvalidInput as error:
        field = error.field
    assert field == refused
