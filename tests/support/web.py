"""Stand-ins on loopback for the services that an initializer talks to."""

import contextlib
import hashlib
import json
import select
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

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


@dataclass
class Hub:
    """Serves the repository org/name, and answers as the Hub does."""

    revisions: dict = field(default_factory=dict)
    token: str | None = None
    outages: int = 0
    broken: set = field(default_factory=set)
    tokens_seen: set = field(default_factory=set)

    def handler(self):
        hub = self

        class HubHandler(Handler):
            def do_GET(self):
                self.answer(*hub.respond(urlsplit(self.path).path, self.headers))

            do_HEAD = do_GET

        return HubHandler

    def respond(self, path, headers):
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        self.tokens_seen.add(token)
        if self.outages:
            self.outages -= 1
            return (503,)
        if "/org/name" not in path:
            return 401, b"", {"X-Error-Code": "RepoNotFound"}
        if path.startswith("/api/"):
            revision = unquote(path.partition("/revision/")[2]) or "main"
            if revision not in self.revisions:
                return 404, b"", {"X-Error-Code": "RevisionNotFound"}
            self.files = self.revisions[revision]
            siblings = [{"rfilename": n, "size": len(body)} for n, body in self.files.items()]
            return 200, json.dumps({"id": "org/name", "sha": COMMIT, "siblings": siblings}).encode()
        if self.token and token != self.token:
            return 401, b"", {"X-Error-Code": "GatedRepo"}
        name = unquote(path.partition(f"/resolve/{COMMIT}/")[2])
        if name in self.broken:
            return (403,)
        body = self.files[name]
        return 200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}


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
