"""A pod that waits on a job's claim, and runs Python there on request.

Its answers come by `exec`, since the kubelet would rotate a log of that size away.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import PurePosixPath

from shunter.api import names
from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.names import CLAIM_TOP
from shunter.api.trainjob import TrainJob
from shunter.backends.base import Backend, NotFound, StoredJob
from shunter.backends.kubernetes.backend import KubernetesBackend
from shunter.backends.kubernetes.helper_pod import errand, pod_on_claim
from shunter.backends.kubernetes.pod_exec import python_in
from shunter.planning.plan import helper_plan

_LIFE_SECONDS = 86_400
_CONTAINER = "reader"


@contextlib.contextmanager
def claim_reader(
    backend: Backend, job: StoredJob
) -> Iterator[tuple[Callable[[list[str]], Generator[bytes, None, None]], str]]:
    """Yields a way to run Python in the pod, and where the job's output is in there."""
    assert isinstance(backend, KubernetesBackend)
    api, claim = backend.api, job.status.claim
    assert claim
    if not api.find(backend.path("PersistentVolumeClaim", claim.name)):
        raise NotFound("", f'the claim "{claim.name}" of job "{job.name}" is gone')
    like = _template(backend, job)
    command = ["python", "-c", f"import time; time.sleep({_LIFE_SECONDS})"]
    pod = pod_on_claim(like["spec"], claim.name, _CONTAINER, command, read_only=True)
    pod["spec"]["terminationGracePeriodSeconds"] = 1
    # On a ReadWriteOnce claim, the labels and the affinity keep it beside the job's pods.
    pod["metadata"] = like.get("metadata", {})
    pod["spec"]["affinity"] = like["spec"].get("affinity")
    owner = {key: job.body["metadata"][key] for key in ("name", "uid")}
    owner |= {"apiVersion": names.API_VERSION, "kind": "TrainJob"}
    with errand(api, backend.path("Pod"), pod, *([] if job.is_deleted else [owner])) as path:
        folder = PurePosixPath(CLAIM_TOP, claim.folder or "", "output")
        yield partial(python_in, api, path, _CONTAINER), str(folder)


def _template(backend: KubernetesBackend, job: StoredJob) -> Manifest:
    """An initializer's image is small, and has been pulled. It gets the trainer's rights."""
    pods: dict[names.Role | None, Manifest] = {}
    with contextlib.suppress(InvalidInput):
        if runtime := backend.runtime_of(job):
            steps = helper_plan(parse(TrainJob, job.body), runtime).steps
            pods = {step.role: step.jobs[0]["spec"]["template"] for step in steps if step.jobs}
    trainer = pods.get(names.Role.TRAINER, {}).get("spec", {})
    rights = {key: trainer[key] for key in ("securityContext",) if key in trainer}
    for pod in pods.values():
        if names.INITIALIZER_MODULE in pod["spec"]["containers"][0].get("command", []):
            return {**pod, "spec": pod["spec"] | rights}
    # A bound volume may be reachable only from the trainer's tainted nodes.
    spec = backend.initializer_pod() | {"tolerations": trainer.get("tolerations")}
    if "runAsUser" in rights.get("securityContext", {}):
        spec |= rights
    return {"spec": spec}
