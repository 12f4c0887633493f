"""Helper pods, which the client runs itself to read or change a PVC."""

import contextlib
import inspect
import time
from collections.abc import Iterator, Sequence

from shunter.api.base import Manifest
from shunter.api.errors import BackendError
from shunter.api.names import INITIALIZER_MODULE, JOBSET_PREFIX, PVC_ROOT, TRAINJOB_LABEL
from shunter.api.runtime import Runtime
from shunter.backends.kubernetes.connection import Connection, NamespacedApi
from shunter.backends.kubernetes.streams import pod_log
from shunter.protocol import cache

_START_SECONDS = 300


def run_helper_pod(api: NamespacedApi, template: Manifest, container: str) -> Iterator[str]:
    """Run a helper pod to its end, and yield its log. Raise if it fails."""
    with running_helper_pod(api.connection, api.path("Pod"), template) as path:
        yield from pod_log(api.connection, path, container, follow=True)
        if api.connection.request("GET", path)["status"]["phase"] != "Succeeded":
            raise BackendError(f"{container} failed")


@contextlib.contextmanager
def running_helper_pod(
    api: Connection, pods_path: str, template: Manifest, *owners: Manifest
) -> Iterator[str]:
    """Start a helper pod, yield its API path, and delete it afterwards.

    The job's labels are removed, so that the operator ignores the pod.
    """
    metadata = template.get("metadata", {})
    own = {
        field: {
            key: value
            for key, value in metadata.get(field, {}).items()
            if key != TRAINJOB_LABEL and not key.startswith(JOBSET_PREFIX)
        }
        for field in ("labels", "annotations")
    }
    body = {
        "metadata": {"generateName": "shunter-helper-", "ownerReferences": list(owners), **own},
        "spec": template["spec"] | {"restartPolicy": "Never"},
    }
    path = f"{pods_path}/{api.request('POST', pods_path, body)['metadata']['name']}"
    try:
        _wait_for_start(api, path)
        yield path
    finally:
        with contextlib.suppress(BackendError):
            api.request("DELETE", path)


def cache_pod(initializer: Manifest, pvc: str, remove: Sequence[str]) -> Manifest:
    """Return a pod that lists or removes cache entries. It works with any release's image."""
    words = ["python", "-Ic", inspect.getsource(cache), PVC_ROOT, *remove]
    command = [word.replace("$", "$$") for word in words]  # Kubernetes would expand $(NAME)
    return pod_on_pvc(initializer, pvc, "cache", command, read_only=False)


def initializer_pod(runtimes: Sequence[Runtime]) -> Manifest:
    """Return the spec of the first pod that runs Shunter's initializer."""
    for runtime in runtimes:
        for step in runtime.spec.template.spec.replicated_jobs:
            if is_initializer(pod := step.template.spec.template.spec.manifest()):
                return pod
    raise BackendError("no runtime has Shunter's initializer; install Shunter's runtimes")


def is_initializer(pod: Manifest) -> bool:
    return INITIALIZER_MODULE in pod["containers"][0].get("command", [])


def pod_on_pvc(
    initializer: Manifest, pvc: str, name: str, command: list[str], *, read_only: bool
) -> Manifest:
    """Return a pod that mounts the PVC, with the initializer's image and security context."""
    kept = (
        "securityContext",
        "imagePullSecrets",
        "serviceAccountName",
        "nodeSelector",
        "tolerations",
    )
    main = initializer["containers"][0]
    container = {key: main[key] for key in ("image", "securityContext", "resources") if key in main}
    mount = {"name": "claim", "mountPath": PVC_ROOT, "readOnly": read_only}
    container |= {"name": name, "command": command, "volumeMounts": [mount]}
    volumes = [{"name": "claim", "persistentVolumeClaim": {"claimName": pvc}}]
    spec = {key: initializer[key] for key in kept if key in initializer}
    return {"spec": spec | {"containers": [container], "volumes": volumes}}


def _wait_for_start(api: Connection, path: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while (status := api.request("GET", path)["status"])["phase"] == "Pending":
        if time.monotonic() > deadline:
            waits = (c["state"].get("waiting", {}) for c in status.get("containerStatuses", []))
            causes = (cause.get("message") for cause in [*waits, *status.get("conditions", [])])
            cause = next(filter(None, causes), "it is pending")
            raise BackendError(f"the pod did not start: {cause}")
        time.sleep(0.5)
