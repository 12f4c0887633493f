"""Chooses or creates a job's PVCs: the `initializer` volume, and `volumeClaimPolicies`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from shunter.api.annotations import KEEP_CLAIM, Annotations
from shunter.api.base import ByName, Manifest
from shunter.api.errors import InvalidInput
from shunter.api.names import INITIALIZER_VOLUME
from shunter.api.runtime import RetentionPolicy
from shunter.api.status import PvcChoice
from shunter.api.trainjob import TrainJob
from shunter.planning.draft import JobDraft, StepDraft, copy_json, merge_into, pvc_of, runtime_field
from shunter.planning.jobs import child

SHARED = "ReadWriteMany"
# On a PVC that shunter/keep-claim kept. A later job of the same name gets a directory on it.
KEPT_LABEL = "shunter/kept"
# On a PVC that holds a deleted job's work. A later job of the same name gets a new PVC.
RETAINED_LABEL = "shunter/retained"
_DEFAULT_SPEC = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "20Gi"}}}
DEFAULT_CLASS = ("storageclass.kubernetes.io/is-default-class", "true")
# Network file systems. Any node reaches them, whatever the binding mode and the access mode.
FILE_SYSTEMS = {
    "efs.csi.aws.com",
    "fsx.csi.aws.com",
    "fsx.openzfs.csi.aws.com",
    "file.csi.azure.com",
    "filestore.csi.storage.gke.io",
    "nfs.csi.k8s.io",
}


@dataclass(frozen=True)
class PvcTemplate:
    """A PVC template from the runtime's `volumeClaimPolicies`."""

    template: Manifest
    retained: bool

    def manifest(self, job: TrainJob) -> Manifest:
        metadata = self.template["metadata"]
        name = f"{metadata['name']}-{job.name}"
        pvc = child(job, "v1", "PersistentVolumeClaim", name, metadata, owned=not self.retained)
        return pvc | {"spec": self.template["spec"]}


def pvc_templates(draft: JobDraft) -> dict[str, PvcTemplate]:
    """Check and return the templates by name. Call it before patches replace their volumes."""
    field = runtime_field(draft.runtime, "volumeClaimPolicies")
    mounted = {step: {mount["name"] for mount in step.mounts()} for step in draft.steps}
    volumes = {step: step.volumes for step in draft.steps}
    templates: dict[str, PvcTemplate] = {}
    for policy in draft.jobset.volume_claim_policies or []:
        retention = policy.retention_policy or RetentionPolicy()
        for template in (template.manifest() for template in policy.templates or []):
            if (name := template["metadata"]["name"]) in templates:
                raise InvalidInput(field, f'"{name}" is listed twice; keep one')
            templates[name] = PvcTemplate(template, retention.when_deleted == "Retain")
            if "namespace" in template["metadata"]:
                raise InvalidInput(field, f'"{name}" names a namespace; remove it')
            if not (users := [step for step in draft.steps if name in mounted[step]]):
                raise InvalidInput(field, f'no container mounts "{name}"; mount it or remove it')
            for step in (step for step in users if name in volumes[step]):
                raise InvalidInput(field, f'step "{step.name}" has a volume "{name}" too; keep one')
    return templates


def attach_volumes(job: TrainJob, step: StepDraft, declared: Collection[str]) -> None:
    """Add a volume for each PVC template that the step mounts by name."""
    volumes = step.volumes
    for name in dict.fromkeys(mount["name"] for mount in step.mounts()):
        if name in volumes:
            continue
        if name not in declared:
            problem = f'"{name}" is mounted but not among its volumes; add it there'
            raise InvalidInput(f'step "{step.name}" volumeMounts', problem)
        # `mount_pvcs` replaces the initializer's claimName once the PVC is chosen.
        pvc = {"claimName": name if name == INITIALIZER_VOLUME else f"{name}-{job.name}"}
        step.pod.setdefault("volumes", []).append({"name": name, "persistentVolumeClaim": pvc})


@dataclass(frozen=True, kw_only=True)
class ExistingPvc:
    """A PVC in the job's namespace, as far as it is known."""

    bound: bool = True
    labels: Mapping[str, str] = field(default_factory=dict)
    spec: Manifest = field(default_factory=dict)

    @property
    def allows_many_nodes(self) -> bool:
        return SHARED in self.spec.get("accessModes", [])


class MissingPvc(LookupError):
    """The PVC that `shunter/claim` names does not exist yet."""


