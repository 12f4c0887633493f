"""The contract of `Storage`, which every store passes, and what is particular to S3's."""

import hashlib
import json
import os
from collections import Counter
from contextlib import ExitStack
from itertools import count
from urllib.parse import parse_qs

import pytest

from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage import STORES, open_storage
from shunter_steps.storage.base import MARKER, UPLOAD_PREFIX, Conflict, LocalFile
from shunter_steps.storage.credentials import Credentials
from tests.support.s3 import BUCKET, KEY_ID, SECRET_KEY, faulty_proxy
from tests.support.web import (
    Handler,
    Hub,
    OneObject,
    WritableHub,
    private_ca,
    proxy_handler,
    serving,
)

FILES = {"a.json": b"0123456789", "in/b c.safetensors": b"weights", "in/deep/empty": b""}
LARGE = os.urandom(17 * 2**20)  # three parts


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=STORES)
def connect(request, stack, tmp_path, no_hub_login):
    """Opens a path under an empty URI of each scheme."""
    if request.param == "s3":
        uri, variables = f"s3://{BUCKET}/{tmp_path.name}", request.getfixturevalue("s3").env
    elif request.param == "hf":
        endpoint = stack.enter_context(serving(WritableHub().handler()))
        uri, variables = "hf://org/new/top", {"HF_ENDPOINT": endpoint, "HF_TOKEN": "may-write"}
    else:
        uri, variables = {"file": f"file://{tmp_path}/store"}[request.param], {}
    return lambda path="": stack.enter_context(open_storage(uri + path, Credentials(variables)))


@pytest.fixture
def storage(connect, tmp_path):
    storage = connect()
    storage.create(Workspace(tmp_path / "workspace"))
    for name, content in FILES.items():
        storage.upload(name, content)
    return storage


def contents(storage):
    return {name: storage.read(name) for name in storage.list()}


def local_files(directory, **files):
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return {name: LocalFile(directory / name, len(content)) for name, content in files.items()}


def test_list_and_stat(storage):
    assert {name: file.size for name, file in storage.list().items()} == {
        name: len(content) for name, content in FILES.items()
    }
    assert storage.list(recursive=False).keys() == {"a.json"}
    assert storage.list("in", recursive=False).keys() == {"in/b c.safetensors"}
    assert storage.list("in").keys() == {"in/b c.safetensors", "in/deep/empty"}
    assert storage.list("i") == {}
    assert storage.stat("a.json") == storage.list()["a.json"]
    assert storage.stat("absent") is None


def test_read_open_download_and_hash(storage, tmp_path):
    assert storage.read("absent") is None
    for name, file in storage.list().items():
        assert storage.read(name) == FILES[name]
        assert storage.sha256(file) == hashlib.sha256(FILES[name]).hexdigest()
    with storage.open(storage.stat("a.json")) as stream:
        stream.seek(-3, os.SEEK_END)
        assert stream.read() == b"789"
        stream.seek(2)
        assert stream.read(2) == b"23"
    (directory := tmp_path / "download").mkdir()
    for number, file in enumerate(storage.snapshot(directory).files):
        storage.download(file, directory / str(number))
        assert (directory / str(number)).read_bytes() == FILES[file.path]
    assert len(list(directory.iterdir())) == len(FILES)


def test_upload_overwrites_and_delete_ignores_a_missing_file(storage, tmp_path):
    (tmp_path / "new").write_bytes(b"new")
    storage.upload("a.json", tmp_path / "new")
    for _ in range(2):
        storage.delete("in/deep/empty")
    assert contents(storage) == {"a.json": b"new", "in/b c.safetensors": b"weights"}


def test_a_snapshot_of_a_directory_a_file_and_nothing(storage, connect, tmp_path):
    directory = connect("/in").snapshot(tmp_path / "target")
    assert {file.path for file in directory.files} == {"b c.safetensors", "deep/empty"}
    assert not directory.is_one_file
    one = connect("/a.json").snapshot(tmp_path / "target")
    assert [file.path for file in one.files] == ["a.json"]
    assert one.is_one_file
    with pytest.raises(StepError, match="absent"):
        connect("/absent").snapshot(tmp_path / "target")


