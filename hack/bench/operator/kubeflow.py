"""Kubeflow Trainer and JobSet as processes on loopback, with their own CRDs and webhooks."""

import base64
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import trustme
import yaml

from hack.bench.operator.contenders import Processes, running
from hack.bench.operator.control_plane import ControlPlane, free_port
from shunter.api.base import Manifest

# Shunter has no limit on its requests, so the peer's is lifted too.
_COMMON = {
    "kind": "Configuration",
    "health": {"healthProbeBindAddress": "0"},
    "metrics": {"bindAddress": "0"},
    "leaderElection": {"leaderElect": False},
    "clientConnection": {"qps": 2000, "burst": 4000},
}
_TRAINER = {
    "apiVersion": "config.trainer.kubeflow.org/v1alpha1",
    "certManagement": {"enable": False},
    "controller": {"groupKindConcurrency": {"TrainJob.trainer.kubeflow.org": 5}},  # as shipped
}
_JOBSET = {
    "apiVersion": "config.jobset.x-k8s.io/v1alpha1",
    "internalCertManagement": {"enable": False},
}


@dataclass(frozen=True)
class Kubeflow:
    trainer: Path
    trainer_manifests: Path
    jobset: Path
    jobset_manifests: Path

    @contextlib.contextmanager
    def __call__(self, plane: ControlPlane) -> Iterator[Processes]:
        plane.install_definitions("-k", self.trainer_manifests / "base/crds")
        plane.install_definitions("-f", self.jobset_manifests / "components/crd/bases")
        ca = _certify(plane.work / "k8s-webhook-server/serving-certs")
        controllers = {
            "trainer": (self.trainer, _TRAINER, self.trainer_manifests / "base/webhook"),
            "jobset": (self.jobset, _JOBSET, self.jobset_manifests / "components/webhook"),
        }
        with contextlib.ExitStack() as stack:
            processes = []
            for port, name in enumerate(controllers, free_port(len(controllers))):
                binary, own, webhooks = controllers[name]
                hooks = _on_loopback(plane.kubectl("kustomize", webhooks), name, port, ca)
                plane.kubectl("create", "-f-", text=yaml.safe_dump_all(hooks))
                served = {"webhook": {"host": "127.0.0.1", "port": port}}
                config = plane.work / f"{name}.yaml"
                config.write_text(yaml.safe_dump(_COMMON | own | served))
                # It looks for its certificate under the temporary directory.
                variables = {"TMPDIR": str(plane.work)}
                process = running(plane, name, binary, f"--config={config}", variables=variables)
                processes.append(stack.enter_context(process))
            yield processes


def _certify(directory: Path) -> bytes:
    ca = trustme.CA()
    certificate = ca.issue_cert("127.0.0.1")
    directory.mkdir(parents=True)
    certificate.cert_chain_pems[0].write_to_path(directory / "tls.crt")
    certificate.private_key_pem.write_to_path(directory / "tls.key")
    return ca.cert_pem.bytes()


def _on_loopback(manifests: str, name: str, port: int, ca: bytes) -> Iterator[Manifest]:
    for manifest in yaml.safe_load_all(manifests):
        if manifest["kind"].endswith("WebhookConfiguration"):
            for hook in manifest["webhooks"]:
                hook["clientConfig"] = {
                    "url": f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}",
                    "caBundle": base64.b64encode(ca).decode(),
                }
            yield manifest | {"metadata": {"name": name}}
