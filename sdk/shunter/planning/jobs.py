"""Builds a TrainJob's Jobs, Service and PodGroup, with the names and labels that JobSet uses."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from decimal import Decimal

from shunter.api import names
from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.api.limits import check_plan_size
from shunter.api.names import Role
from shunter.api.runtime import Network, PodGroupPolicy
from shunter.api.trainjob import TrainJob
from shunter.planning.draft import JobDraft, StepDraft, copy_json, merge_into
from shunter.planning.kueue import QUEUE_LABEL
from shunter.planning.resources import requests_of
from shunter.protocol.termination import ATTEMPT_VARIABLE, RESTARTS_VARIABLE

MAX_JOBS = 1000
_MAX_NAME = 63
_POD_SUFFIX = "-xxxxx"
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


def owner_reference(name: str, uid: str) -> Manifest:
    return {
        "apiVersion": names.API_VERSION,
        "kind": "TrainJob",
        "name": name,
        "uid": uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }


def child(
    job: TrainJob,
    api_version: str,
    kind: str,
    name: str,
    metadata: Manifest | None = None,
    *,
    owned: bool = True,
) -> Manifest:
    """Return the type and metadata of an object that is created for a TrainJob."""
    given = metadata or {}
    own_labels = {names.JOBSET_NAME_LABEL: job.name, names.TRAINJOB_LABEL: job.name}
    result = {
        "name": name,
        "namespace": job.metadata.namespace,
        "labels": given.get("labels", {}) | own_labels,
    }
    if given.get("annotations"):
        result["annotations"] = given["annotations"]
    if owned and job.metadata.uid:
        result["ownerReferences"] = [owner_reference(job.name, job.metadata.uid)]
    return {"apiVersion": api_version, "kind": kind, "metadata": result}


def headless_service(draft: JobDraft) -> Manifest | None:
    network = draft.jobset.network or Network()
    if network.enable_dns_hostnames is False:
        return None
    spec = {
        "clusterIP": "None",
        "selector": {names.JOBSET_NAME_LABEL: draft.job.name},
        "publishNotReadyAddresses": network.publish_not_ready_addresses is not False,
    }
    return child(draft.job, "v1", "Service", draft.subdomain) | {"spec": spec}


def build_jobs(draft: JobDraft) -> dict[str, list[Manifest]]:
    """Return each step's Jobs for the first attempt. Replicas share all but their metadata."""
    job, steps = draft.job, draft.steps
    _check_sizes(job, steps)
    shared = {"jobset-name": job.name, "jobset-uid": job.metadata.uid, "restart-attempt": 0}
    shared |= {"global-replicas": sum(step.replicas for step in steps)}
    shared |= _coordinator(draft)
    in_group: Counter[str] = Counter()
    jobs: dict[str, list[Manifest]] = {step.name: [] for step in steps}
    for step in steps:
        group_size = sum(other.replicas for other in steps if other.group == step.group)
        for index in range(step.replicas):
            name = f"{job.name}-{step.name}-{index}"
            key = hashlib.sha1(f"{job.metadata.namespace}/{name}".encode(), usedforsecurity=False)
            labels = shared | {
                "replicatedjob-name": step.name,
                "replicatedjob-replicas": step.replicas,
                "job-index": index,
                "job-global-index": in_group.total(),
                "group-name": step.group,
                "group-replicas": group_size,
                "job-group-index": in_group[step.group],
                "job-key": key.hexdigest(),
            }
            in_group[step.group] += 1
            prefixed = {names.JOBSET_PREFIX + label: str(value) for label, value in labels.items()}
            jobs[step.name].append(_job(draft, step, name, prefixed))
    return jobs


def for_attempt(job: Manifest, attempt: int, resumes: int = 0) -> Manifest:
    """Return a copy of a planned Job with the attempt's number in its labels and variables."""
    result: Manifest = copy_json(job)
    _add_labels_and_annotations(result, {names.ATTEMPT_LABEL: str(attempt)})
    counts = {ATTEMPT_VARIABLE: attempt + resumes, RESTARTS_VARIABLE: attempt}
    for container in result["spec"]["template"]["spec"]["containers"]:
        for variable in container.get("env", []):
            if variable["name"] in counts:
                variable["value"] = str(counts[variable["name"]])
    return result


