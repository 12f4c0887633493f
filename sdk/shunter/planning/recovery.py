"""What a job gets so that it can be carried through failure."""

from collections.abc import Sequence
from dataclasses import dataclass

from shunter.api.annotations import CHECKPOINTS_TO, RESUME_FROM, Annotations
from shunter.api.errors import InvalidInput
from shunter.api.names import CREDENTIALS_PREFIX, JOB_VARIABLE, Role
from shunter.api.runtime import JobSetSpec
from shunter.api.trainjob import TrainJob
from shunter.api.uris import FileUri, parse_uri
from shunter.planning.draft import StepDraft, set_env, step_with_role
from shunter.planning.trainer import Training
from shunter.protocol import termination

_RESTARTS, _PRETRAINING_RESTARTS = 10, 100
_GRACE_SECONDS = 300
_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_NO_CONSOLIDATION = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
# torchrun would give up on nodes that the scheduler has yet to find after ten minutes.
_WAIT_FOR_NODES = f"timeout={20 * 86_400}"


@dataclass(frozen=True)
class Recovery:
    max_restarts: int


def configure_recovery(
    job: TrainJob,
    spec: JobSetSpec,
    annotations: Annotations,
    training: Training | None,
    steps: Sequence[StepDraft],
) -> Recovery | None:
    """None if the runtime's `failurePolicy` decides, as it does in JobSet even by its absence."""
    is_ours = bool(training and not training.topology.runs_own_code)
    budget = annotations.max_restarts
    if training and is_ours and budget is None:
        budget = _PRETRAINING_RESTARTS if training.parsed.reads_corpus else _RESTARTS
    _configure_addresses(job, annotations, steps)
    if trainer := step_with_role(steps, Role.TRAINER):
        if budget is not None:
            _mind_the_nodes(trainer)
        if is_ours:
            _let_it_save_and_report(job, trainer)
        if annotations.stall_timeout:
            _offer(trainer, {termination.STALL_VARIABLE: annotations.stall_timeout})
    return None if spec.failure_policy or budget is None else Recovery(budget)


def _mind_the_nodes(trainer: StepDraft) -> None:
    tolerations = trainer.pod.setdefault("tolerations", [])
    for taint in _NODE_TAINTS:
        if not any(
            own.get("key", taint) == taint and own.get("effect", "NoExecute") == "NoExecute"
            for own in tolerations
        ):
            brief = {"effect": "NoExecute", "tolerationSeconds": termination.LOST_NODE_SECONDS}
            tolerations.append({"key": taint, "operator": "Exists", **brief})
    metadata = trainer.pod_template.setdefault("metadata", {})
    metadata["annotations"] = _NO_CONSOLIDATION | metadata.get("annotations", {})
    if trainer.pods_per_job > 1:
        _offer(trainer, {"PET_RDZV_CONF": _WAIT_FOR_NODES})


def _let_it_save_and_report(job: TrainJob, trainer: StepDraft) -> None:
    grace = trainer.pod.setdefault("terminationGracePeriodSeconds", _GRACE_SECONDS)
    # As a container's first process, a torchrun that waits for its peers would ignore SIGTERM.
    if not trainer.pod.get("hostPID"):
        trainer.pod.setdefault("shareProcessNamespace", True)
    report = trainer.main.get("terminationMessagePath", "/dev/termination-log")
    variables = {
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(grace),
        JOB_VARIABLE: f"{job.metadata.namespace}/{job.name}",
        termination.ATTEMPT_VARIABLE: "0",
        termination.RESTARTS_VARIABLE: "0",
        termination.REPORT_VARIABLE: report,
        termination.COMMAND_VARIABLE: termination.resume_command(job.name, job.metadata.namespace),
    }
    _offer(trainer, variables)


def _configure_addresses(
    job: TrainJob, annotations: Annotations, steps: Sequence[StepDraft]
) -> None:
    wanted = [
        (RESUME_FROM, annotations.resume_from, termination.RESUME_VARIABLE, [Role.PREPARE]),
        (
            CHECKPOINTS_TO,
            annotations.checkpoints_to,
            termination.MIRROR_VARIABLE,
            [Role.PREPARE, Role.TRAINER, Role.EXPORTER],
        ),
    ]
    for annotation, text, variable, roles in wanted:
        if not text:
            continue
        _check_address(job, f"metadata.annotations.{annotation}", text, steps)
        owner = f"{job.metadata.namespace}/{job.name}"
        for step in (step for step in steps if step.role in roles):
            _offer(step, {variable: text.replace("$", "$$"), JOB_VARIABLE: owner})
            if step.role is Role.TRAINER and annotations.credentials:
                secret = {"secretRef": {"name": annotations.credentials}}
                step.main.setdefault("envFrom", []).append(secret | {"prefix": CREDENTIALS_PREFIX})


def _check_address(job: TrainJob, field: str, text: str, steps: Sequence[StepDraft]) -> None:
    if not step_with_role(steps, Role.PREPARE):
        problem = f'runtime "{job.spec.runtime_ref.name}" keeps no checkpoints'
        raise InvalidInput(field, f"{problem}; remove this, or use a runtime such as finetune")
    address = parse_uri(text, field)
    if isinstance(address, FileUri) and not address.path.is_absolute():
        problem = "a relative file:// address works only with --local"
        raise InvalidInput(field, f"{problem}; on a cluster use the path of a mounted volume")


def _offer(step: StepDraft, variables: dict[str, str]) -> None:
    """The job's own values stay."""
    given = {entry["name"] for entry in step.main.get("env", [])}
    set_env(step.main, ({"name": n, "value": v} for n, v in variables.items() if n not in given))
