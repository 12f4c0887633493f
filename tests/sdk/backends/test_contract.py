"""The contract of `Backend` and `Volume`. Every entry of `BACKENDS` must pass it."""

import pytest

from shunter.api.base import parse
from shunter.api.errors import BackendError, InvalidInput
from shunter.api.runtime import Runtime
from shunter.api.trainjob import TrainJob
from shunter.backends.base import NameTaken, NotFound, Refused, Submission
from shunter.backends.logs import failed_pod, file_lines, step_logs
from shunter.backends.registry import BACKENDS, open_backend
from shunter.client.deletion_guard import delete_job, only_copy, replace_job
from shunter.client.resumption import set_suspended
from tests.support.builders import runtime, step, train_job
from tests.support.commands import ROOT, eventually

WRITES = "mkdir -p /workspace/output/logs; echo $WORD | tee /workspace/output/logs/rank-0.log"
SECRET = {"name": "WORD", "valueFrom": {"secretKeyRef": {"name": "words", "key": "first"}}}


def submission(script="true", *, volume=False, secrets=None, **spec):
    given = parse(Runtime, runtime(step("node", script, claim=volume)))
    return Submission(parse(TrainJob, train_job(**spec)), [given], secrets or {})


def reaches(backend, phase):
    eventually(lambda: backend.get("job").phase == phase or backend.get("job").is_over)
    job = backend.get("job")
    assert job.phase == phase, job.status.message
    return job


class Contract:
    def test_a_job_runs_and_its_volume_outlives_it_until_it_is_removed(self, backend):
        given = submission(
            WRITES, volume=True, secrets={"words": {"first": "hi"}}, trainer={"env": [SECRET]}
        )
        backend.submit(given)
        assert list(step_logs(backend, "job", "node", follow=True)) == ["hi"]
        job = reaches(backend, "Complete")
        assert [listed.uid for listed in backend.list()] == [job.uid]
        assert backend.runtime_of(job).spec == given.runtimes[0].spec
        assert [(pod.label, pod.state.phase) for pod in backend.pods(job)] == [
            ("node-0", "Succeeded")
        ]
        assert [(s.step, s.outcome) for s in backend.history(job).spans] == [("node", "succeeded")]
        assert only_copy(backend, job) == backend.volume(job).location

        failing = backend.plan_of(job, for_helper=True).steps[0]
        failing.main["command"] = ["sh", "-c", "cat /workspace/output/logs/rank-0.log; exit 1"]
        printed = []
        with pytest.raises(BackendError):
            printed.extend(backend.run_step(job, failing))
        assert printed == ["hi"]

        assert delete_job(backend, job)
        assert backend.list() == []
        deleted = backend.find(f"job@{job.uid[:8]}")
        assert deleted.is_deleted
        assert [kept.uid for kept in backend.deleted_jobs()] == [job.uid]
        with backend.volume(deleted).open() as reader:
            with reader.read("logs/*", {"logs/rank-0.log": 1}) as transfer:
                assert b"".join(transfer.chunks("logs/rank-0.log")) == b"i\n"
            assert reader.usage()[0] == len("hi\n")
        backend.remove_kept(deleted)
        assert backend.deleted_jobs() == []
        assert backend.volume(deleted).state() is None

    def test_a_failed_job_names_its_pod_and_keeps_the_log(self, backend):
        script = '[ "$PET_NODE_RANK" = 1 ] && { echo "ValueError: odd rank"; exit 1; }; sleep 600'
        backend.submit(submission(script, trainer={"numNodes": 2}))
        job = reaches(backend, "Failed")
        assert job.status.reason == "FailedJobs"
        assert "ValueError: odd rank" in job.status.message
        eventually(lambda: "FailedJobs" in [event["reason"] for event in backend.events(job)])
        pod = failed_pod(backend, job)
        assert pod.label == "node-1"
        assert list(backend.logs(job, pod, follow=False)) == ["ValueError: odd rank"]
        with pytest.raises(Refused):
            set_suspended(backend, "job", True)
        assert backend.volume(job) is None
        with pytest.raises(Refused):
            next(file_lines(backend, job, "rank-0", follow=False))
        assert not backend.delete(job, keep=False)
        assert [*backend.list(), *backend.deleted_jobs()] == []

    def test_a_patch_suspends_resizes_and_resumes_a_job(self, backend):
        def running():
            return [pod for pod in backend.pods(job) if not pod.state.finished]

        backend.submit(submission("trap exit TERM; sleep 600 & wait"))
        job = backend.get("job")
        eventually(lambda: [pod.state.phase for pod in running()] == ["Running"])
        set_suspended(backend, "job", True)
        reaches(backend, "Suspended")
        eventually(lambda: not running())
        backend.patch(job, {"metadata": {"annotations": {"team": "a"}}})
        backend.patch(job, {"spec": {"trainer": {"numNodes": 2}}})
        set_suspended(backend, "job", False)
        eventually(lambda: sorted(pod.label for pod in running()) == ["node-0", "node-1"])
        assert backend.get("job").annotations["team"] == "a"

    def test_names_that_are_unknown_taken_or_reused(self, backend):
        for look_up in (backend.get, backend.find):
            with pytest.raises(NotFound):
                look_up("job")
        assert backend.runtime("absent") is None
        assert backend.runtime("finetune") in backend.runtimes()
        with pytest.raises(NotFound) as unknown:
            backend.submit(Submission(parse(TrainJob, train_job(runtime="absent"))))
        assert unknown.value.field == "spec.runtimeRef.name"

        backend.submit(given := submission(suspend=True))
        first = backend.get("job")
        with pytest.raises(NameTaken):
            backend.submit(given)
        assert backend.check(given).name == "job"
        with pytest.raises(InvalidInput):
            replace_job(backend, submission(annotations={"shunter/max-restarts": "many"}))
        assert backend.get("job").uid == first.uid

        replace_job(backend, given)
        with pytest.raises(Refused):
            backend.patch(first, {"spec": {"suspend": False}})
        with pytest.raises((Refused, BackendError)):
            backend.delete(first, keep=False)
        assert backend.get("job").body["spec"]["suspend"]


class TestLocal(Contract):
    @pytest.fixture
    def backend(self):
        return open_backend("local")


class TestCluster(Contract):
    @pytest.fixture
    def backend(self, namespace, nodes):
        # Helper pods take their image from a runtime that has Shunter's initializer.
        namespace.kubectl("apply", "-f", ROOT / "runtimes/generated/finetune.yaml")
        return open_backend("cluster", config_file=str(namespace.user_kubeconfig()))


def test_every_backend_is_under_the_contract():
    tested = {suite.__name__.removeprefix("Test").lower() for suite in Contract.__subclasses__()}
    assert tested == BACKENDS.keys()
