import json
import sys
from urllib.parse import parse_qs

import pytest

from shunter_steps.core.downloads import require_whole
from shunter_steps.core.step import StepError
from tests.support import web
from tests.support.commands import run
from tests.support.s3 import BUCKET, KEY_ID, SECRET_KEY
from tests.support.web import Handler, Hub, proxy_handler, serving

MODEL = {"config.json": b"{}", "model.safetensors": b"weights", "tokenizer.json": b"{}"}
OTHER_FORMATS = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"]
OTHER_FORMATS += ["onnx/model.onnx", "original/consolidated.00.pth", "model.gguf"]


@pytest.fixture
def fetch(tmp_path):
    def fetch(kind, address, **env):
        base = {"STORAGE_URI": address, "SHUNTER_WORKSPACE": tmp_path, "HF_HOME": tmp_path / "hf"}
        base |= {"DOWNLOAD_RETRIES": 1, "HF_TOKEN": "", "HF_HUB_DISABLE_XET": 1, "NO_PROXY": ""}
        base["AWS_EC2_METADATA_DISABLED"] = "true"
        done = run(sys.executable, "-m", "shunter_steps.initialize", kind, env=base | env)
        assert "Traceback" not in done.output, done.output
        folder = tmp_path / kind
        paths = (path for path in folder.rglob("*") if path.is_file())
        done.files = {
            str(p.relative_to(folder)): p.read_bytes() for p in paths if "/." not in str(p)
        }
        done.error = done.stdout.rpartition("shunter: error: ")[2] if done.returncode else None
        return done

    return fetch


@pytest.fixture
def hub(monkeypatch):
    hub = Hub({"main": dict(MODEL)})
    with serving(hub.handler()) as endpoint:
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        yield hub


def test_one_weight_format_is_fetched_with_progress(fetch, hub):
    hub.revisions["main"] |= dict.fromkeys(OTHER_FORMATS, b"no") | {"original/tokenizer.model": b""}
    done = fetch("model", "hf://org/name")
    assert done.files == MODEL | {"original/tokenizer.model": b""}
    assert "[11/11 bytes]" in done.stdout


def test_a_revision_and_a_folder_replace_the_earlier_download(fetch, hub):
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
def test_a_token_opens_a_gated_repository(fetch, hub, variable):
    hub.token = "the-right-token"
    done = fetch(
        "model",
        "hf://org/name",
        **{"SHUNTER_DEFAULT_HF_TOKEN": "weaker", variable: f"{hub.token}\n"},
    )
    assert (done.files, hub.tokens_seen, hub.token in done.output) == (MODEL, {hub.token}, False)


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("org/name", "is gated; accept its terms on the Hub, then set HF_TOKEN"),
        ("org/other", "repository org/other was not found"),
        ("org/name@v9", 'has no revision "v9"'),
        ("org/name/nowhere", 'has no file or folder "nowhere"'),
        (
            "org/name@gguf",
            "has no weights in safetensors or PyTorch format (its files end in .gguf",
        ),
    ],
)
def test_a_refusal_names_its_cause(fetch, hub, address, expected):
    hub.token, hub.revisions["gguf"] = "needed", {"model.gguf": b""}
    done = fetch("model", f"hf://{address}")
    assert (expected in done.error, done.files) == (True, {}), done.error


def test_an_outage_is_retried(fetch, hub):
    hub.outages = 1
    done = fetch("model", "hf://org/name")
    assert (done.files, "Trying again" in done.stdout) == (MODEL, True)
    hub.outages = 99
    assert "answered 503" in fetch("model", "hf://org/name").error


def test_half_a_download_does_not_look_whole(fetch, hub, tmp_path):
    hub.broken = {"tokenizer.json"}
    assert fetch("model", "hf://org/name").files == {}
    with pytest.raises(StepError, match="did not finish"):
        require_whole(tmp_path / "model")
    hub.broken = set()
    assert fetch("model", "hf://org/name").files == MODEL
    require_whole(tmp_path / "model")


@pytest.fixture
def private_ca(tmp_path):
    return web.private_ca(tmp_path)


