"""Runs Shunter's operator, in a pod or against $KUBECONFIG."""

import argparse
import asyncio
import logging
import socket
import sys
from asyncio import sslproto

import kopf

from shunter.api.errors import BackendError
from shunter.kubeconfig import ClusterAccess
from shunter_operator import handlers  # noqa: F401 (importing it registers them)
from shunter_operator.api_server import API_FAILURES, ApiServer
from shunter_operator.controller import Controller
from shunter_operator.logs import FORMATS, configure_logging
from shunter_operator.progress.endpoint import add_progress_options

log = logging.getLogger(__name__)


def main() -> None:
    parser = argparse.ArgumentParser(prog="shunter-operator", description=__doc__)
    parser.add_argument(
        "--namespace",
        "-n",
        action="append",
        dest="namespaces",
        default=[],
        metavar="NAMESPACE",
        help="serve only this one; repeat it for several",
    )
    parser.add_argument("--lease-namespace", help="work only while holding a Lease there")
    parser.add_argument("--health-port", type=int, help="answer /healthz and /metrics")
    parser.add_argument("--liveness-port", type=int, help="answer /livez, with kopf's probes")
    parser.add_argument("--workers", type=int, default=16, help="jobs reconciled at once (16)")
    parser.add_argument("--log-format", choices=FORMATS, default="text", help="(text)")
    add_progress_options(parser)
    options = parser.parse_args()
    # asyncio gives each TLS connection a 256 KiB buffer, though a TLS record is at most 16 KiB.
    sslproto.SSLProtocol.max_size = 32 * 1024
    configure_logging(options.log_format)
    try:
        asyncio.run(_run(options))
    except (*API_FAILURES, BackendError) as error:
        problem = str(error) or repr(error)
        if options.log_format == "text":
            sys.exit(f"error: {problem}")
        log.error("%s", problem)
        sys.exit(1)


async def _run(options: argparse.Namespace) -> None:
    controller = Controller(ApiServer(ClusterAccess.load()), options)
    # In a pod, the hostname resolves to the pod's IP, whether IPv4 or IPv6.
    liveness = f"http://{socket.gethostname()}:{options.liveness_port}/livez"
    await kopf.operator(
        memo=kopf.Memo(controller=controller),
        standalone=True,  # kopf's peering is not a lock, so the controller holds a Lease instead
        identity="shunter-operator",  # type: ignore[arg-type]
        clusterwide=not options.namespaces,
        namespaces=options.namespaces,
        liveness_endpoint=liveness if options.liveness_port else None,
        stop_flag=controller.ended,
    )
    controller.raise_failure()
