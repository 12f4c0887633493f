"""An empty etcd and API server on loopback, and what they have been asked to write."""

import contextlib
import os
import socket
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from shunter.kubeconfig import ClusterAccess
from shunter_operator.api_server import ApiServer

ROOT = Path(__file__).parents[3]
_TOOLS = ROOT / ".tools/bin"
_WRITES = ("POST", "PUT", "PATCH", "APPLY", "DELETE", "DELETECOLLECTION")
# The API server writes these by itself, and Leases too.
_HOUSEKEEPING = ("leases", "ipaddresses", "servicecidrs", "flowschemas", "endpoints")


@dataclass(frozen=True)
class ControlPlane:
    work: Path

    @property
    def kubeconfig(self) -> Path:
        return self.work / "admin.kubeconfig"

    def kubectl(self, *arguments: str | Path, text: str | None = None) -> str:
        flags = ["--kubeconfig", self.kubeconfig, "--cache-dir", self.work / "cache"]
        command: list[Any] = [_TOOLS / "kubectl", *flags, *arguments]
        done = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True)
        return done.stdout

    def connected(self) -> contextlib.aclosing[ApiServer]:
        return contextlib.aclosing(ApiServer(ClusterAccess.load(str(self.kubeconfig))))

    def install_definitions(self, *sources: str | Path) -> None:
        self.kubectl("create", *sources)
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")

    def writes(self) -> Counter[str]:
        """By resource, as the API server counts them: refused ones too."""
        lines = self.kubectl("get", "--raw", "/metrics").splitlines()
        requests = "\n".join(line for line in lines if line.startswith("apiserver_request_total"))
        counts: Counter[str] = Counter()
        for family in text_string_to_metric_families(requests):
            for _, labels, count, *_ in family.samples:
                if labels["verb"] in _WRITES and labels["resource"] not in _HOUSEKEEPING:
                    resource = f"{labels['resource']}/{labels['subresource']}".removesuffix("/")
                    counts[resource] += int(count)
        return counts

    def processes(self) -> list[psutil.Process]:
        files = (self.work / "control-plane").glob("*.pid")
        return [psutil.Process(int(file.read_text())) for file in files]


@contextlib.contextmanager
def empty_control_plane() -> Iterator[ControlPlane]:
    """It has no Job controller, as the driver plays that part."""
    script = ROOT / "hack/cluster/control-plane.sh"
    variables = os.environ | {"API_PORT": str(free_port(3)), "CONTROLLERS": "0", "NETNS": ""}
    with tempfile.TemporaryDirectory(prefix="shunter-") as work:
        try:
            subprocess.run([script, "up", work, _TOOLS], env=variables, check=True)
            yield ControlPlane(Path(work))
        finally:
            subprocess.run([script, "down", work, _TOOLS], env=variables, check=True)


def free_port(in_a_row: int = 1) -> int:
    """Below the range that outgoing connections use."""
    for first in range(23_000, 29_000, in_a_row):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + in_a_row):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise OSError("no port is free")
