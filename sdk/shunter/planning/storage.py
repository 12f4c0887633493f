"""What `plan` knows of the cluster's StorageClasses and of the namespace's PVCs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from shunter.api.base import Manifest

_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
# Network file systems. Any node reaches them, whatever the binding mode and the access mode.
_FILE_SYSTEMS = {
    "efs.csi.aws.com",
    "fsx.csi.aws.com",
    "fsx.openzfs.csi.aws.com",
    "file.csi.azure.com",
    "filestore.csi.storage.gke.io",
    "nfs.csi.k8s.io",
}


class KnownClaim(Protocol):
    """A PVC as the operator has observed it."""

    @property
    def bound(self) -> bool: ...

    @property
    def spec(self) -> Manifest: ...


@dataclass(frozen=True)
class BoundClaim:
    """A bound PVC, for callers that cannot observe the cluster."""

    bound: bool = True
    spec: Manifest = field(default_factory=dict)


class KnownClaims(Protocol):
    """The namespace's PVCs by name."""

    def get(self, name: str, /) -> KnownClaim | None: ...


@dataclass(frozen=True)
class Storage:
    """The cluster's StorageClasses and the namespace's PVCs, as far as they are known."""

    classes: Sequence[Manifest] = ()
    claims: KnownClaims = field(default_factory=dict[str, KnownClaim])

    def is_bound_by_first_pod(self, existing: KnownClaim | None, planned: Manifest | None) -> bool:
        """True if the PVC's first pod decides which nodes can mount it, or if that is unknown."""
        if existing and existing.bound:
            return False
        spec = existing.spec if existing else planned["spec"] if planned else None
        if spec is None or not (found := self._class(spec.get("storageClassName"))):
            return True
        waits = found.get("volumeBindingMode") == "WaitForFirstConsumer"
        return waits and found["provisioner"] not in _FILE_SYSTEMS

    def _class(self, name: str | None) -> Manifest | None:
        """Return the named StorageClass, or the newest default one, as Kubernetes does."""

        def matches(metadata: Manifest) -> bool:
            if name is None:
                return bool(metadata.get("annotations", {}).get(_DEFAULT_CLASS) == "true")
            return bool(metadata["name"] == name)

        found = (each for each in self.classes if matches(each["metadata"]))
        return max(found, key=lambda c: c["metadata"].get("creationTimestamp", ""), default=None)
