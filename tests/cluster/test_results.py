"""What only the PVC still holds, fetched by a user with the `edit` role."""

import filecmp

import pytest

from tests.support.builders import runtime, step, train_job
from tests.support.cluster_finetune import ARGS, s3_job, s3_secret, upload
from tests.support.commands import ROOT, cli, eventually, read_metrics, write_yaml
from tests.support.tiny import save_rows
from tests.support.trackers import QUIET, offline_run, running_mlflow

mlflow = pytest.fixture(running_mlflow)
NODE = """
mkdir -p /workspace/output/logs; cd /workspace/output
[ -e logs/rank-0.log ] || { echo first | tee logs/rank-0.log; exit 1; }
echo second | tee -a logs/rank-0.log
head -c 20000000 /dev/urandom > 'the $(weights)'
"""


def test_results_and_earlier_attempts_come_from_the_pvc(namespace, tmp_path):
    namespace.kubectl("apply", "-f", ROOT / "runtimes/generated/finetune.yaml")  # for its image
    twice = runtime(step("node", NODE, claim=True), failurePolicy={"maxRestarts": 1})
    env = {"KUBECONFIG": namespace.user_kubeconfig()}
    done = cli("run", write_yaml(tmp_path, train_job(), twice), env=env, check=True)
    assert f"shunter results -n {namespace.name} job DIR" in done.stdout

    assert cli("logs", "job", env=env).stdout == "second\n"
    assert cli("logs", "job", "--earlier", env=env).output == "first\nsecond\n"
    cli("results", "job", tmp_path / "out", env=env, check=True)
    original = namespace.volume("initializer-job") / "output/the $(weights)"
    assert filecmp.cmp(original, tmp_path / "out/the $(weights)", shallow=False)
    eventually(
        lambda: not any(name.startswith("shunter-helper") for name in namespace.names("Pod"))
    )


@pytest.mark.acceptance
def test_a_real_job_is_tracked_followed_and_fetched(
    namespace, cluster, s3, tiny_model, tmp_path, mlflow
):
    namespace.restrict()
    namespace.kubectl("apply", "-f", ROOT / "runtimes/generated/finetune.yaml")
    job = s3_job(upload(s3, tiny_model, save_rows(tmp_path / "rows.jsonl")), ARGS, nodes=1)
    address = cluster.expose(mlflow.address.rpartition(":")[2])
    variables = QUIET | {"MLFLOW_TRACKING_URI": address, "WANDB_MODE": "offline"}
    job["spec"]["trainer"]["env"] = [{"name": n, "value": v} for n, v in variables.items()]
    namespace.apply(s3_secret(cluster, s3), job)
    env = {"KUBECONFIG": namespace.user_kubeconfig()}
    namespace.wait(phase="Preparing", seconds=200)

    log = cli("logs", "job", "--rank", "0", "-f", env=env, check=True).stdout
    assert log.startswith("--- attempt 1 ---\n")
    assert log.count("[10/10 steps]") == 1
    cli("results", "job", out := tmp_path / "out", env=env, check=True)
    assert (out / "model/model.safetensors").is_file()
    losses = list(enumerate(read_metrics(out), 1))
    assert [*map(mlflow.curve, mlflow.runs())] == [losses]
    assert offline_run(out)[2] == losses
