import json

import pytest
from transformers import AutoModelForCausalLM

import shunter
from shunter.options import TrainerArgs
from tests.support.cluster_finetune import ARGS, local_losses, s3_job, s3_secret, upload
from tests.support.commands import ROOT, cli, eventually, read_metrics
from tests.support.faults import worker
from tests.support.s3 import BUCKET, KEY_ID, SECRET_KEY
from tests.support.tiny import save_rows

STEPS = 60


@pytest.fixture(scope="module")
def sources(s3, tiny_model, tmp_path_factory):
    return upload(s3, tiny_model, save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl"))


def expected(directory, s3, sources, args):
    return pytest.approx(local_losses(directory, s3, sources, args), abs=1e-4)


def test_two_nodes_recover_from_a_kill_and_equal_one_local_process(
    namespace, cluster, s3, sources, tmp_path
):
    args = [*ARGS[1:], f"max_steps={STEPS}", "save_every_n_steps=10"]
    namespace.restrict()
    namespace.apply(s3_secret(cluster, s3), s3_job(sources, args, nodes=2))
    namespace.wait(phase="Training", seconds=300)
    workspace = namespace.volume("initializer-job")
    results = workspace / "output"
    rank = eventually(lambda: worker(f"shunter resume job -n {namespace.name}", 1), 200)
    eventually(lambda: any(workspace.glob("checkpoints/step-*")) or not rank.is_running(), 200)
    assert rank.is_running(), namespace.status()
    rank.kill()
    speeds = read_metrics(results, "tokens_per_second")[:10]

    status = namespace.wait(phase="Complete", seconds=300)
    assert status["restarts"] == 1
    assert read_metrics(results, "step") == list(range(1, STEPS + 1))
    # Steps that were trained again would have other timings.
    assert read_metrics(results, "tokens_per_second")[:10] == speeds
    assert read_metrics(results) == expected(tmp_path, s3, sources, args)
    assert json.loads((results / "summary.json").read_text())["processes"] == 2
    _, problems = AutoModelForCausalLM.from_pretrained(results / "model", output_loading_info=True)
    assert not any(problems.values())

    pods = namespace.pods("node")
    assert {pod["spec"]["nodeName"] for pod in pods} == {"node1", "node2"}
    prepared = namespace.get("Job", "job-prepare-0")["status"]["completionTime"]
    assert all(pod["metadata"]["creationTimestamp"] >= prepared for pod in pods)


@pytest.mark.acceptance
def test_a_job_waits_for_the_model_of_another_and_trains_it_further(
    namespace, cluster, s3, sources
):
    args = ["max_steps=3", "global_batch_size=11", "optimizer.lr=1e-2"]
    first = s3_job(sources, args, nodes=1)
    second = s3_job(sources, args, nodes=1)
    first["metadata"]["name"] = "first"
    second["spec"]["initializer"]["model"] = {"storageUri": "job://first"}
    namespace.restrict()
    namespace.apply(s3_secret(cluster, s3), second)
    namespace.wait(phase="Pending", reason="WaitingForJob")
    assert not namespace.names("Job")
    namespace.apply(first)
    namespace.wait(phase="Complete", seconds=580)

    earlier, later = (namespace.volume(f"initializer-{name}") for name in ("first", "job"))
    delivered, taken = (path / "model/model.safetensors" for path in (earlier / "output", later))
    assert taken.read_bytes() == delivered.read_bytes()
    assert read_metrics(later / "output")[0] < read_metrics(earlier / "output")[-1]
    origin = json.loads((later / "output/summary.json").read_text())["model"]
    assert origin["address"] == "job://first"
    assert origin["trained_from"]["address"] == sources["model"]


@pytest.mark.acceptance
def test_our_sdk_on_two_nodes_equals_one_local_process(namespace, cluster, s3, sources, tmp_path):
    config = shunter.KubernetesBackendConfig(config_file=str(namespace.user_kubeconfig()))
    client = shunter.TrainerClient(config)
    access = {
        "endpoint": cluster.expose(s3.port),
        "access_key_id": KEY_ID,
        "secret_access_key": SECRET_KEY,
    }
    name = client.train(
        "finetune",
        shunter.Initializer(
            shunter.S3DatasetInitializer(sources["dataset"], **access),
            shunter.S3ModelInitializer(sources["model"], **access),
        ),
        shunter.BuiltinTrainer(shunter.TorchTuneConfig(num_nodes=2)),
        [TrainerArgs(ARGS)],
    )
    assert any(line.startswith("[10/10 steps]") for line in client.get_job_logs(name, follow=True))
    job = client.wait_for_job_status(name, polling_interval=0.5)
    assert read_metrics(namespace.volume(f"initializer-{name}") / "output") == expected(
        tmp_path, s3, sources, ARGS
    )
    assert job.num_nodes == 2
    assert len(job.steps) == 6
    assert client.list_jobs() == [job]
    assert client.get_job_summary(name)["steps"] == len(client.get_job_metrics(name)) == 10
    assert {"Pod", "Job"} <= {event.involved_object_kind for event in client.get_job_events(name)}
    assert (
        SECRET_KEY
        not in namespace.kubectl("get", "trainjobs,jobs,pods,events,cm", "-o", "json").stdout
    )

    client.delete_job(name)
    eventually(lambda: not namespace.names("Secret") and not namespace.names("Pod"))


@pytest.mark.acceptance
def test_a_complete_job_is_read_exported_at_a_step_and_given_more_steps(
    namespace, cluster, s3, sources, tmp_path
):
    args = ["max_steps=4", "save_every_n_steps=2", "dataset.held_out=2", "optimizer.lr=1e-2"]
    job = s3_job(sources, args, nodes=1)
    job["metadata"]["annotations"] = {"shunter/credentials": "s3"}
    namespace.restrict()
    namespace.kubectl("apply", "-f", ROOT / "runtimes/generated/finetune.yaml")
    namespace.apply(s3_secret(cluster, s3), job)
    namespace.wait(phase="Complete", seconds=300)
    env = {"KUBECONFIG": namespace.user_kubeconfig()}
    client = shunter.TrainerClient(
        shunter.KubernetesBackendConfig(config_file=str(env["KUBECONFIG"]))
    )
    assert client.get_job_summary("job")["evaluation"]["step"] == 4
    earlier = client.get_job_metrics("job")

    cli("export", "job", "--step", "2", "--to", f"s3://{BUCKET}/step-2", env=env, check=True)
    assert json.loads(s3.read_folder("step-2")["summary.json"])["steps"] == 2
    cli("resume", "job", "max_steps=6", env=env, check=True)
    results = client.download_job_results("job-r1", tmp_path / "out")
    assert json.loads((results / "summary.json").read_bytes())["steps"] == 6
    assert client.get_job_metrics("job-r1")[:4] == earlier
