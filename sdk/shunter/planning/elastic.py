"""The node counts with which a job may train, and the Job that waits for the nodes it lacks."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import Field

from shunter.api import names
from shunter.api.annotations import annotation_field
from shunter.api.base import Manifest, Model, parse
from shunter.api.errors import InvalidInput, Unsupported
from shunter.api.runtime import Runtime
from shunter.api.trainjob import MAX_NODES
from shunter.planning.draft import JobDraft, copy_json

SPARE_STEP = "spare"
_POLICY = "mlPolicy.torch.elasticPolicy"
_ANNOTATION = annotation_field("shunter/min-nodes")
# What the scheduler and the Pod Security levels read.
_KEPT = ("name", "image", "imagePullPolicy", "resources", "ports", "securityContext")


class ElasticPolicy(Model):
    """The options of `mlPolicy.torch.elasticPolicy`."""

    min_nodes: int | None = Field(None, ge=1, le=MAX_NODES)
    max_nodes: int | None = Field(None, ge=1, le=MAX_NODES)
    max_restarts: int | None = Field(None, ge=0)
    metrics: list[Manifest] | None = None


@dataclass(frozen=True)
class NodeRange:
    """The node counts of a job that may go on with fewer than it asked for."""

    least: int
    most: int
    allows: Callable[[int], bool] = field(compare=False)
    """Whether the parallel layout and the batch can be divided among that many."""

    def largest_within(self, available: int, above: int = 0) -> int | None:
        counts = range(min(available, self.most), max(self.least - 1, above), -1)
        return next(filter(self.allows, counts), None)


def elastic_policy(runtime: Runtime) -> ElasticPolicy:
    torch = runtime.spec.ml_policy and runtime.spec.ml_policy.torch
    policy = parse(ElasticPolicy, (torch and torch.elastic_policy) or {}, _POLICY)
    if policy.metrics:
        raise Unsupported(f"{_POLICY}.metrics", "is not supported; remove it")
    if (policy.min_nodes or 1) > (policy.max_nodes or MAX_NODES):
        raise InvalidInput(f"{_POLICY}.minNodes", "is above maxNodes; lower it")
    return policy


def wanted_nodes(draft: JobDraft) -> int | None:
    """The job's `numNodes`, or else the runtime's. None leaves a plain runtime's Job as it is."""
    most, policy = elastic_policy(draft.runtime).max_nodes, draft.runtime.spec.ml_policy
    nodes = draft.spec.num_nodes
    if nodes is None and policy:
        nodes = most or 1 if policy.num_nodes is None else policy.num_nodes
    if most and nodes and nodes > most:
        raise InvalidInput("spec.trainer.numNodes", f"is above the runtime's maxNodes; use {most}")
    return nodes


def range_field(draft: JobDraft) -> str:
    return _ANNOTATION if draft.annotations.min_nodes else _POLICY


def least_nodes(draft: JobDraft) -> int | None:
    """None unless the job may go on with fewer nodes."""
    own, most = draft.annotations.min_nodes, wanted_nodes(draft)
    if not (least := own or elastic_policy(draft.runtime).min_nodes):
        return None
    source, policy = range_field(draft), draft.runtime.spec.ml_policy
    if draft.runtime.spec.pod_group_policy:
        raise InvalidInput(source, "cannot work with a gang scheduler, which starts all or none")
    if not most or draft.trainer.replicas > 1 or (policy and policy.mpi is not None):
        raise InvalidInput(source, "needs one Job of numNodes trainers, and no MPI; remove this")
    return least if least < most else None


def spare_job(trainer: Manifest, pods: int) -> Manifest:
    """A Job whose pods need what the trainer's do, and do nothing. It shows when there is room."""
    job: Manifest = copy_json(trainer)
    template = job["spec"]["template"]
    for metadata in (job["metadata"], template["metadata"]):
        for key in ("labels", "annotations"):
            metadata[key][names.STEP_LABEL] = SPARE_STEP
    job["metadata"]["name"] = f"{job['metadata']['labels'][names.TRAINJOB_LABEL]}-{SPARE_STEP}"
    pod = template["spec"]
    for key in ("initContainers", "subdomain"):
        pod.pop(key, None)
    pod["containers"] = [
        {key: container[key] for key in _KEPT if key in container} | {"command": ["sleep", "9999d"]}
        for container in pod["containers"]
    ]
    pod |= {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
    sizes = {"parallelism": pods, "completions": pods, "completionMode": "Indexed"}
    job["spec"] = {**sizes, "backoffLimit": 0, "suspend": False, "template": template}
    return job
