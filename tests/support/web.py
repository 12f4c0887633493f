"""Loopback servers that stand in for the Hub and for a proxy."""

import base64
import contextlib
import hashlib
import json
import select
import socket
import ssl
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import trustme

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, code, body=b"", headers=None):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextlib.contextmanager
def serving(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        server.shutdown()


def part_of(body, span):
    first, last = map(int, span.removeprefix("bytes=").split("-"))
    return body[first : last + 1]


class OneObject(Handler):
    """An S3 server whose every key holds `body`."""

    body = b"[]"

    def do_GET(self):
        self.answer(200, self.body, {"ETag": '"e"'})

    do_HEAD = do_GET


def private_ca(directory):
    """Return a new CA's bundle, and a server's TLS context with a certificate that it signed."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(directory / "ca.pem")
    return directory / "ca.pem", tls


@dataclass
class Hub:
    """Serves the repository org/name, and answers as the Hub does."""

    revisions: dict = field(default_factory=dict)
    token: str | None = None
    outages: int = 0
    outage: tuple = (503,)
    """The answer to each of the next `outages` requests."""
    broken: set = field(default_factory=set)
    tokens_seen: set = field(default_factory=set)
    bytes_sent: int = 0
    fetched: list = field(default_factory=list)

    def handler(self):
        hub = self

        class HubHandler(Handler):
            def do_GET(self):
                if self.command == "GET" and "/resolve/" in self.path:
                    hub.fetched.append(self.path.rpartition("/")[2])
                self.answer(*hub.respond(urlsplit(self.path).path, self.headers))

            do_HEAD = do_GET

            def do_POST(self):
                form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
                kinds = (
                    (path, "file" if path in hub.files else "directory") for path in form["paths"]
                )
                self.answer(200, json.dumps([hub.entry(*kind) for kind in kinds]).encode())

        return HubHandler

    def entry(self, path, kind="file"):
        body = self.files.get(path, b"")
        return {
            "type": kind,
            "path": path,
            "size": len(body),
            "oid": hashlib.sha1(body).hexdigest(),
        }

    def respond(self, path, headers):
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        self.tokens_seen.add(token)
        if self.outages:
            self.outages -= 1
            return self.outage
        if "/org/name" not in path:
            return 401, b"", {"X-Error-Code": "RepoNotFound"}
        if directory := unquote(path.partition(f"/tree/{COMMIT}/")[2]):
            return 200, json.dumps(
                [self.entry(n) for n in self.files if n.startswith(f"{directory}/")]
            ).encode()
        if path.startswith("/api/"):
            revision = unquote(path.partition("/revision/")[2]) or "main"
            if revision not in self.revisions:
                return 404, b"", {"X-Error-Code": "RevisionNotFound"}
            self.files = self.revisions[revision]
            siblings = [
                {"rfilename": n, "size": len(body), "blobId": hashlib.sha1(body).hexdigest()}
                for n, body in self.files.items()
            ][:1000]
            return 200, json.dumps({"id": "org/name", "sha": COMMIT, "siblings": siblings}).encode()
        if self.token and token != self.token:
            return 401, b"", {"X-Error-Code": "GatedRepo"}
        name = unquote(path.partition(f"/resolve/{COMMIT}/")[2])
        if name in self.broken:
            return (403,)
        body = self.files[name]
        if span := headers.get("Range"):
            self.bytes_sent += len(part := part_of(body, span))
            return 206, part
        return 200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}


@dataclass
class WritableHub:
    """Takes the repository org/new. It asks for each file inline, as the Hub does small ones."""

    token: str = "may-write"
    private: bool | None = None
    files: dict = field(default_factory=dict)
    lost_commits: int = 0
    as_lfs: str | None = None
    """A file to ask for by LFS, whose storage then always fails."""
    commits: int = 0

    @property
    def head(self):
        return f"{self.commits:040x}"

    def handler(self):
        hub = self

        class UploadHandler(Handler):
            def do_GET(self):
                url = urlsplit(self.path)
                recursive = "recursive=true" in url.query.lower()
                self.answer(*hub.read(unquote(url.path), recursive, self.headers["Range"]))

            do_HEAD = do_GET

            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.headers["Authorization"] != f"Bearer {hub.token}":
                    return self.answer(403)
                code, answer = hub.write(self.path, body, self.headers["Host"])
                return self.answer(code, json.dumps(answer).encode())

            def do_PUT(self):
                self.rfile.read(int(self.headers["Content-Length"]))
                self.answer(507)  # an error that the client does not itself wait out

        return UploadHandler

    def read(self, path, recursive, span):
        if self.private is None:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        if "/tree/" in path:
            return self.tree(path.partition("/tree/")[2].partition("/")[2], recursive)
        if path.startswith("/api/"):
            siblings = [
                {"rfilename": name, "size": len(body), "blobId": hashlib.sha1(body).hexdigest()}
                for name, body in self.files.items()
            ]
            return 200, json.dumps(
                {"id": "org/new", "sha": self.head, "siblings": siblings}
            ).encode()
        if (body := self.files.get(path.split("/", 5)[5])) is None:
            return 404, b"", {"X-Error-Code": "EntryNotFound"}
        if span:
            return 206, part_of(body, span)
        return 200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}

    def tree(self, directory, recursive):
        """Weights are listed with their hash, as files in LFS are."""
        if directory and not any(name.startswith(f"{directory}/") for name in self.files):
            return 404, b"", {"X-Error-Code": "EntryNotFound"}
        entries = []
        for name, body in list(self.files.items()):
            entry = {"type": "file", "path": name, "size": len(body), "oid": "a"}
            lfs = {"size": len(body), "oid": hashlib.sha256(body).hexdigest(), "pointerSize": 1}
            is_below = recursive and (not directory or name.startswith(f"{directory}/"))
            if is_below or name.rpartition("/")[0] == directory:
                entries.append(entry | ({"lfs": lfs} if name.endswith(".safetensors") else {}))
        return 200, json.dumps(entries).encode()

    def write(self, path, body, host):
        if path.endswith("/repos/create"):
            request = json.loads(body)
            self.private = request.get("private") or request.get("visibility") == "private"
            return 200, {"url": "org/new"}
        if "/preupload/" in path:
            inline = {"uploadMode": "regular", "shouldIgnore": False}
            files = [file | inline for file in json.loads(body)["files"]]
            lfs = {"uploadMode": "lfs"}
            return 200, {"files": [f | lfs if f["path"] == self.as_lfs else f for f in files]}
        if path.endswith("/objects/batch"):
            upload = {"actions": {"upload": {"href": f"http://{host}/storage"}}}
            return 200, {"objects": [entry | upload for entry in json.loads(body)["objects"]]}
        if "/commit/" not in path:
            return 200, {}
        if b"config.json" in body and self.lost_commits:
            self.lost_commits -= 1
            return 503, {}
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "header":
                if line["value"].get("parentCommit", self.head) != self.head:
                    return 412, {"error": "A commit has happened since."}
                self.commits += 1
            elif line["key"] == "file":
                self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.files[line["value"]["path"]]
        return 200, {"commitUrl": f"org/new/commit/{COMMIT}", "commitOid": COMMIT}


def proxy_handler(tunnels):
    """Tunnels to loopback only, and notes each target in `tunnels`."""

    class Proxy(Handler):
        def do_CONNECT(self):
            tunnels.append(self.path)
            port = int(self.path.rpartition(":")[2])
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                relay(self.connection, upstream)

    return Proxy


def relay(one, other):
    with contextlib.suppress(OSError):
        while True:
            for source in select.select([one, other], [], [])[0]:
                if not (data := source.recv(65536)):
                    return
                (other if source is one else one).sendall(data)
