import certifi

from tests.support.commands import shunter
from tests.support.web import Hub, serving


def test_the_report_fetches_no_weights(tmp_path, tiny_model):
    (tmp_path / "my data.csv").write_text(
        f"Q;A\nAdd.;NA ½\nTell.;{'so ' * 30}\n{'Why? ' * 30};No\n", "utf-8"
    )
    hub = Hub({"main": {path.name: path.read_bytes() for path in tiny_model.iterdir()}})
    hub.revisions["data"] = {"a.csv": (tmp_path / "my data.csv").read_bytes()}
    command = ["data", "my data.csv", "--model", "hf://org/name", "tokenizer.max_seq_len=40"]
    with serving(hub.handler()) as endpoint:
        options = {"cwd": tmp_path, "env": {"HF_ENDPOINT": endpoint, "HF_HOME": tmp_path / "hf"}}
        refused = shunter(*command, **options)
        command[1] = "hf://org/name@data"
        options["env"]["REQUESTS_CA_BUNDLE"] = certifi.where()
        options["env"]["PYTHONIOENCODING"] = "ascii"  # as in a terminal that is not UTF-8
        printed = shunter(*command, "dataset.column_map={input: Q, output: A}", **options).stdout
    assert refused.returncode == 2
    assert "line 2 has the columns q, a;" in refused.stderr
    assert "Rows: 3 read, 1 dropped, 1 truncated to 40 tokens" in printed
    assert printed.endswith("  | <|im_start|>assistant\n  | [[NA \\xbd<|im_end|>\n  | ]]\n")
    assert "model.safetensors" not in hub.fetched
