import io
import tracemalloc

import pytest

from shunter.api.errors import BackendError
from shunter.backends.local.backend import LocalBackend
from shunter.backends.output_sender import send
from shunter.backends.volume import Transfer
from tests.support.builders import runtime, step, train_job
from tests.support.commands import cli, write_yaml

SIZE = 32 * 2**20
NODE = f"""
mkdir -p /workspace/output/model; cd /workspace/output; ln -s nowhere link; touch empty
head -c {SIZE} /dev/urandom > 'model/a b'; echo job > notes
"""


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_results_arrive_intact_and_replace_none_of_the_users_files(tmp_path):
    path = write_yaml(tmp_path, train_job(), runtime(step("node", NODE, claim=True)))
    cli("run", path, check=True)
    (out := tmp_path / "out").mkdir()
    (out / "notes").write_text("mine")
    refused = cli("results", "job", out, "--replace")
    assert refused.returncode == 2
    assert names_in(out) == {"notes"}
    assert (out / "notes").read_text() == "mine"

    (out / "notes").rename(out / "my-notes")
    done = cli("results", "job", out, check=True)
    assert "3 file(s), 33.6 MB" in done.stdout
    assert "lead to no file: link" in done.stderr
    names = {".shunter-results.json", "empty", "model", "my-notes", "notes"}
    assert names_in(out) == names

    backend = LocalBackend()
    tracemalloc.start()
    with (
        backend.volume(backend.get("job")).open() as reader,
        reader.read("model/*", {}) as transfer,
        (out / "model/a b").open("rb") as copy,
    ):
        assert all(copy.read(len(chunk)) == chunk for chunk in transfer.chunks("model/a b"))
        assert copy.tell() == SIZE
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < SIZE / 3
    assert cli("delete", "job").returncode == 0  # without a question, as there is a copy


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda sent: sent.replace(b"weights", b"weighty"), "a arrived damaged"),
        (lambda sent: sent[:-35], "a arrived truncated"),
        (lambda sent: sent[:5], "incomplete"),
        (lambda sent: sent.replace(b'"a"', b'"../a"'), "outside"),
    ],
)
def test_a_spoilt_transfer_is_refused(tmp_path, capsysbinary, spoil, message):
    (tmp_path / "a").write_bytes(b"weights")
    send(tmp_path, "*", {})
    with pytest.raises(BackendError, match=message):
        list(Transfer(io.BytesIO(spoil(capsysbinary.readouterr().out))).chunks("a"))
