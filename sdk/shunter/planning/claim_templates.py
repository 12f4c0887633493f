"""A runtime's `volumeClaimPolicies`."""

from collections.abc import Sequence
from dataclasses import dataclass

from shunter.api.errors import InvalidInput
from shunter.api.model import Manifest, refuse_repeats
from shunter.api.names import INITIALIZER_VOLUME
from shunter.api.runtime import Runtime
from shunter.api.trainjob import TrainJob
from shunter.planning.children import child
from shunter.planning.draft import StepDraft, runtime_field


@dataclass(frozen=True)
class DeclaredClaim:
    template: Manifest
    retained: bool

    def manifest(self, job: TrainJob) -> Manifest:
        metadata = self.template["metadata"]
        name = f"{metadata['name']}-{job.name}"
        claim = child(job, "v1", "PersistentVolumeClaim", name, metadata, owned=not self.retained)
        return claim | {"spec": self.template["spec"]}


def attach_declared_claims(
    job: TrainJob, runtime: Runtime, steps: Sequence[StepDraft]
) -> dict[str, DeclaredClaim]:
    """Gives each step the volumes that it mounts by a template's name. Call it before patching."""
    field = runtime_field(runtime, "volumeClaimPolicies")
    declared = [
        DeclaredClaim(
            template.manifest(),
            bool(policy.retention_policy and policy.retention_policy.when_deleted == "Retain"),
        )
        for policy in runtime.spec.template.spec.volume_claim_policies or []
        for template in policy.templates or []
    ]
    names = [claim.template["metadata"]["name"] for claim in declared]
    refuse_repeats(field, names)
    for name, claim in zip(names, declared, strict=True):
        if "namespace" in claim.template["metadata"]:
            raise InvalidInput(field, f'"{name}" names a namespace; remove it')
        users = [step for step in steps if any(mount["name"] == name for mount in step.mounts())]
        if not users:
            raise InvalidInput(field, f'no container mounts "{name}"; mount it or remove it')
        # The initializer's real name is chosen later.
        claim_name = name if name == INITIALIZER_VOLUME else f"{name}-{job.name}"
        for step in users:
            volumes = step.pod.setdefault("volumes", [])
            if any(volume["name"] == name for volume in volumes):
                raise InvalidInput(field, f'step "{step.name}" has a volume "{name}" too; keep one')
            volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim_name}})
    return dict(zip(names, declared, strict=True))


def check_mounts(step: StepDraft) -> None:
    volumes = {volume["name"] for volume in step.pod.get("volumes", [])}
    for mount in step.mounts():
        if mount["name"] not in volumes:
            problem = f'"{mount["name"]}" is mounted but not among its volumes; add it there'
            raise InvalidInput(f'step "{step.name}" volumeMounts', problem)
