import json
import re

import pytest
import yaml

from shunter.api.documents import MAX_FILE_BYTES, read_job_files
from shunter.api.errors import InvalidInput
from tests.support.builders import pod_patch, runtime, train_job

JOB = train_job(trainer={"args": ["epochs=2"], "env": [{"name": "DAY", "value": "2026-01-01"}]})
TEXT = yaml.safe_dump(JOB)


def read(tmp_path, content):
    path = tmp_path / "job.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_job_files([path])


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("\ufeff" + TEXT.replace("\n", "\r\n"), id="windows"),
        pytest.param(TEXT.encode("utf-16"), id="powershell"),
        pytest.param(f"---\n# nothing\n---\n{TEXT}---\n", id="empty-documents"),
        pytest.param(json.dumps(JOB, indent="\t"), id="json"),
        pytest.param(json.dumps({"kind": "List", "items": [JOB]}), id="list"),
        pytest.param(TEXT.replace("'2026-01-01'", "2026-01-01"), id="bare-date"),
        pytest.param(TEXT + "  initializer:\n", id="empty-field"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_job(tmp_path, content):
    assert read(tmp_path, content).job == read(tmp_path, TEXT).job


def test_runtimes_come_with_the_job(tmp_path):
    files = read(tmp_path, yaml.safe_dump_all([runtime(name="mine"), JOB]))
    assert [r.name for r in files.runtimes] == ["mine"]
    assert files.directory == tmp_path


def test_generate_name(tmp_path):
    name = read(tmp_path, TEXT.replace("name: job", "generateName: try-")).job.name
    assert name[:4] == "try-"
    assert len(name) == 9


def bomb():
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    return "a0: &a0 [x]\n" + "".join(levels)


def spec(**fields):
    return yaml.safe_dump(train_job(**fields))


BAD = {
    "slip": (
        spec(trainer={"numnodes": 2}),
        'spec.trainer.numnodes: .*"numNodes"',
    ),
    "quoted": (spec(trainer={"numNodes": "2"}), "spec.trainer.numNodes: .*quotes"),
    "negative": (spec(trainer={"numNodes": -1}), "spec.trainer.numNodes: .*0"),
    "number": (
        spec(trainer={"env": [{"name": "A", "value": 1}]}),
        r"env\[0\].value: .*quotes",
    ),
    "twice": (spec(trainer={"env": [{"name": "A"}] * 2}), 'spec.trainer.env: "A"'),
    "quantity": (
        spec(trainer={"resourcesPerNode": {"limits": {"memory": "4GB"}}}),
        "limits.memory: .*16Gi",
    ),
    "name": (spec(name="My_Job"), "metadata.name: "),
    "no-runtime": (TEXT.replace("runtimeRef", "runtime"), 'spec.runtime: .*"runtimeRef"'),
    "kind": (TEXT.replace("TrainJob", "Trainjob"), 'kind: .*mean "TrainJob"'),
    "container": (
        yaml.safe_dump(runtime()).replace("command", "comand"),
        r'containers\[0\].comand: .*"command"',
    ),
    "empty": ("", "0 TrainJobs"),
    "two": (f"{TEXT}---\n{TEXT}", "2 TrainJobs"),
    "repeated-key": (TEXT + "spec: {}\n", 'line .*"spec"'),
    "tabs": ("spec:\n\ttrainer: {}\n", "spaces"),
    "latin-1": (b"name: caf\xe9\n", "UTF-8"),
    "type": ("a: !!int abc", "YAML type"),
    "items": ("{kind: List, items: 3}", "kind: "),
    "affinity": (
        spec(runtimePatches=[pod_patch("node", affinity={"podAffinity": []})]),
        "podAffinity: ",
    ),
    "list": ("- a\n", "apiVersion"),
    "bomb": (bomb(), "aliases"),
    "loop": ("a: &a [*a]", "aliases"),
    "deep": ("[" * 100 + "]" * 100, "64 levels"),
    "huge": ("#" * (MAX_FILE_BYTES + 1), "3 MiB"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_names_the_field_and_the_fix(tmp_path, case):
    content, expected = BAD[case]
    with pytest.raises(InvalidInput) as refusal:
        read(tmp_path, content)
    assert re.search(expected, refusal.value.problem)
    assert "\n" not in str(refusal.value)


def test_a_syntax_error_does_not_quote_a_token(tmp_path):
    with pytest.raises(InvalidInput, match="line 2") as refusal:
        read(tmp_path, "a: 1\nvalue: hunter2: x\n")
    assert "hunter2" not in str(refusal.value)
