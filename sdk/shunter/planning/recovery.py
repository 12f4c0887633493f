"""Configures a job to recover from failures: restart limit, graceful stop and checkpoint URIs."""

from shunter.api.annotations import CHECKPOINTS_TO, RESUME_FROM, annotation_field
from shunter.api.errors import InvalidInput
from shunter.api.names import JOB_VARIABLE, Role
from shunter.api.trainjob import TrainJob
from shunter.planning.draft import JobDraft, StepDraft, literal, set_defaults
from shunter.planning.elastic import elastic_policy
from shunter.planning.steps import USE_FINETUNE, add_credentials, cluster_uri
from shunter.planning.trainer import Training
from shunter.protocol import termination

_RESTARTS, _PRETRAINING_RESTARTS = 10, 100
_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_NO_CONSOLIDATION = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
# By default, torchrun waits only ten minutes for nodes that are not scheduled yet.
_WAIT_FOR_NODES = f"timeout={20 * 86_400}"
_COUNTERS = (termination.ATTEMPT_VARIABLE, termination.RESTARTS_VARIABLE)


def configure_recovery(draft: JobDraft, training: Training | None, has_pvc: bool) -> int | None:
    """Configure the steps, and return the restart limit. None means that JobSet's rules apply."""
    has_engine = bool(training and not training.topology.runs_own_code)
    budget = draft.annotations.max_restarts
    budget = elastic_policy(draft.runtime).max_restarts if budget is None else budget
    if training and has_engine and budget is None:
        budget = _PRETRAINING_RESTARTS if training.parsed.reads_corpus else _RESTARTS
    _configure_checkpoint_uris(draft)
    if trainer := draft.step(Role.TRAINER):
        for step in [trainer, *draft.workers] if budget is not None else ():
            _handle_node_loss(step)
        if has_engine or (has_pvc and budget is not None):  # there is somewhere to save
            _enable_graceful_stop(trainer)
            for step in (trainer, *draft.workers):
                set_defaults(step.main, dict.fromkeys(_COUNTERS, "0"))
        if has_engine:
            _enable_reports(draft.job, trainer)
        if timeout := draft.annotations.stall_timeout:
            set_defaults(trainer.main, {termination.STALL_VARIABLE: timeout})
    return None if draft.jobset.failure_policy else budget


def _handle_node_loss(trainer: StepDraft) -> None:
    """Leave a lost node quickly, and ask autoscalers not to drain a healthy one."""
    tolerations = trainer.pod.setdefault("tolerations", [])
    for taint in _NODE_TAINTS:
        if not any(
            own.get("key", taint) == taint and own.get("effect", "NoExecute") == "NoExecute"
            for own in tolerations
        ):
            limit = {"effect": "NoExecute", "tolerationSeconds": termination.LOST_NODE_SECONDS}
            tolerations.append({"key": taint, "operator": "Exists", **limit})
    metadata = trainer.pod_template.setdefault("metadata", {})
    metadata["annotations"] = _NO_CONSOLIDATION | metadata.get("annotations", {})
    if trainer.pods_per_job > 1 and not trainer.serves_trainer:
        set_defaults(trainer.main, {"PET_RDZV_CONF": _WAIT_FOR_NODES})


def _enable_graceful_stop(trainer: StepDraft) -> None:
    """Give the trainer time to save on SIGTERM."""
    grace = trainer.pod.setdefault("terminationGracePeriodSeconds", termination.GRACE_SECONDS)
    # As a container's first process, a torchrun that waits for its peers would ignore SIGTERM.
    if not trainer.pod.get("hostPID"):
        trainer.pod.setdefault("shareProcessNamespace", True)
    set_defaults(trainer.main, {termination.GRACE_VARIABLE: str(grace)})


def _enable_reports(job: TrainJob, trainer: StepDraft) -> None:
    """Give an engine a file for its termination report, and what that should say."""
    report = trainer.main.get("terminationMessagePath", "/dev/termination-log")
    variables = {
        JOB_VARIABLE: f"{job.metadata.namespace}/{job.name}",
        termination.REPORT_VARIABLE: report,
        termination.COMMAND_VARIABLE: termination.resume_command(job.name, job.metadata.namespace),
    }
    set_defaults(trainer.main, variables)


def _configure_checkpoint_uris(draft: JobDraft) -> None:
    job, annotations = draft.job, draft.annotations
    mirroring = [Role.PREPARE, Role.TRAINER, Role.EXPORTER]
    for key, uri, variable, roles in (
        (RESUME_FROM, annotations.resume_from, termination.RESUME_VARIABLE, [Role.PREPARE]),
        (CHECKPOINTS_TO, annotations.checkpoints_to, termination.MIRROR_VARIABLE, mirroring),
    ):
        if not uri:
            continue
        if not draft.step(Role.PREPARE):
            problem = f'runtime "{job.spec.runtime_ref.name}" keeps no checkpoints'
            raise InvalidInput(annotation_field(key), f"{problem}; {USE_FINETUNE}")
        cluster_uri(uri, annotation_field(key))
        owner = f"{job.metadata.namespace}/{job.name}"
        for step in draft.steps_with(*roles):
            set_defaults(step.main, {variable: literal(uri), JOB_VARIABLE: owner})
            if step.role is Role.TRAINER:
                add_credentials(step, annotations)