def test_a_transaction_shows_nothing_until_it_publishes(storage, tmp_path):
    transaction = storage.transaction(f"{UPLOAD_PREFIX}1", local_files(tmp_path, new=b"new"))
    transaction.stage(replacing=True)
    transaction.fence_others()
    assert {name for name in storage.list() if name[0] != "."} == FILES.keys()
    transaction.begin(b"incomplete")
    for name in FILES:
        transaction.remove(storage.stat(name))
    transaction.publish("new")
    transaction.commit(b"complete")
    transaction.discard()
    assert contents(storage) == {"new": b"new", MARKER: b"complete"}


def test_an_overtaken_transaction_changes_nothing(storage, tmp_path):
    def start(name):
        transaction = storage.transaction(
            UPLOAD_PREFIX + name, local_files(tmp_path, **{name: b""})
        )
        transaction.stage(replacing=False)
        transaction.fence_others()
        return transaction

    def finish(transaction, name):
        try:
            transaction.begin(b"incomplete")
            transaction.publish(name)
            transaction.commit(name.encode())
        finally:
            transaction.discard()

    first = start("first")
    finish(start("second"), "second")
    with pytest.raises(Conflict):
        finish(first, "first")
    assert contents(storage) == FILES | {"second": b"", MARKER: b"second"}


@pytest.fixture
def behind_proxy(s3, stack, tmp_path, waits):
    def behind_proxy(fault, **variables):
        endpoint = stack.enter_context(serving(faulty_proxy(s3, fault)))
        credentials = Credentials(s3.env | {"ENDPOINT": endpoint} | variables)
        return stack.enter_context(open_storage(f"s3://{BUCKET}/{tmp_path.name}", credentials))

    return behind_proxy


def test_s3_retries_only_the_part_or_the_range_that_failed(behind_proxy, tmp_path):
    def fault(request):
        part = parse_qs(request.path.partition("?")[2]).get("partNumber", [None])[0]
        if piece := part or request.headers["Range"]:
            attempts[piece] += 1
            return next(faults.get(piece, iter([])), None)
        return None

    second_range, attempts = f"bytes={8 * 2**20}-{16 * 2**20 - 1}", Counter()
    faults = {"2": iter([503] * 5), second_range: iter([503, "cut", 429, 503])}
    storage = behind_proxy(fault)
    (tmp_path / "sent").write_bytes(LARGE)
    storage.upload("large", tmp_path / "sent")
    storage.download(storage.stat("large"), tmp_path / "received")
    assert (tmp_path / "received").read_bytes() == LARGE
    assert attempts.pop("2") == 6
    assert attempts.pop(second_range) == 5
    assert list(attempts.values()) == [1] * 4


def test_s3_gives_up_after_its_retries_and_leaves_no_file(behind_proxy, s3, tmp_path, waits):
    storage = behind_proxy(lambda r: 503 if r.command == "GET" else None, DOWNLOAD_RETRIES="2")
    storage.upload("small", b"small")
    with pytest.raises(StepError, match="GetObject"):
        storage.retry(lambda: storage.download(storage.stat("small"), tmp_path / "received"))
    assert waits == [1, 2]
    assert not list(tmp_path.iterdir())


def test_s3_never_mixes_two_versions_of_an_object(behind_proxy, s3, tmp_path):
    def overwrite(request):
        if request.command == "GET" and next(requests) == 0:
            s3.put(f"{tmp_path.name}/large", LARGE[::-1])

    requests, storage = count(), behind_proxy(overwrite)
    s3.put(f"{tmp_path.name}/large", LARGE)
    with pytest.raises(Conflict):
        storage.download(storage.stat("large"), tmp_path / "received")


