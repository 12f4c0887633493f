"""A runtime's `volumeClaimPolicies`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from shunter.api.base import Manifest, refuse_repeats
from shunter.api.errors import InvalidInput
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


def declared_claims(runtime: Runtime, steps: Sequence[StepDraft]) -> dict[str, DeclaredClaim]:
    """Call it before patching: a patch may replace such a volume, but the runtime may not."""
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
    mounted = {step: {mount["name"] for mount in step.mounts()} for step in steps}
    volumes = {step: _volume_names(step) for step in steps}
    for name, claim in zip(names, declared, strict=True):
        if "namespace" in claim.template["metadata"]:
            raise InvalidInput(field, f'"{name}" names a namespace; remove it')
        users = [step for step in steps if name in mounted[step]]
        if not users:
            raise InvalidInput(field, f'no container mounts "{name}"; mount it or remove it')
        for step in users:
            if name in volumes[step]:
                raise InvalidInput(field, f'step "{step.name}" has a volume "{name}" too; keep one')
    return dict(zip(names, declared, strict=True))


def attach_volumes(job: TrainJob, step: StepDraft, declared: Collection[str]) -> None:
    """Gives the step the volumes that it mounts by a template's name."""
    volumes = _volume_names(step)
    for name in dict.fromkeys(mount["name"] for mount in step.mounts()):
        if name in volumes:
            continue
        if name not in declared:
            problem = f'"{name}" is mounted but not among its volumes; add it there'
            raise InvalidInput(f'step "{step.name}" volumeMounts', problem)
        # The initializer's real name is chosen later.
        claim = {"claimName": name if name == INITIALIZER_VOLUME else f"{name}-{job.name}"}
        step.pod.setdefault("volumes", []).append({"name": name, "persistentVolumeClaim": claim})


def _volume_names(step: StepDraft) -> set[str]:
    return {volume["name"] for volume in step.pod.get("volumes", [])}
