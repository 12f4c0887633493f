"""`decide`: the next status and actions. Deciding twice on the same facts changes nothing."""

from dataclasses import replace
from datetime import datetime

from shunter.api.errors import InvalidInput, Unsupported
from shunter.api.names import Role
from shunter.api.secrecy import redact_text, secrets_in
from shunter.api.status import Phase, Reason, TrainJobStatus
from shunter.lifecycle.deadline import deadline, expired
from shunter.lifecycle.decision import (
    Decision,
    Note,
    changed,
    noted,
)
from shunter.lifecycle.ending import clean_up, ended
from shunter.lifecycle.failure_policy import after_failure
from shunter.lifecycle.moves import earlier_attempt_remains, next_moves
from shunter.lifecycle.observed import Observed
from shunter.lifecycle.suspension import follow_suspension
from shunter.lifecycle.tally import Tally
from shunter.lifecycle.waiting import describe
from shunter.planning.plan import Plan

MAX_MESSAGE = 1000


def decide(plan: Plan, observed: Observed, now: datetime) -> Decision:
    uid = plan.job.metadata.uid
    if observed.status.ending:
        return clean_up(uid, observed.status, observed, now)
    tally = Tally(plan, observed)
    try:
        decision = _next(tally, now)
    except InvalidInput as error:
        decision = Decision(refused(observed.status, error, now))
    status = presentable(decision.status, [job for step in plan.steps for job in step.jobs])
    return (
        clean_up(uid, status, observed, now) if status.ending else replace(decision, status=status)
    )


def refused(status: TrainJobStatus, error: InvalidInput, now: datetime) -> TrainJobStatus:
    reason = Reason.NOT_SUPPORTED if isinstance(error, Unsupported) else Reason.INVALID
    return ended(status, Phase.FAILED, Note(reason, str(error)), now)


def presentable(status: TrainJobStatus, source: object) -> TrainJobStatus:
    """Messages quote logs and the API server, so cut them short and hide `source`'s secrets."""
    if not status.message:
        return status
    message = redact_text(status.message, secrets_in(source))[:MAX_MESSAGE]
    conditions = status.conditions and [
        condition.model_copy(update={"message": message}) for condition in status.conditions
    ]
    return changed(status, message=message, conditions=conditions)


def _next(tally: Tally, now: datetime) -> Decision:
    plan, refusal = tally.plan, tally.observed.refusal
    status = changed(
        follow_suspension(plan.job, tally.observed.status, now),
        claim=plan.claim,
        export_to=_export_to(tally),
        restarts=tally.attempt,
        finished_jobs=sorted(tally.finished) or None,
        jobs_status=tally.jobs_status(),
    )
    if tally.failed:
        # A new attempt is recorded before its Jobs are deleted, or a crash would grant a free one.
        return Decision(after_failure(tally, status, now), wake_at=now)
    if tally.succeeded:
        note = Note(Reason.ALL_JOBS_COMPLETED, _results(plan, status.export_to))
        ttl = plan.policies.ttl_seconds_after_finished
        return Decision(ended(status, Phase.COMPLETE, note, now, ttl))
    if late := expired(plan.job, status, now):
        return Decision(late)
    if refusal and refusal.permanent:
        raise InvalidInput("", refusal.message)

    moves = list(next_moves(tally))
    notes = [move for move in moves if isinstance(move, Note)]
    actions = [move for move in moves if not isinstance(move, Note)]
    if refusal and actions:
        notes.insert(0, Note(Reason.CREATION_REFUSED, refusal.message))
    still_restarting = status.phase == Phase.RESTARTING and earlier_attempt_remains(tally)
    if not plan.job.spec.suspend and not still_restarting:
        phase, note = describe(tally)
        if notes and not tally.current and not tally.finished:
            phase = Phase.PENDING
        status = noted(status, phase, notes[0] if notes else note)
    return Decision(status, actions, deadline(plan.job, status))


def _export_to(tally: Tally) -> str | None:
    """The annotation may change later, but the exporter goes by the one that it started with."""
    exporter = tally.plan.step(Role.EXPORTER)
    started = exporter and {*tally.current, *tally.finished} & set(exporter.job_names)
    return tally.observed.status.export_to if started else tally.plan.export_to


def _results(plan: Plan, export_to: str | None) -> str:
    if export_to:
        return f"all steps completed; the results are at {export_to}"
    if not plan.claim:
        return "all steps completed"
    folder = f", in its folder {plan.claim.folder}" if plan.claim.folder else ""
    return f'all steps completed; the results are on claim "{plan.claim.name}"{folder}'
