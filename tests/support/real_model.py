"""Local jobs on real weights."""

import json

from tests.support.builders import train_job
from tests.support.commands import shunter, write_yaml

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def job_file(directory, data, args, runtime="finetune", name="job"):
    sources = {
        "model": {"storageUri": f"hf://{MODEL}"},
        "dataset": {"storageUri": f"file://{data}"},
    }
    return write_yaml(
        directory, train_job(name, runtime, initializer=sources, trainer={"args": args})
    )


def run_job(path):
    """Returns the results' folder, their summary and what was printed."""
    results = path.parent / "out"
    done = shunter("run", "--local", "--replace", path, "--output", results, check=True)
    return results, json.loads((results / "summary.json").read_text()), done.stdout
