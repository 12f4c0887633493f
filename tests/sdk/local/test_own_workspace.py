from tests.support.builders import train_job
from tests.support.commands import shunter, write_yaml

SCRIPT = 'mkdir "$SHUNTER_WORKSPACE/output" && echo tuned > "$SHUNTER_WORKSPACE/output/model"'


def test_a_storage_annotation_gives_own_code_a_workspace_whose_output_is_fetched(tmp_path):
    trainer = {"command": ["sh", "-c", SCRIPT]}
    job = train_job("job", "torch-distributed", {"shunter/storage-size": "1Gi"}, trainer=trainer)
    shunter("run", "--local", write_yaml(tmp_path, job), check=True)
    shunter("results", "--local", "job", tmp_path / "out", check=True)
    assert (tmp_path / "out/model").read_text() == "tuned\n"