def _job(draft: JobDraft, step: StepDraft, name: str, labels: dict[str, str]) -> Manifest:
    template = step.template
    manifest = child(draft.job, "batch/v1", "Job", name, template.get("metadata"))
    # Kueue would queue such a Job a second time, on its own.
    manifest["metadata"]["labels"].pop(QUEUE_LABEL, None)
    manifest["spec"] = {"completionMode": "Indexed"} | template["spec"]
    manifest["spec"] |= {
        "parallelism": step.pods_per_job,
        "completions": step.pods_per_job,
        "suspend": draft.job.spec.suspend,
    }
    # A Job that vanished before the operator saw it finish would be run again.
    manifest["spec"].pop("ttlSecondsAfterFinished", None)
    pod = {"metadata": copy_json(step.pod_template.get("metadata", {})), "spec": dict(step.pod)}
    manifest["spec"]["template"] = pod
    pod["spec"].setdefault("restartPolicy", "OnFailure")
    if not draft.jobset.network or draft.jobset.network.enable_dns_hostnames is not False:
        pod["spec"]["subdomain"] = draft.subdomain
    merge_into(pod, {"metadata": {"labels": {names.TRAINJOB_LABEL: draft.job.name}}})
    _add_labels_and_annotations(manifest, labels)
    return manifest


def _add_labels_and_annotations(job: Manifest, labels: dict[str, str]) -> None:
    for metadata in (job["metadata"], job["spec"]["template"]["metadata"]):
        for field in ("labels", "annotations"):
            metadata[field] = metadata.get(field, {}) | labels


def _check_sizes(job: TrainJob, steps: Sequence[StepDraft]) -> None:
    if sum(step.replicas for step in steps) > MAX_JOBS:
        raise InvalidInput("replicas", f"add up to more than {MAX_JOBS:,} Jobs; use parallelism")
    check_plan_size([(step.template, max(1, step.replicas)) for step in steps])
    longest = max((f"-{s.name}-{s.replicas - 1}-{s.pods_per_job - 1}" for s in steps), key=len)
    room = _MAX_NAME - len(longest) - len(_POD_SUFFIX)
    if len(job.name) > room:
        raise InvalidInput(
            "metadata.name",
            f"is too long at {len(job.name)} characters: its pod <name>{longest}{_POD_SUFFIX} "
            f"must fit in {_MAX_NAME}; use at most {room}",
        )


def _coordinator(draft: JobDraft) -> dict[str, str]:
    if not (wanted := draft.jobset.coordinator):
        return {}
    step = next(step for step in draft.steps if step.name == wanted.replicated_job)
    indexed = step.template["spec"].get("completionMode", "Indexed") == "Indexed"
    if not indexed or wanted.job_index >= step.replicas or wanted.pod_index >= step.pods_per_job:
        raise InvalidInput("coordinator", "names no pod of an Indexed Job; lower its indexes")
    hostname = draft.hostname(step, wanted.job_index, wanted.pod_index)
    if len(hostname) > _MAX_NAME:
        problem = f"makes the coordinator's hostname, {hostname}, too long for a label; shorten it"
        raise InvalidInput("metadata.name", problem)
    return {"coordinator": hostname}


def gang(draft: JobDraft) -> list[StepDraft]:
    """Return the trainer and the steps that start with it. Any other would block the PodGroup."""
    leader = draft.step(Role.TRAINER) or draft.steps[-1]

    def waits_for(step: StepDraft) -> set[tuple[str, str]]:
        return {(dependency.name, dependency.status) for dependency in step.depends_on}

    return [s for s in draft.steps if s.serves_trainer or waits_for(s) == waits_for(leader)]


def form_pod_group(
    job: TrainJob, policy: PodGroupPolicy, members: Sequence[StepDraft], jobset: Manifest
) -> Manifest | None:
    """Add the members' pods to a PodGroup, and return it."""
    spec: Manifest = {
        "minMember": sum(step.replicas * step.pods_per_job for step in members),
        "minResources": _total_requests(members),
    }
    if policy.coscheduling:
        version = "scheduling.x-k8s.io/v1alpha1"
        membership = {"labels": {"scheduling.x-k8s.io/pod-group": job.name}}
        spec["scheduleTimeoutSeconds"] = policy.coscheduling.schedule_timeout_seconds
    elif policy.volcano:
        version = "scheduling.volcano.sh/v1beta1"
        membership = {"annotations": {"scheduling.k8s.io/group-name": job.name}}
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
        merge_into(step.pod_template, {"metadata": membership})
    return child(job, version, "PodGroup", job.name) | {"spec": spec}


def _total_requests(members: Sequence[StepDraft]) -> dict[str, str]:
    totals: dict[str, Decimal] = defaultdict(Decimal)
    for step in members:
        sidecars = [c for c in step.pod.get("initContainers", []) if c.get("restartPolicy")]
        for container in [*step.pod["containers"], *sidecars]:
            for name, amount in requests_of(container).items():
                totals[name] += amount * step.replicas * step.pods_per_job
    return {
        name: f"{math.ceil(total * 1000)}m" if total % 1 else str(int(total))
        for name, total in totals.items()
    }
