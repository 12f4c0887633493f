"""The Jobs and the Service, with the names and labels that JobSet gives them."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy

from shunter.api import names
from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.api.runtime import JobSetSpec, Network
from shunter.api.size_limits import check_plan_size
from shunter.api.trainjob import TrainJob
from shunter.planning.children import child
from shunter.planning.draft import StepDraft
from shunter.planning.kueue import QUEUE_LABEL
from shunter.planning.merge import merge_into
from shunter.protocol.termination import ATTEMPT_VARIABLE, RESTARTS_VARIABLE

MAX_JOBS = 1000
_MAX_NAME = 63
_POD_SUFFIX = "-xxxxx"


def subdomain(job: TrainJob, spec: JobSetSpec) -> str:
    return (spec.network and spec.network.subdomain) or job.name


def pod_address(job: TrainJob, spec: JobSetSpec, step: str, index: int = 0, pod: int = 0) -> str:
    return f"{job.name}-{step}-{index}-{pod}.{subdomain(job, spec)}"


def headless_service(job: TrainJob, spec: JobSetSpec) -> Manifest | None:
    network = spec.network or Network()
    if network.enable_dns_hostnames is False:
        return None
    return child(job, "v1", "Service", subdomain(job, spec)) | {
        "spec": {
            "clusterIP": "None",
            "selector": {names.JOBSET_NAME_LABEL: job.name},
            "publishNotReadyAddresses": network.publish_not_ready_addresses is not False,
        }
    }


def build_jobs(
    job: TrainJob, spec: JobSetSpec, steps: Sequence[StepDraft]
) -> dict[str, list[Manifest]]:
    """Each step's Jobs, for the first attempt. A step's replicas share all but their metadata."""
    _check_sizes(job, steps)
    shared = {"jobset-name": job.name, "jobset-uid": job.metadata.uid, "restart-attempt": 0}
    shared |= {"global-replicas": sum(step.replicas for step in steps)}
    shared |= _coordinator(job, spec, steps)
    in_group: Counter[str] = Counter()
    jobs: dict[str, list[Manifest]] = {step.name: [] for step in steps}
    for step in steps:
        group_size = sum(other.replicas for other in steps if other.group == step.group)
        for index in range(step.replicas):
            name = f"{job.name}-{step.name}-{index}"
            marks = shared | {
                "replicatedjob-name": step.name,
                "replicatedjob-replicas": step.replicas,
                "job-index": index,
                "job-global-index": in_group.total(),
                "group-name": step.group,
                "group-replicas": group_size,
                "job-group-index": in_group[step.group],
                "job-key": _job_key(job.metadata.namespace, name),
            }
            in_group[step.group] += 1
            jobset_marks = {names.JOBSET_PREFIX + key: str(value) for key, value in marks.items()}
            jobs[step.name].append(_job(job, spec, step, name, jobset_marks))
    return jobs


def for_attempt(job: Manifest, attempt: int, resumes: int = 0) -> Manifest:
    result = deepcopy(job)
    _mark(result, {names.ATTEMPT_LABEL: str(attempt)})
    counts = {ATTEMPT_VARIABLE: attempt + resumes, RESTARTS_VARIABLE: attempt}
    for container in result["spec"]["template"]["spec"]["containers"]:
        for variable in container.get("env", []):
            if variable["name"] in counts:
                variable["value"] = str(counts[variable["name"]])
    return result


def _job(
    job: TrainJob, spec: JobSetSpec, step: StepDraft, name: str, marks: dict[str, str]
) -> Manifest:
    template = step.template
    manifest = child(job, "batch/v1", "Job", name, deepcopy(template.get("metadata")))
    # Kueue would queue such a Job a second time, on its own.
    manifest["metadata"]["labels"].pop(QUEUE_LABEL, None)
    manifest["spec"] = {"completionMode": "Indexed"} | template["spec"]
    manifest["spec"] |= {
        "parallelism": step.pods_per_job,
        "completions": step.pods_per_job,
        "suspend": job.spec.suspend,
    }
    # A Job that vanished before the operator saw it finish would be run again.
    manifest["spec"].pop("ttlSecondsAfterFinished", None)
    pod = {"metadata": deepcopy(step.pod_template.get("metadata", {})), "spec": dict(step.pod)}
    manifest["spec"]["template"] = pod
    pod["spec"].setdefault("restartPolicy", "OnFailure")
    if not spec.network or spec.network.enable_dns_hostnames is not False:
        pod["spec"]["subdomain"] = subdomain(job, spec)
    merge_into(pod, {"metadata": {"labels": {names.TRAINJOB_LABEL: job.name}}})
    _mark(manifest, marks)
    return manifest


def _mark(job: Manifest, marks: dict[str, str]) -> None:
    for metadata in (job["metadata"], job["spec"]["template"]["metadata"]):
        for field in ("labels", "annotations"):
            metadata[field] = metadata.get(field, {}) | marks


def _job_key(namespace: str, name: str) -> str:
    return hashlib.sha1(f"{namespace}/{name}".encode(), usedforsecurity=False).hexdigest()


def _check_sizes(job: TrainJob, steps: Sequence[StepDraft]) -> None:
    if sum(step.replicas for step in steps) > MAX_JOBS:
        raise InvalidInput("replicas", f"add up to more than {MAX_JOBS:,} Jobs; use parallelism")
    check_plan_size((step.template, max(1, step.replicas)) for step in steps)
    longest = max((f"-{s.name}-{s.replicas - 1}-{s.pods_per_job - 1}" for s in steps), key=len)
    room = _MAX_NAME - len(longest) - len(_POD_SUFFIX)
    if len(job.name) > room:
        raise InvalidInput(
            "metadata.name",
            f"is too long at {len(job.name)} characters: its pod <name>{longest}{_POD_SUFFIX} "
            f"must fit in {_MAX_NAME}; use at most {room}",
        )


def _coordinator(job: TrainJob, spec: JobSetSpec, steps: Sequence[StepDraft]) -> dict[str, str]:
    if not (wanted := spec.coordinator):
        return {}
    step = next(step for step in steps if step.name == wanted.replicated_job)
    indexed = step.template["spec"].get("completionMode", "Indexed") == "Indexed"
    if not indexed or wanted.job_index >= step.replicas or wanted.pod_index >= step.pods_per_job:
        raise InvalidInput("coordinator", "names no pod of an Indexed Job; lower its indexes")
    address = pod_address(job, spec, step.name, wanted.job_index, wanted.pod_index)
    if len(address) > _MAX_NAME:
        problem = f"makes the coordinator's address, {address}, too long for a label; shorten it"
        raise InvalidInput("metadata.name", problem)
    return {"coordinator": address}
