"""The last commit, installed with no lock at the newest and the oldest versions that it allows."""

import json
import os
import sys

import pytest

from tests.support.builders import runtime, step, train_job
from tests.support.cluster import GATEWAY, Namespace, Operator, free_port
from tests.support.cluster_finetune import ARGS, s3_job, s3_secret, upload
from tests.support.commands import BIN, ROOT, read_metrics, run, write_yaml
from tests.support.installing import install, oldest_versions
from tests.support.releases import RELEASES, same_curve
from tests.support.tiny import assert_adapter_matches_model, save_rows
from tests.support.trackers import QUIET, offline_run, running_mlflow

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]
mlflow = pytest.fixture(running_mlflow)
NOTHING_OF_OURS = {"PATH": "/usr/bin:/bin", "PYTHONPATH": ""}


class InstalledOperator(Operator):
    def __init__(self, programs, *arguments):
        super().__init__(*arguments)
        self._command[0] = programs / "shunter-operator"


def train_here(programs, model, tmp_path, name, *args):
    sources = {"model": model, "dataset": save_rows(tmp_path / "rows.jsonl")}
    job = train_job(
        runtime=name,
        initializer={kind: {"storageUri": f"file://{path}"} for kind, path in sources.items()},
        trainer={"args": ["model.lora_rank=4", "optimizer.lr=0.02", *args]},
    )
    command = [programs / "shunter", "run", "--local", write_yaml(tmp_path, job)]
    run(*command, "--output", "out", cwd=tmp_path, env=NOTHING_OF_OURS, check=True)
    assert_adapter_matches_model(model, tmp_path / "out")


@pytest.fixture(scope="module", params=["newest", "oldest"])
def installed(request, tmp_path_factory):
    pins = oldest_versions() if request.param == "oldest" else []
    programs = install(tmp_path_factory.mktemp(request.param), "torchtune,trackers,operator", pins)
    print(run(programs / "pip", "freeze", check=True).stdout.replace("\n", " "))
    return programs


def test_its_client_and_its_operator_run_a_job_on_the_cluster(
    installed, cluster, nodes, operator, s3, tiny_model, tmp_path
):
    namespace, port = Namespace(cluster), free_port()
    namespace.kubectl("apply", "-f", ROOT / "runtimes/generated/finetune.yaml")
    namespace.apply(s3_secret(cluster, s3))
    job = s3_job(upload(s3, tiny_model, save_rows(tmp_path / "rows.jsonl")), ARGS, nodes=1)
    env = NOTHING_OF_OURS | {"KUBECONFIG": namespace.user_kubeconfig()}

    def shunter(*arguments):
        done = run(installed / "shunter", *arguments, env=env, cwd=tmp_path, check=True)
        assert "Warning" not in done.stderr
        return done.stdout

    cluster.expose(port)
    account = cluster.kubeconfig_of("kubeflow-system", "shunter-operator")
    flags = [f"--progress-url=https://{GATEWAY}:{port}", f"--health-port={free_port()}"]
    own = InstalledOperator(installed, account, tmp_path / "operator.log", *flags)
    with operator.down():
        own.start()
        try:
            shunter("run", write_yaml(tmp_path, job))
            status = json.loads(shunter("status", "job", "-o", "json"))["status"]
            assert status["phase"] == "Complete"
            assert status["trainerStatus"]["progressPercentage"] == 100
            assert "job" in shunter("list")
            assert "[10/10 steps]" in shunter("logs", "job")
            shunter("results", "job", "out")
            shunter("delete", "job", "--yes")
        finally:
            own.stop()
    assert "Traceback" not in own.log.read_text()
    assert read_metrics(tmp_path / "out", "step") == list(range(1, 11))
    assert (tmp_path / "out/model/model.safetensors").is_file()


def test_it_trains_here_from_s3_to_the_golden_losses(installed, s3, mlflow, tmp_path):
    release = RELEASES[max(RELEASES)]
    inputs = release.unpack(tmp_path / "stored") / "inputs"
    job = s3_job(
        upload(s3, inputs / "model", inputs / "rows.jsonl"), release.run("qlora")["args"], 1
    )
    job["metadata"]["annotations"] = {"shunter/checkpoints-to": f"file://{tmp_path}/mirror"}
    trackers = QUIET | {"MLFLOW_TRACKING_URI": mlflow.address, "WANDB_MODE": "offline"}
    command = [
        installed / "shunter",
        "run",
        "--local",
        write_yaml(tmp_path, job),
        "--output",
        "out",
    ]
    done = run(*command, env=NOTHING_OF_OURS | s3.env | trackers, cwd=tmp_path, check=True)

    assert "Warning" not in done.output
    assert read_metrics(tmp_path / "out") == same_curve(release.run("qlora")["loss"])
    losses = list(enumerate(read_metrics(tmp_path / "out"), 1))
    assert [mlflow.curve(each) for each in mlflow.runs()] == [losses]
    assert offline_run(tmp_path / "out")[2] == losses
    assert list(tmp_path.glob("mirror/step-*"))


def test_it_trains_here_with_torchtune(installed, tiny_model, tmp_path):
    args = ["global_batch_size=4", "lr_scheduler.num_warmup_steps=0"]
    train_here(installed, tiny_model, tmp_path, "torchtune-llama3.2-1b", *args)


def test_it_reads_parquet_and_prints_its_help(installed, tiny_model, tmp_path):
    import pyarrow.parquet

    rows = [{"instruction": "Count to 2.", "output": "1 2"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := tmp_path / "a.parquet")
    shunter = [installed / "shunter"]
    shown = run(*shunter, "data", data, "--model", f"file://{tiny_model}", check=True)
    assert "Count to 2." in shown.stdout
    assert "--replace" in run(*shunter, "run", "--help", check=True).stdout


def test_the_wheel_trains_outside_the_checkout(tmp_path, tiny_model):
    build = [BIN / "python", "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    run(*build, cwd=ROOT, check=True)
    programs = install(tmp_path / "env", "train", source=next(tmp_path.glob("*.whl")).as_uri())
    train_here(programs, tiny_model, tmp_path, "finetune", "epochs=2")


def test_with_no_extra_it_runs_a_job_on_the_cluster(namespace, nodes, tmp_path):
    shunter = install(tmp_path / "env", extras="") / "shunter"
    job = write_yaml(tmp_path, train_job(), runtime(step("node", "echo it ran")))
    env = NOTHING_OF_OURS | {"KUBECONFIG": namespace.user_kubeconfig()}
    run(shunter, "run", job, env=env, check=True)
    assert run(shunter, "logs", "job", env=env).output == "it ran\n"


@pytest.mark.parametrize("version", ["36.0.0", "36.*", "37.*"])
def test_every_way_to_a_cluster_with_a_later_kubernetes_package(tmp_path, version):
    """The default tests have the lock's version. 36.0.0 stores the token under the older name."""
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-compile",
        "--no-deps",
        "--target",
        tmp_path,
    ]
    run(*pip, f"kubernetes=={version}", check=True)
    files = ["tests/operator/test_access.py", "tests/sdk/test_kubeconfig.py"]
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    run(BIN / "pytest", *files, env={"PYTHONPATH": path}, cwd=ROOT, check=True)
