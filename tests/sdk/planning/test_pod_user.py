import pytest
import yaml

from shunter.planning.injection import with_default_user
from shunter.training.catalogue import shipped_names
from tests.support.builders import job_of, planned, pod_patch, shipped, train_job
from tests.support.commands import ROOT

IDS = ("runAsUser", "runAsGroup", "fsGroup")
USERS, GROUPS = "openshift.io/sa.scc.uid-range", "openshift.io/sa.scc.supplemental-groups"


def ids(job, annotations):
    context = with_default_user(job, annotations)["spec"]["template"]["spec"]["securityContext"]
    return [context.get(field) for field in IDS]


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({}, [1000, 1000, 1000]),
        ({USERS: "1000680000/10000"}, [1000680000, None, 1000680000]),
        ({USERS: "5000-5999", GROUPS: "7000/10,9000/10"}, [5000, None, 7000]),
    ],
)
def test_the_namespace_decides_the_user(annotations, expected):
    for step in planned(train_job(runtime="finetune")).steps:
        assert ids(step.jobs[0], annotations) == expected


def test_a_jobs_own_user_and_another_runtimes_pods_are_left_alone():
    patch = pod_patch("node", securityContext={"runAsUser": 2000})
    own = planned(train_job(runtime="finetune", runtimePatches=[patch]))
    assert ids(job_of(own, "node"), {}) == [2000, 1000, 1000]
    other = job_of(planned(train_job()), "node")
    assert with_default_user(other, {USERS: "5000/10"}) == other


def test_nothing_that_is_shipped_names_an_id():
    _, deployment = yaml.safe_load_all((ROOT / "manifests/base/operator.yaml").read_text())
    pods = [deployment["spec"]["template"]["spec"]]
    for name in shipped_names():
        steps = shipped(name).spec.template.spec.replicated_jobs
        pods += [step.template.spec.template.spec.manifest() for step in steps]
    for pod in pods:
        for holder in [pod, *pod["containers"]]:
            assert holder["securityContext"].keys().isdisjoint(IDS)
