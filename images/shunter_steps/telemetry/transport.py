"""Whether NCCL uses the EFA interfaces that a job asked for. Its fallback to TCP is silent."""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path

from shunter.api.names import EFA_VARIABLE
from shunter_steps.core.step import log

_NETWORK = re.compile(r"NCCL INFO Using network (.+)")
_PROVIDER = re.compile(r"NET/OFI Selected provider is (\w+)", re.IGNORECASE)
_COMPLAINT = re.compile(r"NCCL WARN (NET/OFI .+)")
_LOG_BYTES = 2**24


def nccl_transport() -> dict[str, str]:
    """For summary.json. NCCL must have sent something already."""
    if not os.environ.get(EFA_VARIABLE):
        return {}
    text = _own_log()
    transport = _named_in(text) or ("unknown" if _may_have_libfabric() else "tcp")
    if transport == "tcp":
        complaint = _COMPLAINT.search(text)
        log.warning(
            "Warning: NCCL fell back to TCP on rank %s, though the job asked for EFA%s. Check that "
            "the image has libfabric and aws-ofi-nccl, that NCCL_NET and NCCL_NET_PLUGIN choose "
            "nothing else, and that /dev/infiniband is not mounted from the host",
            os.environ.get("RANK", "0"),
            f" ({complaint[1].strip()})" if complaint else "",
        )
    return {"nccl_transport": transport}


def _named_in(text: str) -> str | None:
    if not (networks := [name.strip().lower() for name in _NETWORK.findall(text)]):
        return None
    if "socket" in networks:
        return "tcp"
    # libfabric has providers of its own that run over TCP.
    provider = found[1].lower() if (found := _PROVIDER.search(text)) else networks[-1]
    return "tcp" if provider in ("tcp", "sockets") else provider


def _own_log() -> str:
    name = os.environ.get("NCCL_DEBUG_FILE", os.devnull)
    name = name.replace("%p", str(os.getpid())).replace("%h", socket.gethostname().split(".")[0])
    with suppress(OSError):
        if (path := Path(name)).is_file():
            with path.open(encoding="utf-8", errors="replace") as file:
                return file.read(_LOG_BYTES)
    return ""


def _may_have_libfabric() -> bool:
    """Without NCCL's log, this much is sure: a process that has not loaded it cannot use EFA."""
    with suppress(OSError):
        return b"libfabric" in Path("/proc/self/maps").read_bytes()
    return True
