"""Gang scheduling. A group holds only pods that exist together, or it would never fill."""

import math
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from shunter.api.base import Manifest
from shunter.api.names import Role
from shunter.api.runtime import PodGroupPolicy
from shunter.api.trainjob import TrainJob
from shunter.planning.children import child
from shunter.planning.draft import StepDraft, step_with_role
from shunter.planning.merge import merge_into
from shunter.planning.resources import requested

_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


def gang(steps: Sequence[StepDraft]) -> list[StepDraft]:
    """The trainer, and the steps that start when it does."""
    leader = step_with_role(steps, Role.TRAINER) or steps[-1]

    def waits_for(step: StepDraft) -> set[tuple[str, str]]:
        return {(dependency.name, dependency.status) for dependency in step.depends_on}

    return [step for step in steps if waits_for(step) == waits_for(leader)]


def form_pod_group(
    job: TrainJob, policy: PodGroupPolicy, members: Sequence[StepDraft], jobset: Manifest
) -> Manifest | None:
    """Marks the members' pods, and returns their PodGroup."""
    spec: Manifest = {
        "minMember": sum(step.replicas * step.pods_per_job for step in members),
        "minResources": _total_requests(members),
    }
    if policy.coscheduling:
        version = "scheduling.x-k8s.io/v1alpha1"
        mark = {"labels": {"scheduling.x-k8s.io/pod-group": job.name}}
        spec["scheduleTimeoutSeconds"] = policy.coscheduling.schedule_timeout_seconds
    elif policy.volcano:
        version = "scheduling.volcano.sh/v1beta1"
        mark = {"annotations": {"scheduling.k8s.io/group-name": job.name}}
        priorities = [step.pod.get("priorityClassName") for step in reversed(members)]
        optional = {
            "queue": jobset["annotations"].get(_VOLCANO_QUEUE),
            "priorityClassName": next(filter(None, priorities), None),
            "networkTopology": policy.volcano.network_topology,
        }
        spec |= {field: value for field, value in optional.items() if value}
    else:
        return None
    for step in members:
        merge_into(step.pod_template, {"metadata": mark})
    return child(job, version, "PodGroup", job.name) | {"spec": spec}


def _total_requests(members: Sequence[StepDraft]) -> dict[str, str]:
    totals: dict[str, Decimal] = defaultdict(Decimal)
    for step in members:
        sidecars = [c for c in step.pod.get("initContainers", []) if c.get("restartPolicy")]
        for container in [*step.pod["containers"], *sidecars]:
            for name, amount in requested(container.get("resources", {})).items():
                totals[name] += amount * step.replicas * step.pods_per_job
    return {
        name: f"{math.ceil(total * 1000)}m" if total % 1 else str(int(total))
        for name, total in totals.items()
    }
