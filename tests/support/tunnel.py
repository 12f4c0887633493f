"""A proxy on loopback that speaks HTTP CONNECT and SOCKS5, and leads to one port of loopback."""

import base64
import contextlib
import select
import socket
import socketserver
import threading

USER, PASSWORD = "team", "pass:word/1"
LOGIN = "team:pass%3Aword%2F1"


class Tunnel(socketserver.ThreadingTCPServer):
    """Whatever host is asked for, it connects to `port`. It wants USER and PASSWORD."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.asked_for, self.is_open = port, [], True

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_open = False
        self.shutdown()
        self.server_close()

    def url(self, scheme="http", login=LOGIN):
        return f"{scheme}://{login}@127.0.0.1:{self.server_address[1]}"


class _Handler(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        with contextlib.suppress(OSError, ValueError):
            greet = self._socks if self.rfile.read(1) == b"\x05" else self._connect
            if self.server.is_open and (target := greet()):
                self.server.asked_for.append(target)
                self._relay()

    def _connect(self):
        target = self.rfile.readline().split()[1].decode()
        headers = b"".join(iter(self.rfile.readline, b"\r\n"))
        if base64.b64encode(f"{USER}:{PASSWORD}".encode()) not in headers:
            self.wfile.write(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
            return None
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return target

    def _socks(self):
        self._field()
        self.wfile.write(b"\x05\x02")
        self.rfile.read(1)
        known = (self._field().decode(), self._field().decode()) == (USER, PASSWORD)
        self.wfile.write(b"\x01\x00" if known else b"\x01\x01")
        if not known or self.rfile.read(4)[3] != 3:  # the name must be left to the proxy
            return None
        target = f"{self._field().decode()}:{int.from_bytes(self.rfile.read(2))}"
        self.wfile.write(b"\x05\x00\x00\x01" + bytes(6))
        return target

    def _field(self):
        return self.rfile.read(self.rfile.read(1)[0])

    def _relay(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as server:
            peers = {self.request: server, server: self.request}
            while self.server.is_open:
                for ready in select.select(peers, [], [], 0.1)[0]:
                    if not (data := ready.recv(2**16)):
                        return
                    peers[ready].sendall(data)
