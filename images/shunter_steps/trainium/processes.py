"""The launcher's process control: forwarding SIGTERM, and agreeing with the other nodes."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import psutil

from shunter_steps.core.step import StepError

STOPPED = 128 + signal.SIGTERM
_SHELLS = ("sh", "bash", "dash")


def run_command(
    command: Sequence[str], environment: Mapping[str, str] | None = None, *, saves: bool = True
) -> int:
    """Run a command and return its exit code as a shell would, but never 0 after SIGTERM.

    Unless the command `saves` a checkpoint on SIGTERM, all of its processes get the signal.
    """
    stopping: list[psutil.Process] = []
    sigterm = threading.Event()
    before = signal.signal(signal.SIGTERM, lambda *_: sigterm.set())
    try:
        child = subprocess.Popen(command, env=environment)
        while child.poll() is None and not sigterm.is_set():
            time.sleep(0.05)
        if child.returncode is None:
            stopping = _stop(psutil.Process(child.pid), saves)
        code = child.wait()
        # A shell dies at once, and the container would end under the script that it started.
        while any(map(_is_running, stopping)):
            time.sleep(0.05)
    except FileNotFoundError:
        raise StepError(f"the image has no {command[0]}; correct spec.trainer.command") from None
    finally:
        signal.signal(signal.SIGTERM, before)
    return 128 - code if code < 0 else code or STOPPED * sigterm.is_set()


def _stop(root: psutil.Process, saves: bool) -> list[psutil.Process]:
    """Send SIGTERM, and return the processes to wait for."""
    targets = list(_signal_targets(root)) if saves else [root, *root.children(recursive=True)]
    for process in targets:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    return targets


def _signal_targets(process: psutil.Process) -> Iterator[psutil.Process]:
    """The processes to signal. A shell would not forward it, and torchrun waits only 30 s."""
    with contextlib.suppress(psutil.Error):
        children = process.children()
        if workers := list(filter(_is_a_worker, children)):
            yield from workers
            return
        yield process
        if process.name() in _SHELLS:
            for child in children:
                yield from _signal_targets(child)


def _is_a_worker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "TORCHELASTIC_RUN_ID" in process.environ()
    return False


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


_YES, _NO = b"y", b"n"


@dataclass(frozen=True)
class Nodes:
    """The connections among the nodes' launchers, before torchrun has started."""

    rank: int
    links: list[socket.socket]
    """The first node has one to each of the others, and they have one to it."""

    @classmethod
    def meet(cls, seconds: float) -> "Nodes":
        """Connect on torchrun's port, which is free again before any node gets an answer."""
        count, rank = int(os.environ.get("PET_NNODES", 1)), int(os.environ.get("PET_NODE_RANK", 0))
        if count == 1:
            return cls(rank, [])
        port, deadline = int(os.environ["PET_MASTER_PORT"]), time.monotonic() + seconds
        try:
            links = [_connect(port, deadline)] if rank else _accept(port, count - 1, deadline)
        except TimeoutError:
            problem = f"the {count} nodes did not meet on port {port} within {seconds:.0f} s"
            fix = "check that all are running and can reach each other"
            raise StepError(f"{problem}; {fix}") from None
        for link in links:
            link.settimeout(None)
            # A link is idle while the graphs compile, and a VPC forgets it after six minutes.
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if hasattr(socket, "TCP_KEEPIDLE"):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        return cls(rank, links)

    def all_agree(self, yes: bool) -> bool:
        """True on every node if all passed True. A collective."""
        if self.rank:
            self.links[0].sendall(_YES if yes else _NO)
            return _read_vote(self.links[0])
        result = all([yes, *map(_read_vote, self.links)])
        for link in self.links:
            link.sendall(_YES if result else _NO)
        return result

    def wait_for_all(self) -> None:
        self.all_agree(True)


def _accept(port: int, count: int, deadline: float) -> list[socket.socket]:
    both = socket.has_dualstack_ipv6()
    family, links = socket.AF_INET6 if both else socket.AF_INET, list[socket.socket]()
    with socket.create_server(
        ("", port), family=family, backlog=count, dualstack_ipv6=both
    ) as server:
        while len(links) < count:
            server.settimeout(max(0.01, deadline - time.monotonic()))
            links.append(server.accept()[0])
    return links


def _connect(port: int, deadline: float) -> socket.socket:
    while time.monotonic() < deadline:
        try:
            return socket.create_connection((os.environ["PET_MASTER_ADDR"], port), timeout=10)
        except OSError:  # the first node's pod, or its name, is not there yet
            time.sleep(0.2)
    raise TimeoutError


def _read_vote(link: socket.socket) -> bool:
    if not (word := link.recv(1)):
        raise StepError("Connection closed by peer: another node failed; see its log")
    return word == _YES
