import tracemalloc

import pytest
import yaml

from shunter.api.errors import InvalidInput
from shunter.planning.snapshot import read_snapshot
from tests.support.builders import planned, pod_patch, runtime, step, train_job


def variables(count):
    return [{"name": f"V{number}", "value": "x"} for number in range(count)]


def many_steps(**options):
    return [step(f"s{number}", **options) for number in range(99)]


CASES = {
    "replicas": lambda: (
        train_job(),
        runtime(step("a", replicas=999, container={"env": variables(3000)})),
    ),
    "text": lambda: (train_job(), runtime(step("a", "x" * 100_000, replicas=999))),
    "a patch": lambda: (
        train_job(
            runtimePatches=[pod_patch("a", containers=[{"name": "a", "env": variables(999)}])]
        ),
        runtime(step("a", replicas=999)),
    ),
    "targets": lambda: (
        train_job(
            podSpecOverrides=[
                {
                    "targetJobs": [{"name": each["name"]} for each in many_steps()],
                    "nodeSelector": {f"k{number}": "v" for number in range(9000)},
                }
            ]
        ),
        runtime(*many_steps()),
    ),
    "placement": lambda: (
        train_job(),
        runtime(
            *many_steps(claim=True),
            step("node", claim=True, pod={"tolerations": [{"key": f"k{n}"} for n in range(5000)]}),
        ),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_plan_that_would_be_too_large_is_refused_before_it_is_made(case):
    job, recipe = CASES[case]()
    planned(train_job())  # builds the models
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInput) as refusal:
            planned(job, recipe)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refusal.value.field == "replicatedJobs"
    assert peak < 12 * 2**20


def test_a_thousand_ordinary_jobs_fit_and_differ():
    plan = planned(train_job(), runtime(step("a", replicas=1000, container={"env": variables(50)})))
    pods = [job["spec"]["template"]["metadata"] for job in plan.steps[0].jobs]
    assert len({pod["annotations"]["jobset.sigs.k8s.io/job-index"] for pod in pods}) == 1000


def test_a_spec_that_is_too_large_is_refused_before_it_is_parsed():
    patch = pod_patch("node", containers=[{"name": "a", "env": variables(9000)}])
    with pytest.raises(InvalidInput) as refusal:
        planned(train_job(runtimePatches=[patch]))
    assert refusal.value.field == "spec"


def test_aliases_of_a_long_text_count_in_full():
    text = yaml.safe_dump(runtime(step("a", container={"args": "ARGS"})))
    text = text.replace("ARGS", f"[&long {'x' * 50_000}{', *long' * 5000}]")
    with pytest.raises(InvalidInput) as refusal:
        read_snapshot(text)
    assert refusal.value.field == "the runtime snapshot.spec"
