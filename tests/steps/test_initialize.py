import sys

import pytest

from shunter_steps.core.downloads import require_complete
from shunter_steps.core.step import StepError
from tests.support.commands import run
from tests.support.s3 import BUCKET
from tests.support.web import Hub, OneObject, private_ca, proxy_handler, serving

MODEL = {"config.json": b"{}", "model.safetensors": b"weights", "tokenizer.json": b"{}"}
OTHER_FORMATS = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"]
OTHER_FORMATS += ["onnx/model.onnx", "original/consolidated.00.pth", "model.gguf"]


@pytest.fixture
def hub(monkeypatch):
    hub = Hub({"main": dict(MODEL)})
    with serving(hub.handler()) as endpoint:
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        yield hub


def test_the_command_downloads_and_reports_an_error_in_one_line(hub, tmp_path):
    def initialize(uri):
        env = {"STORAGE_URI": uri, "SHUNTER_WORKSPACE": tmp_path, "HF_HOME": tmp_path / "hf"}
        env |= {"HF_HUB_DISABLE_XET": 1, "ACCESS_TOKEN": hub.token}
        return run(sys.executable, "-m", "shunter_steps.initialize", "model", env=env)

    hub.token = "the-right-token"
    done = initialize("hf://org/name")
    assert done.returncode == 0, done.output
    assert (tmp_path / "model/model.safetensors").read_bytes() == b"weights"
    assert hub.token not in done.output
    failed = initialize(f"file://{tmp_path}/absent")
    assert failed.returncode == 1
    (line,) = failed.output.splitlines()
    assert line.startswith("shunter: error: ")


def test_one_weight_format_is_fetched_with_progress(fetch, hub, caplog):
    hub.revisions["main"] |= dict.fromkeys(OTHER_FORMATS, b"no") | {"original/tokenizer.model": b""}
    done = fetch("model", "hf://org/name")
    assert done.files == MODEL | {"original/tokenizer.model": b""}
    assert "[11/11 bytes]" in caplog.text


def test_a_revision_and_a_directory_replace_the_earlier_download(fetch, hub):
    hub.revisions["v2"] = {
        "small/config.json": b"2",
        "small/pytorch_model.bin": b"w",
        "smaller/a.json": b"",
    }
    fetch("model", "hf://org/name")
    assert fetch("model", "hf://org/name@v2/small").files == {
        "config.json": b"2",
        "pytorch_model.bin": b"w",
    }


@pytest.mark.parametrize(
    ("path", "ignored", "names"),
    [
        ("", "*.md, b.*", ["data/a.json"]),
        ("/data", "", ["data/a.json"]),
        ("/b.json", "", ["b.json"]),
    ],
)
def test_a_datasets_files_keep_their_paths(fetch, hub, path, ignored, names):
    hub.revisions["main"] = dict.fromkeys(["data/a.json", "b.json", "README.md"], b"[]")
    assert list(fetch("dataset", f"hf://org/name{path}", IGNORE_PATTERNS=ignored).files) == names


@pytest.mark.parametrize("variable", ["ACCESS_TOKEN", "HF_TOKEN", "SHUNTER_DEFAULT_HF_TOKEN"])
def test_a_token_opens_a_gated_repository(fetch, hub, variable, caplog):
    hub.token = "the-right-token"
    done = fetch(
        "model",
        "hf://org/name",
        **{"SHUNTER_DEFAULT_HF_TOKEN": "weaker", variable: f"{hub.token}\n"},
    )
    assert done.files == MODEL
    assert hub.tokens_seen == {hub.token}
    assert hub.token not in caplog.text


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("org/name", "gated"),
        ("org/other", "org/other was not found"),
        ("org/name@v9", 'revision "v9"'),
        ("org/name/nowhere", '"nowhere"'),
        ("org/name@gguf", ".gguf"),
    ],
)
def test_a_refusal_names_its_cause(fetch, hub, uri, expected):
    hub.token, hub.revisions["gguf"] = "needed", {"model.gguf": b""}
    done = fetch("model", f"hf://{uri}")
    assert expected in done.error
    assert done.files == {}


