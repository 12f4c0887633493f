"""Where the steps run when only one node can mount the job's PVC."""

import hashlib
from collections.abc import Collection, Sequence

from shunter.api.base import Manifest
from shunter.api.names import Role
from shunter.api.size_limits import check_plan_size
from shunter.planning.draft import (
    StepDraft,
    add_tolerations,
    completed_before,
    keep_together,
    step_with_role,
)
from shunter.planning.kueue import TOPOLOGY_GATE
from shunter.planning.merge import merge_into

_CLAIM_KEY_LABEL = "shunter/claim-key"
_ZONE_LABELS = ("topology.kubernetes.io/zone", "topology.kubernetes.io/region")
_OS_LABEL = "kubernetes.io/os"


def place_steps(
    steps: Sequence[StepDraft], users: Sequence[StepDraft], claim: str, unbound: Collection[str]
) -> None:
    """`users` mount `claim`. An `unbound` PVC is made where its first pod is scheduled.

    That pod must then go where the trainer can run. Later ones are steered by the bound volume,
    and only have to tolerate the trainer's node, in case the volume is local to it.
    """
    if trainer := step_with_role(steps, Role.TRAINER):
        others = [step for step in users if step is not trainer]
        placement = [trainer.pod.get(key) for key in ("nodeSelector", "affinity", "tolerations")]
        check_plan_size([(placement, len(others))])
        earlier = completed_before(steps)
        to_bind = {s.name: {c for c in s.claims if c in unbound} for s in steps if s.replicas}
        for step in others:
            add_tolerations(step, trainer.pod.get("tolerations", []))
            bound = (to_bind.get(name, ()) for name in earlier[step.name])
            binds = to_bind.get(step.name, set()).difference(*bound)
            if binds or any("hostPath" in volume for volume in step.pod.get("volumes", [])):
                _follow(step, trainer)
    # Hashed, because a PVC's name may be longer than a label.
    label = {_CLAIM_KEY_LABEL: hashlib.sha256(claim.encode()).hexdigest()[:16]}
    for step in users:
        merge_into(step.pod_template, {"metadata": {"labels": label}})
        keep_together(step, label, "kubernetes.io/hostname")


def _follow(step: StepDraft, trainer: StepDraft) -> None:
    if {"name": TOPOLOGY_GATE} in step.pod.get("schedulingGates", []):
        return
    selector = trainer.pod.get("nodeSelector", {})
    affinity = trainer.pod.get("affinity", {}).get("nodeAffinity")
    if _has_own_nodes(step, selector):
        # Other labels may exclude each other, as those of two Kueue flavors do.
        zone = {key: selector[key] for key in _ZONE_LABELS if key in selector}
        selector, affinity = zone, _preference_for(selector)
    if selector:
        step.pod["nodeSelector"] = selector | step.pod.get("nodeSelector", {})
    if affinity and "nodeAffinity" not in step.pod.get("affinity", {}):
        merge_into(step.pod, {"affinity": {"nodeAffinity": affinity}})


def _has_own_nodes(step: StepDraft, trainers: dict[str, str]) -> bool:
    own = step.pod.get("nodeSelector", {}).items()
    differs = any(key != _OS_LABEL and trainers.get(key) != value for key, value in own)
    affinity = step.pod.get("affinity", {}).get("nodeAffinity", {})
    return differs or "requiredDuringSchedulingIgnoredDuringExecution" in affinity


def _preference_for(selector: dict[str, str]) -> Manifest | None:
    if not selector:
        return None
    terms = [{"key": key, "operator": "In", "values": [value]} for key, value in selector.items()]
    preference = {"weight": 100, "preference": {"matchExpressions": terms}}
    return {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}
