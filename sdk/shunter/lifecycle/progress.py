"""What a trainer's report adds to the status: the last checkpoint, and the cost of failures."""

from shunter.api.names import Role
from shunter.api.status import Contents, Phase, Reason, TrainJobStatus
from shunter.lifecycle.actions import changed
from shunter.lifecycle.observed import PodState
from shunter.lifecycle.step_states import Tally
from shunter.protocol.termination import Report, resume_command

_LONGEST_CAUSE = 800
_ROUNDING = 1.001


def with_reports(tally: Tally, status: TrainJobStatus) -> TrainJobStatus:
    """The first pod's report is the one that knows for certain, if that pod is still there."""
    trainer = tally.plan.step(Role.TRAINER)
    pods = [
        pod
        for pod in tally.observed.pods
        if trainer and (pod.step, pod.trainjob_uid) == (trainer.name, tally.uid)
    ]
    warnings = (_got_worse(pod.report) for pod in pods if pod.report)
    status = changed(status, warning=next(filter(None, warnings), status.warning))
    reporters = [pod for pod in pods if pod.report and pod.report.step is not None]
    last = max(reporters, key=lambda pod: (pod.attempt, -pod.index), default=None)
    if not last or not last.report or any(_succeeds(pod, last) for pod in pods):
        return status
    report, failure = last.report, status.last_failure
    # A pod may end after the verdict on its attempt.
    if failure and report.stepped and last.attempt >= tally.attempt - 1:
        failure = failure.model_copy(update={"in_a_row": 0})
    costs = report.model_dump(include={"lost_steps", "goodput"}, exclude_none=True)
    return changed(status, **costs, checkpoint=report.checkpoint, last_failure=failure)


def _got_worse(report: Report) -> str | None:
    first, last = report.first_held_out_loss, report.last_held_out_loss
    if first is None or (last is not None and last <= first * _ROUNDING):
        return None
    end = "a value that is not finite" if last is None else f"{last:.4g}"
    return f"the model got worse: its held-out loss rose from {first:.4g} to {end}"


def _succeeds(pod: PodState, earlier: PodState) -> bool:
    """Then the report of a pod whose record lingers is old news."""
    is_later = pod.attempt > earlier.attempt or (earlier.terminating and not pod.terminating)
    return is_later and pod.owner_uid != earlier.owner_uid


def with_the_way_on(tally: Tally, status: TrainJobStatus) -> TrainJobStatus:
    """A failed run's message ends with its last checkpoint, and the command that resumes it."""
    plan, trainer = tally.plan, tally.plan.step(Role.TRAINER)
    if status.phase != Phase.FAILED or not trainer or not plan.has_checkpoints:
        return status
    if not tally.is_due(trainer) or status.reason == Reason.CLAIM_LOST:
        return status
    job = plan.job
    command = resume_command(job.name, None if tally.observed.is_local else job.metadata.namespace)
    if status.checkpoint:
        hint = f"The last checkpoint is of step {status.checkpoint}. To go on from it: {command}"
    elif status.lost_steps is None or status.restarts:  # a pod that vanished took its report along
        hint = f"To go on from the last checkpoint, if there is one: {command}"
    else:
        hint = f"It had no checkpoint yet. To try again: {command}"
        if status.claim and _certainly_saved_nothing(tally, status, trainer.name):
            empty = status.claim.model_copy(update={"contents": Contents.INPUTS.value})
            status = changed(status, claim=empty)
    cause = (status.message or "")[:_LONGEST_CAUSE].rstrip(".")
    return changed(status, message=f"{cause}. {hint}")


def _certainly_saved_nothing(tally: Tally, status: TrainJobStatus, trainer: str) -> bool:
    """The first rank publishes checkpoints, and a pod that is still stopping may yet save one."""
    pods = [p for p in tally.observed.pods if (p.step, p.trainjob_uid) == (trainer, tally.uid)]
    has_first = any(pod.index == 0 and pod.report for pod in pods)
    return has_first and all(pod.finished for pod in pods) and not status.resumes