def test_an_outage_is_retried_with_backoff(fetch, hub, waits):
    hub.outages = 3
    assert fetch("model", "hf://org/name", DOWNLOAD_RETRIES=3).files == MODEL
    assert waits == [1, 2, 4]
    hub.outages = 99
    assert "503" in fetch("model", "hf://org/name").error
    assert "DOWNLOAD_RETRIES" in fetch("model", "hf://org/name", DOWNLOAD_RETRIES="many").error


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Retry-After": "200"}, 200),
        ({"RateLimit": '"api";r=0;t=280'}, 281),
        ({"RateLimit": '"api";r=9;t=280', "Retry-After": "soon"}, 1),
    ],
)
def test_a_rate_limit_is_waited_out(fetch, hub, waits, headers, expected):
    hub.outages, hub.outage = 1, (429, b"", headers)
    assert fetch("model", "hf://org/name").files == MODEL
    assert waits == [expected]


def test_a_rate_limit_of_over_ten_minutes_fails_at_once(fetch, hub, waits):
    hub.outages, hub.outage = 1, (429, b"", {"Retry-After": "601"})
    error = fetch("model", "hf://org/name").error
    assert "601 s" in error
    assert "HF_TOKEN" in error
    assert waits == []


def test_half_a_download_does_not_look_whole(fetch, hub, tmp_path):
    hub.broken = {"tokenizer.json"}
    assert fetch("model", "hf://org/name").files == {}
    with pytest.raises(StepError, match="did not finish"):
        require_complete(tmp_path / "model")
    hub.broken = set()
    assert fetch("model", "hf://org/name").files == MODEL
    require_complete(tmp_path / "model")


@pytest.mark.parametrize(
    ("uri", "endpoint", "bundle"),
    [
        ("hf://org/name", "HF_ENDPOINT", "REQUESTS_CA_BUNDLE"),
        ("s3://b/a.json", "ENDPOINT", "SSL_CERT_FILE"),
    ],
)
def test_a_proxy_and_a_private_ca(fetch, tmp_path, uri, endpoint, bundle):
    (path, tls), tunnels = private_ca(tmp_path), []
    handler = OneObject if endpoint == "ENDPOINT" else Hub({"main": {"a.json": b"[]"}}).handler()
    with serving(handler, tls) as server, serving(proxy_handler(tunnels)) as proxy:
        env = {endpoint: server, "HTTPS_PROXY": proxy, "NO_PROXY": ""}
        assert "not trusted" in fetch("dataset", uri, **env | {"NO_PROXY": "127.0.0.1"}).error
        assert tunnels == []
        assert fetch("dataset", uri, **env, **{bundle: path}).files == {"a.json": b"[]"}
        assert set(tunnels) == {server.removeprefix("https://")}


def test_s3_prefix_and_object(fetch, s3):
    for name, content in (MODEL | {"pytorch_model.bin": b"no"}).items():
        s3.put(f"models/a/{name}", content)
    s3.put("models/a-large/vocab.json", b"no")
    assert fetch("model", f"s3://{BUCKET}/models/a", **s3.env).files == MODEL
    assert fetch("dataset", s3.put("data/my rows.json", b"[]"), **s3.env).files == {
        "my rows.json": b"[]"
    }


@pytest.mark.parametrize(
    ("path", "env", "expected"),
    [
        ("absent/x", {}, "bucket absent"),
        (f"{BUCKET}/absent", {}, "there is nothing at"),
        (
            f"{BUCKET}/ready",
            {"SECRET_ACCESS_KEY": "a-wrong-key"},
            "SignatureDoesNotMatch",
        ),
        (
            f"{BUCKET}/ready",
            {"ACCESS_KEY_ID": "", "SECRET_ACCESS_KEY": ""},
            "AccessDenied",
        ),
        (f"{BUCKET}/ready", {"SECRET_ACCESS_KEY": ""}, "set both"),
    ],
)
def test_s3_refusals(fetch, s3, path, env, expected):
    assert expected in fetch("dataset", f"s3://{path}", **s3.env | env).error


def test_a_directory_is_copied_without_its_hidden_files_and_loops(fetch, tmp_path):
    source = tmp_path / "source"
    (source / ".git").mkdir(parents=True)
    (source / ".git/config").touch()
    (source / "a.json").write_text("[]")
    (source / "loop").symlink_to(source)
    assert fetch("dataset", f"file://{source}").files == {"a.json": b"[]"}
    assert "does not exist" in fetch("dataset", f"file://{source}/absent").error


def test_a_download_inside_its_source_is_not_copied_again(fetch, tmp_path):
    (tmp_path / "a.json").write_text("[]")
    for _ in range(2):
        assert fetch("dataset", f"file://{tmp_path}").files == {"a.json": b"[]"}