def test_a_store_that_rejects_crc32_gets_md5(behind_proxy, tmp_path):
    def like_gcs(request):
        if any("checksum" in name.lower() for name in request.headers):
            return 400
        return 400 if request.command == "PUT" and not request.headers["Content-MD5"] else None

    storage = behind_proxy(like_gcs)
    storage.upload("small", b"small")
    storage.put_parts("parts", 5, lambda offset, size: b"parts")
    assert contents(storage) == {"small": b"small", "parts": b"parts"}
    insisting = behind_proxy(like_gcs, AWS_REQUEST_CHECKSUM_CALCULATION="when_supported")
    with pytest.raises(StepError, match="PutObject"):
        insisting.upload("small", b"small")


class TemporaryKeys(Handler):
    """Answers as STS and as the EKS Pod Identity agent."""

    def do_GET(self):
        keys = {"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET_KEY, "Token": ""}
        self.answer(200, json.dumps(keys | {"Expiration": "2099-01-01T00:00:00Z"}).encode())

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        result = f"{form['Action'][0]}Result"
        keys = f"<AccessKeyId>{KEY_ID}</AccessKeyId><SecretAccessKey>{SECRET_KEY}</SecretAccessKey>"
        keys += "<SessionToken/><Expiration>2099-01-01T00:00:00Z</Expiration>"
        self.answer(200, f"<R><{result}><Credentials>{keys}</Credentials></{result}></R>".encode())


@pytest.mark.parametrize("prefix", ["", "OWN_"])
@pytest.mark.parametrize("way", ["variables", "profile", "irsa", "pod-identity", "role"])
def test_awss_credential_chain(s3, stack, tmp_path, monkeypatch, way, prefix):
    server, role = stack.enter_context(serving(TemporaryKeys)), "arn:aws:iam::000000000000:role/a"
    (token := tmp_path / "token").write_text("a service account's token")
    (keys := tmp_path / "keys").write_text(
        f"[mine]\naws_access_key_id={KEY_ID}\naws_secret_access_key={SECRET_KEY}"
    )
    variables = {
        "variables": {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET_KEY},
        "profile": {"AWS_PROFILE": "mine", "AWS_SHARED_CREDENTIALS_FILE": keys},
        "irsa": {"AWS_ROLE_ARN": role, "AWS_WEB_IDENTITY_TOKEN_FILE": token},
        "pod-identity": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": server},
        "role": {"ROLE_ARN": role, "ACCESS_KEY_ID": "other", "SECRET_ACCESS_KEY": "other"},
    }[way] | {"AWS_ENDPOINT_URL_S3": s3.endpoint, "AWS_ENDPOINT_URL_STS": server}
    monkeypatch.setenv("AWS_ENDPOINT_URL", server)  # so that no request can leave this machine
    variables["AWS_REGION"] = "us-east-1"
    for name, value in variables.items():
        monkeypatch.setenv(prefix + name, str(value))
    before = dict(os.environ)
    with open_storage(f"s3://{BUCKET}", Credentials.from_environment(prefix)) as storage:
        assert storage.read("ready") == b"yes"
        assert os.environ == before


@pytest.mark.parametrize("uri", ["hf://org/name", "s3://bucket/a.json"])
def test_a_stores_own_proxy_and_ca_do_not_outlast_it(uri, stack, tmp_path, monkeypatch):
    (bundle, tls), tunnels = private_ca(tmp_path), []
    handler = Hub({"main": {"a.json": b"[]"}}).handler() if uri[0] == "h" else OneObject
    endpoint = stack.enter_context(serving(handler, tls))
    variables = {"HF_ENDPOINT": endpoint, "ENDPOINT": endpoint, "CURL_CA_BUNDLE": str(bundle)}
    proxy = stack.enter_context(serving(proxy_handler(tunnels)))
    variables |= {"https_proxy": proxy, "no_proxy": "elsewhere.invalid", "HF_TOKEN": "own-token"}
    before = dict(os.environ)
    with open_storage(uri, Credentials(variables)) as storage:
        assert [file.path for file in storage.snapshot(tmp_path).files] == ["a.json"]
        assert "own-token" not in os.environ.values()
    assert set(tunnels) == {endpoint.removeprefix("https://")}
    assert os.environ == before
