"""Which backend to use when the user has not said."""

import os
from pathlib import Path


def has_cluster() -> bool:
    if "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG"):
        return True
    files = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return any(Path(file).expanduser().is_file() for file in files if file)
