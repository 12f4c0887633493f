"""The backends by name, and the choice of a default."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shunter.backends.base import Backend

# Each module has a function `connect`. They load on demand, as `kubernetes` takes half a second.
BACKENDS = {
    "cluster": "shunter.backends.kubernetes.backend",
    "local": "shunter.backends.local.backend",
}


def open_backend(name: str, **options: object) -> "Backend":
    backend: Backend = import_module(BACKENDS[name]).connect(**options)
    return backend


def has_cluster() -> bool:
    """True if a kubeconfig exists, or if this process runs in a pod."""
    if "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG"):
        return True
    files = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return any(Path(file).expanduser().is_file() for file in files if file)
