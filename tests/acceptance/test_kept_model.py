"""From an install with no lock to a served model, with the job deleted on the way."""

import json

import pytest

from tests.acceptance.test_install import NOTHING_OF_OURS, InstalledOperator
from tests.support.cluster import Namespace
from tests.support.cluster_finetune import s3_job, s3_secret, upload
from tests.support.commands import ROOT, eventually, run, write_yaml
from tests.support.installing import install
from tests.support.older_transformers import OlderTransformers, described
from tests.support.ollama import ollama_server

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(2400)]
QUESTION = [{"role": "user", "content": "What is Shunter?"}]
ARGS = ["model.lora_rank=8", "optimizer.lr=2e-3", "global_batch_size=4", "epochs=6"]


def test_a_deleted_jobs_model_is_fetched_and_served(cluster, nodes, operator, s3, base, tmp_path):
    programs, namespace = install(tmp_path / "env", "operator"), Namespace(cluster)
    namespace.restrict()
    namespace.apply(s3_secret(cluster, s3))
    job = s3_job(upload(s3, base, ROOT / "examples/first-run/facts.jsonl"), ARGS, nodes=1)
    env = NOTHING_OF_OURS | {"KUBECONFIG": namespace.user_kubeconfig()}

    def shunter(*arguments):
        return run(programs / "shunter", *arguments, env=env, cwd=tmp_path, check=True).stdout

    account = cluster.kubeconfig_of("kubeflow-system", "shunter-operator")
    with operator.down():
        own = InstalledOperator(programs, account, tmp_path / "operator.log").start()
        try:
            shunter("run", write_yaml(tmp_path, job))
            namespace.kubectl("delete", "trainjob", "job")
            eventually(lambda: not namespace.names("Pod"))
            print(shunter("list"), shunter("results", "job", "out"))
            shunter("delete", "job", "--yes")
        finally:
            own.stop()
    eventually(lambda: not namespace.names("PersistentVolumeClaim"))

    model = tmp_path / "out/model"
    (tmp_path / "older").mkdir()
    [older] = OlderTransformers(tmp_path / "older").read([model], QUESTION, new_tokens=40)
    assert older["prompt"] == described(base, QUESTION)["prompt"]
    (tmp_path / "ollama").mkdir()
    with ollama_server(tmp_path / "ollama") as ollama:
        ollama.create("tuned", model)
        reply = ollama.chat("tuned", QUESTION, new_tokens=100)
    print(json.dumps({"transformers 4": older["answer"], "Ollama": reply["message"]["content"]}))
    assert "TrainJob" in older["answer"]
    assert "TrainJob" in reply["message"]["content"]
    assert reply["done_reason"] == "stop"