class OneObject(Handler):
    def do_GET(self):
        self.answer(200, b"[]", {"ETag": '"e"'})

    do_HEAD = do_GET


@pytest.mark.parametrize(
    ("address", "endpoint", "bundle"),
    [
        ("hf://org/name", "HF_ENDPOINT", "REQUESTS_CA_BUNDLE"),
        ("s3://b/a.json", "ENDPOINT", "SSL_CERT_FILE"),
    ],
)
def test_a_proxy_and_a_private_ca(fetch, private_ca, address, endpoint, bundle):
    (path, tls), tunnels = private_ca, []
    handler = OneObject if endpoint == "ENDPOINT" else Hub({"main": {"a.json": b"[]"}}).handler()
    with serving(handler, tls) as server, serving(proxy_handler(tunnels)) as proxy:
        env = {endpoint: server, "HTTPS_PROXY": proxy}
        assert "not trusted" in fetch("dataset", address, **env, NO_PROXY="127.0.0.1").error
        assert tunnels == []
        assert fetch("dataset", address, **env, **{bundle: path}).files == {"a.json": b"[]"}
        assert set(tunnels) == {server.removeprefix("https://")}


def test_s3_folder_and_object(fetch, s3):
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
        ("absent/x", {}, "bucket absent does not exist"),
        (f"{BUCKET}/absent", {}, "there is nothing at"),
        (
            f"{BUCKET}/ready",
            {"SECRET_ACCESS_KEY": "a-wrong-key"},
            "was refused (SignatureDoesNotMatch)",
        ),
        (
            f"{BUCKET}/ready",
            {"ACCESS_KEY_ID": "", "SECRET_ACCESS_KEY": ""},
            "was refused (AccessDenied)",
        ),
    ],
)
def test_s3_refusals(fetch, s3, path, env, expected):
    assert expected in fetch("dataset", f"s3://{path}", **s3.env | env).error


class Credentials(Handler):
    """Answers as STS and as the Pod Identity agent."""

    def do_GET(self):
        keys = {"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET_KEY, "Token": ""}
        self.answer(200, json.dumps(keys | {"Expiration": "2099-01-01T00:00:00Z"}).encode())

    def do_POST(self):
        (action,) = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())[
            "Action"
        ]
        keys = f"<AccessKeyId>{KEY_ID}</AccessKeyId><SecretAccessKey>{SECRET_KEY}</SecretAccessKey>"
        keys += "<SessionToken/><Expiration>2099-01-01T00:00:00Z</Expiration>"
        self.answer(
            200,
            f"<R><{action}Result><Credentials>{keys}</Credentials></{action}Result></R>".encode(),
        )


@pytest.mark.parametrize("way", ["variables", "irsa", "pod-identity", "role"])
def test_awss_default_credential_chain(fetch, s3, tmp_path, way):
    (tmp_path / "token").write_text("a service account's token")
    role = "arn:aws:iam::000000000000:role/test"
    with serving(Credentials) as server:
        env = {
            "variables": {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET_KEY},
            "irsa": {"AWS_ROLE_ARN": role, "AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "token"},
            "pod-identity": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": server},
            "role": {"ROLE_ARN": role, "ACCESS_KEY_ID": "other", "SECRET_ACCESS_KEY": "other"},
        }[way]
        endpoints = {"AWS_ENDPOINT_URL_S3": s3.endpoint, "AWS_ENDPOINT_URL_STS": server}
        done = fetch("dataset", f"s3://{BUCKET}/ready", **env, **endpoints, AWS_REGION="us-east-1")
    assert done.files == {"ready": b"yes"}, done.output


def test_a_folder_is_copied_without_its_hidden_files_and_loops(fetch, tmp_path):
    source = tmp_path / "source"
    (source / ".git").mkdir(parents=True)
    (source / ".git/config").touch()
    (source / "a.json").write_text("[]")
    (source / "loop").symlink_to(source)
    assert fetch("dataset", f"file://{source}").files == {"a.json": b"[]"}
    assert "does not exist" in fetch("dataset", f"file://{source}/absent").error
