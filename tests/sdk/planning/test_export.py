import os
from unittest import mock

import pytest

from shunter.api.names import JOB_UID_VARIABLE, REPLACE_VARIABLE, TEMPORARY_MOUNT_VARIABLE
from shunter.training.catalogue import shipped_runtime
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.delivery import check_destination
from tests.support.builders import claim, env_of, planned, train_job


@pytest.mark.parametrize("replace", ["true", "false"])
def test_the_steps_learn_whose_export_it_is(replace):
    annotations = {"shunter/export-to": "s3://bucket/a", "shunter/export-replace": replace}
    plan = planned(train_job(runtime="finetune", annotations=annotations))
    for name in ("prepare", "exporter"):
        assert env_of(plan, name)[JOB_UID_VARIABLE] == "uid"
        assert env_of(plan, name)[REPLACE_VARIABLE] == replace


@pytest.mark.parametrize(
    ("volume", "lasts"),
    [
        ({"emptyDir": {}}, False),
        ({"ephemeral": {"volumeClaimTemplate": {"spec": claim("a")["spec"]}}}, False),
        ({"persistentVolumeClaim": {"claimName": "initializer"}}, False),
        ("Delete", False),
        ("Retain", True),
        ({"persistentVolumeClaim": {"claimName": "models"}}, True),
    ],
)
def test_prepare_refuses_a_volume_that_goes_with_the_job(tmp_path, volume, lasts):
    runtime = shipped_runtime("finetune").manifest()
    mount = {"name": "models", "mountPath": str(tmp_path / "models")}
    jobset = runtime["spec"]["template"]["spec"]
    node = next(job for job in jobset["replicatedJobs"] if job["name"] == "node")
    pod = node["template"]["spec"]["template"]["spec"]
    pod["containers"][0]["volumeMounts"].append(mount)
    if isinstance(volume, str):
        template = {"metadata": {"name": "models"}, "spec": claim("a")["spec"]}
        policy = {"templates": [template], "retentionPolicy": {"whenDeleted": volume}}
        jobset["volumeClaimPolicies"].append(policy)
    else:
        pod["volumes"].append({"name": "models", **volume})
    annotations = {"shunter/export-to": f"file://{tmp_path}/models/a"}
    env = env_of(
        planned(train_job(runtime="finetune", annotations=annotations), runtime), "prepare"
    )
    assert (TEMPORARY_MOUNT_VARIABLE not in env) == lasts
    own = {name: value for name, value in env.items() if name.startswith("SHUNTER_EXPORT")}
    with mock.patch.dict(os.environ, own):
        if lasts:
            check_destination(Workspace(tmp_path / "workspace"))
        else:
            with pytest.raises(StepError, match=r"shunter/export-to: .* deleted with"):
                check_destination(Workspace(tmp_path / "workspace"))
