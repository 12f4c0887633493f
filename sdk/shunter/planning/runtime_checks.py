"""What a runtime's schema cannot say: that its parts fit together, and that Shunter has them."""

from graphlib import CycleError, TopologicalSorter

from shunter.api.base import refuse_repeats
from shunter.api.errors import InvalidInput, Unsupported, suggestion
from shunter.api.runtime import JobSetSpec, Runtime
from shunter.planning.draft import role_of, runtime_field

_EXCLUSIVE_PLACEMENT = "alpha.jobset.sigs.k8s.io/exclusive-topology"
_JOBSET_CONTROLLER = "jobset.sigs.k8s.io/jobset-controller"


def check_runtime(runtime: Runtime) -> None:
    spec = runtime.spec.template.spec
    try:
        _refuse_unsupported(runtime)
        refuse_repeats("replicatedJobs", [job.name for job in spec.replicated_jobs])
        refuse_repeats("ancestor labels", [r for j in spec.replicated_jobs if (r := role_of(j))])
        _check_step_names(spec)
        _check_order(spec)
    except InvalidInput as error:
        raise type(error)(runtime_field(runtime, error.field), error.problem) from None


def refuse_exclusive_placement(annotations: dict[str, str] | None) -> None:
    if _EXCLUSIVE_PLACEMENT in (annotations or {}):
        raise Unsupported(_EXCLUSIVE_PLACEMENT, "is not supported; use pod affinity instead")


def _refuse_unsupported(runtime: Runtime) -> None:
    policy, template = runtime.spec.ml_policy, runtime.spec.template
    for name in ("mpi", "jax", "xgboost", "flux"):
        if policy and getattr(policy, name) is not None:
            raise Unsupported(f"mlPolicy.{name}", "is not supported; use a torch or plain runtime")
    if policy and policy.torch and policy.torch.elastic_policy is not None:
        raise Unsupported("mlPolicy.torch.elasticPolicy", "is not supported; set numNodes instead")
    if template.spec.managed_by not in (None, _JOBSET_CONTROLLER):
        raise Unsupported("template.spec.managedBy", "is not supported; set it on the TrainJob")
    if failure := template.spec.failure_policy:
        if failure.restart_strategy == "InPlaceRestart":
            raise Unsupported("restartStrategy", "InPlaceRestart is not supported; use Recreate")
        for rule in failure.rules or []:
            if "JobSet" not in rule.action:
                raise Unsupported(
                    "failurePolicy", f"{rule.action} is not supported; use RestartJobSet"
                )
    groups = runtime.spec.pod_group_policy
    if groups and groups.coscheduling and groups.volcano:
        raise InvalidInput("podGroupPolicy", "has both coscheduling and volcano; keep one")


def _check_step_names(spec: JobSetSpec) -> None:
    known = [job.name for job in spec.replicated_jobs]
    rules = (spec.failure_policy and spec.failure_policy.rules) or []
    references = {
        **{
            f'step "{job.name}" dependsOn': [entry.name for entry in job.depends_on or []]
            for job in spec.replicated_jobs
        },
        "successPolicy": (spec.success_policy and spec.success_policy.target_replicated_jobs) or [],
        "failurePolicy": [name for rule in rules for name in rule.target_replicated_jobs or []],
        "coordinator": [spec.coordinator.replicated_job] if spec.coordinator else [],
    }
    for field, names in references.items():
        for name in names:
            if name not in known:
                raise InvalidInput(field, f'there is no step "{name}"; {suggestion(name, known)}')


def _check_order(spec: JobSetSpec) -> None:
    graph = {job.name: [d.name for d in job.depends_on or []] for job in spec.replicated_jobs}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise InvalidInput(
            "dependsOn", f"has a cycle, {cycle}; remove one of its entries"
        ) from None
    in_order = spec.startup_policy and spec.startup_policy.startup_policy_order == "InOrder"
    if in_order and any(graph.values()):
        raise InvalidInput("startupPolicy", "InOrder cannot be combined with dependsOn; keep one")
