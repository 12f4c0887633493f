"""A real S3 server on loopback."""

import json
import os
import subprocess
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.commands import TOOLS, eventually, free_ports
from tests.support.web import Handler

pytest_plugins = ["tests.support.downloads"]
KEY_ID, SECRET_KEY, BUCKET = "test-key-id", "test-secret-key", "training"


@dataclass
class S3Server:
    port: int

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def env(self):
        return {"ENDPOINT": self.endpoint, "ACCESS_KEY_ID": KEY_ID, "SECRET_ACCESS_KEY": SECRET_KEY}

    def __post_init__(self):
        self.client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET_KEY,
            region_name="us-east-1",
            config=Config(retries={"total_max_attempts": 1}),
        )

    def put(self, key, content):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=content)
        return f"s3://{BUCKET}/{key}"

    def put_folder(self, prefix, directory):
        for path in filter(lambda path: path.is_file(), directory.iterdir()):
            self.put(f"{prefix}/{path.name}", path.read_bytes())
        return f"s3://{BUCKET}/{prefix}"

    def read_folder(self, prefix):
        entries = self.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{prefix}/").get(
            "Contents", []
        )
        return {
            key.removeprefix(f"{prefix}/"): self.client.get_object(Bucket=BUCKET, Key=key)[
                "Body"
            ].read()
            for key in (entry["Key"] for entry in entries)
        }

    def is_ready(self):
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            return self.put("ready", b"yes")
        except (BotoCoreError, ClientError):
            return False


def faulty_proxy(server, fault):
    """Forwards to `server`. `fault(request)` may return a status to send instead, or "cut"."""

    class Proxy(Handler):
        def forward(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            if isinstance(outcome := fault(self), int):
                return self.answer(outcome, b"<Error><Code>Fault</Code></Error>")
            with closing(HTTPConnection("127.0.0.1", server.port)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                content = (answer := upstream.getresponse()).read()
            length = answer.headers["Content-Length"] or len(content)
            headers = {n: v for n, v in answer.getheaders() if n != "Transfer-Encoding"}
            content = content[: len(content) // 2] if outcome == "cut" else content
            return self.answer(answer.status, content, headers | {"Content-Length": length})

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    return Proxy


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    directory = tmp_path_factory.mktemp("s3")
    credentials = [{"accessKey": KEY_ID, "secretKey": SECRET_KEY}]
    identity = {
        "name": "test",
        "credentials": credentials,
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{grpc}"
        for part in ("s3", "master", "volume", "filer")
        for grpc in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        TOOLS / "weed",
        "server",
        "-s3",
        f"-dir={directory}",
        f"-s3.config={directory}/s3.json",
    ]
    command += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=32", "-master.electionTimeout=1s"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (directory / "weed.log").open("w") as log:
        # With the default of seven volumes, the first write waits 15 s for the other six.
        env = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        process = subprocess.Popen(command, cwd=directory, env=env, stdout=log, stderr=log)
    try:
        server = S3Server(ports["s3.port"])
        eventually(server.is_ready)
        yield server
    finally:
        process.kill()
        process.wait()
