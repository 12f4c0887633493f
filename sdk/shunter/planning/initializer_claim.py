"""Which PVC serves as the `initializer` volume."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shunter.api.annotations import KEEP_CLAIM, Annotations
from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.api.names import INITIALIZER_VOLUME
from shunter.api.status import ClaimChoice
from shunter.api.trainjob import TrainJob
from shunter.planning.children import child
from shunter.planning.claim_templates import DeclaredClaim
from shunter.planning.merge import merge_into

SHARED = "ReadWriteMany"
# A later job of the same name gets a directory on such a PVC.
KEPT_LABEL = "shunter/kept"
# Such a PVC holds one job's work, and a later job of the same name gets another.
RETAINED_LABEL = "shunter/retained"
_DEFAULT_SPEC = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "20Gi"}}}


@dataclass(frozen=True)
class ExistingClaim:
    access_modes: Sequence[str]
    labels: Mapping[str, str]


class MissingClaim(LookupError):
    """`shunter/claim` names a claim that does not exist yet."""


def own_claim_name(job_name: str) -> str:
    return f"{INITIALIZER_VOLUME}-{job_name}"


def candidate_names(job_name: str, annotations: Annotations) -> list[str]:
    if annotations.claim:
        return [annotations.claim]
    return [own_claim_name(job_name), INITIALIZER_VOLUME]


def choose_claim(
    job: TrainJob,
    annotations: Annotations,
    declared: DeclaredClaim | None,
    nodes: int,
    existing: Mapping[str, ExistingClaim],
) -> ClaimChoice:
    candidates = candidate_names(job.name, annotations)
    own = own_claim_name(job.name)
    is_taken = not annotations.claim and own in existing and _is_retained(existing[own])
    name = next((n for n in candidates if n in existing and not (is_taken and n == own)), None)
    if name is None and annotations.claim:
        raise MissingClaim(annotations.claim)
    if name is None:
        modes = declared.template["spec"].get("accessModes", []) if declared else []
        single_node = nodes == 1 and SHARED not in modes
        is_the_jobs = KEEP_CLAIM in (job.metadata.annotations or {})  # which may yet change
        return ClaimChoice(
            name=f"{own}-{job.metadata.uid[:8]}" if is_taken else own,
            created=True,
            single_node=single_node,
            keep=None if is_the_jobs else annotations.keep_claim,
        )

    claim = existing[name]
    if nodes > 1 and SHARED not in claim.access_modes:
        raise InvalidInput(
            "spec.trainer.numNodes",
            f'{nodes} nodes need a {SHARED} claim, but "{name}" is not one; use 1 node, '
            "or name another claim in the annotation shunter/claim",
        )
    # A claim made for this name is the job's alone, unless it holds an earlier job's results.
    alone = name == own and not {KEPT_LABEL, RETAINED_LABEL} & claim.labels.keys()
    return ClaimChoice(
        name=name,
        folder=None if alone else f"{job.name}-{job.metadata.uid}",
        single_node=SHARED not in claim.access_modes,
    )


def _is_retained(claim: ExistingClaim) -> bool:
    return RETAINED_LABEL in claim.labels and KEPT_LABEL not in claim.labels


def initializer_claim(
    job: TrainJob,
    choice: ClaimChoice,
    annotations: Annotations,
    declared: DeclaredClaim | None,
) -> Manifest:
    template = declared.template if declared else {}
    spec: Manifest = {}
    merge_into(spec, _DEFAULT_SPEC)
    merge_into(spec, template.get("spec", {}))
    if not choice.single_node and SHARED not in spec["accessModes"]:
        spec["accessModes"] = [SHARED]
    if annotations.storage_class is not None:
        spec["storageClassName"] = annotations.storage_class
    if annotations.storage_size:
        spec["resources"]["requests"]["storage"] = annotations.storage_size
    retained = bool(declared and declared.retained)
    keep = retained if annotations.keep_claim is None else annotations.keep_claim
    metadata = template.get("metadata")
    claim = child(job, "v1", "PersistentVolumeClaim", choice.name, metadata, owned=not keep)
    if annotations.keep_claim:
        claim["metadata"]["labels"][KEPT_LABEL] = "true"
    return claim | {"spec": spec}
