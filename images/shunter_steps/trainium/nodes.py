"""How the nodes' launchers agree, before torchrun has introduced them."""

import os
import socket
import time
from dataclasses import dataclass

from shunter_steps.core.step import StepError

_YES, _NO = b"y", b"n"


@dataclass(frozen=True)
class Nodes:
    rank: int
    links: list[socket.socket]
    """The first node has one to each of the others, and they have one to it."""

    @classmethod
    def meet(cls, seconds: float) -> "Nodes":
        """On torchrun's port, which is free again before any node is answered."""
        count, rank = int(os.environ.get("PET_NNODES", 1)), int(os.environ.get("PET_NODE_RANK", 0))
        if count == 1:
            return cls(rank, [])
        port, deadline = int(os.environ["PET_MASTER_PORT"]), time.monotonic() + seconds
        try:
            links = [_call(port, deadline)] if rank else _receive(port, count - 1, deadline)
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

    def all_say(self, yes: bool) -> bool:
        """Returns the same on every node, once each has called it."""
        if self.rank:
            self.links[0].sendall(_YES if yes else _NO)
            return _hear(self.links[0])
        verdict = all([yes, *map(_hear, self.links)])
        for link in self.links:
            link.sendall(_YES if verdict else _NO)
        return verdict

    def wait_for_all(self) -> None:
        self.all_say(True)


def _receive(port: int, count: int, deadline: float) -> list[socket.socket]:
    both = socket.has_dualstack_ipv6()
    family, links = socket.AF_INET6 if both else socket.AF_INET, list[socket.socket]()
    with socket.create_server(
        ("", port), family=family, backlog=count, dualstack_ipv6=both
    ) as door:
        while len(links) < count:
            door.settimeout(max(0.01, deadline - time.monotonic()))
            links.append(door.accept()[0])
    return links


def _call(port: int, deadline: float) -> socket.socket:
    while time.monotonic() < deadline:
        try:
            return socket.create_connection((os.environ["PET_MASTER_ADDR"], port), timeout=10)
        except OSError:  # the first node's pod, or its name, is not there yet
            time.sleep(0.2)
    raise TimeoutError


def _hear(link: socket.socket) -> bool:
    if not (word := link.recv(1)):
        raise StepError("Connection closed by peer: another node failed; see its log")
    return word == _YES
