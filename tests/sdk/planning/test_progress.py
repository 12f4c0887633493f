import pytest

from shunter.planning.injection import with_reporting
from tests.support.builders import job_of, planned, runtime, step, train_job


def variables(**container):
    job = job_of(planned(train_job(), runtime(step("node", container=container))), "node")
    pod = with_reporting(job, "https://here:1")["spec"]["template"]["spec"]
    return {entry["name"]: entry.get("value") for entry in pod["containers"][0]["env"]}


def env(**values):
    return {"env": [{"name": name, "value": value} for name, value in values.items()]}


@pytest.mark.parametrize(
    ("container", "hosts"),
    [
        ({}, None),
        (env(HTTPS_PROXY="http://proxy"), "here"),
        (env(NO_PROXY="mine"), "mine,here"),
        (env(no_proxy="*"), "*"),
        ({"envFrom": [{"configMapRef": {"name": "a"}}]}, "$(no_proxy),$(NO_PROXY),here"),
        (
            {
                "env": [
                    {"name": "NO_PROXY", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}
                ]
            },
            "$(SHUNTER_GIVEN_NO_PROXY),here",
        ),
    ],
)
def test_the_endpoint_joins_the_hosts_that_no_proxy_serves(container, hosts):
    found = variables(**container)
    assert found.get("no_proxy") == hosts
    assert found.get("NO_PROXY") == hosts


def test_a_plan_shows_the_token_and_a_ca_that_may_be_missing():
    pod = planned(train_job()).objects()[-1]["spec"]["template"]["spec"]
    token, authority = pod["volumes"][-1]["projected"]["sources"]
    assert token["serviceAccountToken"]["audience"].endswith("/default/trainjobs/job/status")
    assert authority["configMap"]["optional"]
