"""An Ollama server on the loopback interface, with its cloud features off."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from tests.support.commands import TOOLS, eventually, free_ports, run

OLLAMA = TOOLS / "ollama"


@dataclass(frozen=True)
class Ollama:
    home: Path
    port: int

    @property
    def env(self):
        return {
            "HOME": str(self.home),
            "OLLAMA_MODELS": str(self.home / "models"),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_NO_CLOUD": "1",
        }

    def create(self, name, directory):
        """Imports a directory of safetensors as a user does, with a Modelfile of one line."""
        # Ollama would take anything else for a name to pull.
        assert (Path(directory) / "config.json").is_file()
        (modelfile := self.home / "Modelfile").write_text(f"FROM {Path(directory).resolve()}\n")
        self.create_from(name, modelfile)

    def create_from(self, name, modelfile):
        source = modelfile.read_text().splitlines()[0].removeprefix("FROM ")
        assert (modelfile.parent / source).exists()
        run(OLLAMA, "create", name, "-f", modelfile, env=self.env, check=True)

    def chat(self, name, conversation, new_tokens=64, **fields):
        """The greedy reply: `["message"]["content"]`, `["done_reason"]`, and more."""
        options = {"temperature": 0, "num_predict": new_tokens, "num_ctx": 512, "num_thread": 1}
        body = {"model": name, "messages": conversation, "stream": False, "options": options}
        return self.call("chat", body | fields)

    def render(self, name, conversation, **fields):
        """The prompt that the model would be given."""
        body = {"model": name, "messages": conversation, "stream": False, **fields}
        body |= {"_debug_render_only": True, "options": {"num_ctx": 2048, "num_thread": 1}}
        return self.call("chat", body | {"truncate": False})["_debug_info"]["rendered_template"]

    def call(self, path, body=None):
        content = body and json.dumps(body).encode()
        request = Request(f"http://127.0.0.1:{self.port}/api/{path}", content)
        with build_opener(ProxyHandler({})).open(request, timeout=300) as reply:
            return json.load(reply)


@contextmanager
def ollama_server(home):
    """`home` takes the server's key, its models and its log, `server.log`."""
    assert OLLAMA.exists(), "Ollama is not installed; run make tools"
    home.mkdir(parents=True, exist_ok=True)
    ollama = Ollama(home, free_ports(1)[0])
    with (home / "server.log").open("w") as log:
        env = os.environ | ollama.env
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        server = subprocess.Popen([OLLAMA, "serve"], env=env, **options)

    def is_up():
        assert server.poll() is None, (home / "server.log").read_text()
        with suppress(OSError):
            return ollama.call("version")

    try:
        eventually(is_up)
        yield ollama
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # with the runners that it started
        server.wait()
