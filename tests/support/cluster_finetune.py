"""The two-node fine-tuning job that several tests run."""

from tests.support.builders import train_job
from tests.support.commands import read_metrics, shunter, write_yaml

ARGS = ["max_steps=10", "global_batch_size=5", "batch_size=2", "optimizer.lr=1e-3"]


def s3_job(sources, args, **trainer):
    initializer = {
        kind: {"storageUri": uri, "secretRef": {"name": "s3"}} for kind, uri in sources.items()
    }
    return train_job(runtime="finetune", initializer=initializer, trainer={"args": args, **trainer})


def s3_secret(cluster, s3):
    keys = s3.env | {"ENDPOINT": cluster.expose(s3.port), "AWS_EC2_METADATA_DISABLED": "true"}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}, "stringData": keys}


def local_losses(folder, s3, sources, args):
    path = write_yaml(folder, s3_job(sources, args))
    env = s3.env | {"SHUNTER_HOME": folder / "home"}
    shunter("run", "--local", path, "--output", folder / "out", env=env, check=True)
    return read_metrics(folder / "out")