def initializer_volumes(step: StepDraft) -> list[Manifest]:
    """Return the step's volumes whose claimName is the placeholder `initializer`."""
    return [v for v in step.pod.get("volumes", []) if pvc_of(v) == INITIALIZER_VOLUME]


def own_pvc_name(job_name: str) -> str:
    return f"{INITIALIZER_VOLUME}-{job_name}"


def candidate_names(job_name: str, annotations: Annotations) -> list[str]:
    """Return the PVCs that could serve as the `initializer` volume, best first."""
    if annotations.claim:
        return [annotations.claim]
    return [own_pvc_name(job_name), INITIALIZER_VOLUME]


def choose_pvc(
    draft: JobDraft, declared: PvcTemplate | None, existing: Mapping[str, ExistingPvc]
) -> PvcChoice | None:
    """Keep the PVC in the status, or choose the first candidate that exists, or else a new one."""
    job, annotations = draft.job, draft.annotations
    if not (users := [step for step in draft.steps if initializer_volumes(step)]):
        return None
    if job.status and job.status.claim:
        return job.status.claim
    nodes = max(step.pods_per_job * step.replicas for step in users)
    nodes += any(step.serves_trainer and step.pods_per_job for step in users)  # and their launcher
    candidates, own = candidate_names(job.name, annotations), own_pvc_name(job.name)
    labels = existing[own].labels if own in existing else {}
    is_taken = not annotations.claim and RETAINED_LABEL in labels and KEPT_LABEL not in labels
    name = next((n for n in candidates if n in existing and not (is_taken and n == own)), None)
    if name is None and annotations.claim:
        raise MissingPvc(annotations.claim)
    if name is None:
        modes = declared.template["spec"].get("accessModes", []) if declared else []
        single_node = nodes == 1 and SHARED not in modes
        set_by_job = KEEP_CLAIM in (job.metadata.annotations or {})  # the user may still edit it
        return PvcChoice(
            name=f"{own}-{job.metadata.uid[:8]}" if is_taken else own,
            created=True,
            single_node=single_node,
            keep=None if set_by_job else annotations.keep_claim,
        )

    pvc = existing[name]
    if nodes > 1 and not pvc.allows_many_nodes:
        raise InvalidInput(
            "spec.trainer.numNodes",
            f'{nodes} nodes need a {SHARED} PVC, but "{name}" is not one; use 1 node, '
            "or name another PVC in the annotation shunter/claim",
        )
    # A PVC named after the job is not shared, unless it holds an earlier job's results.
    alone = name == own and not {KEPT_LABEL, RETAINED_LABEL} & pvc.labels.keys()
    return PvcChoice(
        name=name,
        folder=None if alone else f"{job.name}-{job.metadata.uid}",
        single_node=not pvc.allows_many_nodes,
    )


def initializer_pvc(draft: JobDraft, choice: PvcChoice, declared: PvcTemplate | None) -> Manifest:
    """Return the manifest of a new `initializer` PVC."""
    job, annotations = draft.job, draft.annotations
    template = declared.template if declared else {}
    spec: Manifest = copy_json(_DEFAULT_SPEC)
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
    pvc = child(job, "v1", "PersistentVolumeClaim", choice.name, metadata, owned=not keep)
    if annotations.keep_claim:
        pvc["metadata"]["labels"][KEPT_LABEL] = "true"
    return pvc | {"spec": spec}


@dataclass(frozen=True)
class ClusterStorage:
    """The cluster's StorageClasses and the namespace's PVCs, as far as they are known."""

    classes: Sequence[Manifest] = ()
    claims: ByName[ExistingPvc] = field(default_factory=dict[str, ExistingPvc])

    def is_bound_by_first_pod(self, existing: ExistingPvc | None, planned: Manifest | None) -> bool:
        """True if the PVC's first pod decides which nodes can mount it, or if that is unknown."""
        if existing and existing.bound:
            return False
        spec = existing.spec if existing else planned["spec"] if planned else None
        if spec is None or not (found := self._class(spec.get("storageClassName"))):
            return True
        waits = found.get("volumeBindingMode") == "WaitForFirstConsumer"
        return waits and found["provisioner"] not in FILE_SYSTEMS

    def _class(self, name: str | None) -> Manifest | None:
        """Return the named StorageClass, or the newest default one, as Kubernetes does."""
        if name is not None:
            return next((c for c in self.classes if c["metadata"]["name"] == name), None)
        found = (
            c for c in self.classes if DEFAULT_CLASS in c["metadata"].get("annotations", {}).items()
        )
        return max(found, key=lambda c: c["metadata"].get("creationTimestamp", ""), default=None)
