"""A pod that the client runs itself, to reach what is on a claim."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from shunter.api.base import Manifest
from shunter.api.names import CLAIM_TOP, JOBSET_PREFIX, TRAINJOB_LABEL
from shunter.backends.base import BackendError
from shunter.backends.kubernetes.connection import Connection
from shunter.backends.kubernetes.pod_logs import pod_log
from shunter.protocol import cache

_START_SECONDS = 300


def run_errand(
    api: Connection, pods_path: str, template: Manifest, container: str
) -> Iterator[str]:
    """Yields the pod's log."""
    with errand(api, pods_path, template) as path:
        yield from pod_log(api, path, container, follow=True)
        if api.request("GET", path)["status"]["phase"] != "Succeeded":
            raise BackendError(f"{container} failed")


@contextlib.contextmanager
def errand(api: Connection, pods_path: str, template: Manifest, *owners: Manifest) -> Iterator[str]:
    """Yields the started pod's path. It has none of a job's labels, so no operator sees it."""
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
        "metadata": {"generateName": "shunter-errand-", "ownerReferences": list(owners), **own},
        "spec": template["spec"] | {"restartPolicy": "Never"},
    }
    path = f"{pods_path}/{api.request('POST', pods_path, body)['metadata']['name']}"
    try:
        _wait_for_start(api, path)
        yield path
    finally:
        with contextlib.suppress(BackendError):
            api.request("DELETE", path)


def holdings_pod(initializer: Manifest, claim: str, remove: Sequence[str]) -> Manifest:
    names = (name.replace("$", "$$") for name in remove)
    command = ["python", "-m", cache.__name__, CLAIM_TOP, *names]
    return pod_on_claim(initializer, claim, "cache", command, read_only=False)


def pod_on_claim(
    initializer: Manifest, claim: str, name: str, command: list[str], *, read_only: bool
) -> Manifest:
    """With the image and the rights of a runtime's initializer, which made the files."""
    kept = (
        "securityContext",
        "imagePullSecrets",
        "serviceAccountName",
        "nodeSelector",
        "tolerations",
    )
    main = initializer["containers"][0]
    container = {
        key: main[key] for key in ("image", "securityContext", "resources") if key in main
    } | {
        "name": name,
        "command": command,
        "volumeMounts": [{"name": "claim", "mountPath": CLAIM_TOP, "readOnly": read_only}],
    }
    volumes = [{"name": "claim", "persistentVolumeClaim": {"claimName": claim}}]
    spec = {key: initializer[key] for key in kept if key in initializer}
    return {"spec": spec | {"containers": [container], "volumes": volumes}}


def _wait_for_start(api: Connection, path: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while (status := api.request("GET", path)["status"])["phase"] == "Pending":
        if time.monotonic() > deadline:
            waits = (c["state"].get("waiting", {}) for c in status.get("containerStatuses", []))
            causes = (cause.get("message") for cause in [*waits, *status.get("conditions", [])])
            raise BackendError(
                f"the pod did not start: {next(filter(None, causes), 'it is pending')}"
            )
        time.sleep(0.5)
