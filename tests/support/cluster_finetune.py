"""The two-node fine-tuning job that several tests run."""

import yaml

from tests.support.commands import ROOT, cli, read_metrics, write_yaml

ARGS = ["max_steps=10", "global_batch_size=5", "batch_size=2", "optimizer.lr=1e-3"]


def upload(s3, model, data):
    return {
        "model": s3.put_folder(model.name, model),
        "dataset": s3.put(data.name, data.read_bytes()),
    }


def s3_job(sources, args, nodes):
    job = yaml.safe_load((ROOT / "examples/two-nodes.yaml").read_text())
    job["metadata"]["name"] = "job"
    job["spec"]["trainer"] = {"args": args, "numNodes": nodes}
    for kind, address in sources.items():
        job["spec"]["initializer"][kind]["storageUri"] = address
    return job


def s3_secret(cluster, s3):
    keys = s3.env | {"ENDPOINT": cluster.expose(s3.port), "AWS_EC2_METADATA_DISABLED": "true"}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}, "stringData": keys}


def local_losses(directory, s3, sources, args):
    path = write_yaml(directory, s3_job(sources, args, nodes=1))
    env = s3.env | {"SHUNTER_HOME": directory / "home"}
    cli("run", "--local", path, "--output", directory / "out", env=env, check=True)
    return read_metrics(directory / "out")
