import shutil

import pytest
import yaml

from shunter.training.objectives import parse_settings
from shunter_steps.core.workspace import Workspace
from shunter_steps.prepare.__main__ import prepare
from tests.support.builders import claim
from tests.support.commands import ROOT, eventually, read_metrics

SETTINGS = ["tokenizer.max_seq_len=8", "global_batch_size=2", "max_steps=2"]


@pytest.mark.acceptance
def test_the_example_trains_from_a_read_only_volume_and_copies_nothing(
    namespace, tiny_model, tmp_path, monkeypatch
):
    earlier = Workspace(tmp_path / "earlier")
    shutil.copytree(tiny_model, earlier.model)
    (tmp_path / "text.txt").write_text("Some text that was tokenized long ago. " * 9)
    monkeypatch.setenv("SHUNTER_CORPUS_STORAGE_URI", f"file://{tmp_path}/text.txt")
    prepare(earlier, parse_settings(["pretrain=true", *SETTINGS]))
    namespace.apply(claim("fsx-data"), claim("fsx-work"))
    eventually(lambda: namespace.get("PersistentVolumeClaim", "fsx-data")["spec"].get("volumeName"))
    data = namespace.volume("fsx-data")
    shutil.copytree(earlier.model, data / "models/qwen3-8b")
    shutil.copytree(earlier.prepared, data / "tokens/fineweb")
    for path in data.rglob("*"):
        path.chmod(0o755)

    job = yaml.safe_load((ROOT / "examples/fsx.yaml").read_text())
    job["spec"]["runtimeRef"]["name"] = "pretrain"
    trainer = job["spec"]["trainer"]
    trainer |= {"args": trainer["args"] + SETTINGS, "resourcesPerNode": {"requests": {"cpu": 0.2}}}
    namespace.restrict()
    namespace.apply(job)
    status = namespace.wait("fsx", phase="Complete", seconds=400)

    work = Workspace(namespace.volume("fsx-work") / status["claim"]["folder"])
    for link in (work.model / "model.safetensors", work.prepared / "shard-00000.u32"):
        assert link.readlink().is_relative_to("/fsx")
    assert len(read_metrics(work.output)) == 2
    assert not any(path.is_symlink() for path in work.output.rglob("*"))
