"""`decide`: the next status and actions. Deciding twice on the same facts changes nothing."""

from datetime import datetime

from shunter.api.errors import InvalidInput, Unsupported
from shunter.api.names import Role
from shunter.api.redaction import redact_text, secrets_in
from shunter.api.status import Phase, Reason, TrainJobStatus
from shunter.lifecycle.actions import Decision, Note, SuspendJob, changed, noted
from shunter.lifecycle.back_off import backing_off, pause_ends
from shunter.lifecycle.deadline import deadline, expired
from shunter.lifecycle.ending import clean_up, ended
from shunter.lifecycle.failure_policy import after_failure
from shunter.lifecycle.groundwork import lost_claim
from shunter.lifecycle.lost_pods import given_up
from shunter.lifecycle.moves import earlier_attempt_remains, next_moves
from shunter.lifecycle.observed import Observed
from shunter.lifecycle.progress import with_reports, with_the_way_on
from shunter.lifecycle.recovery import recover
from shunter.lifecycle.retention import tracked_claim
from shunter.lifecycle.sidecars import sidecar_wait, with_ended_jobs
from shunter.lifecycle.step_states import Tally
from shunter.lifecycle.suspension import follow_suspension
from shunter.lifecycle.waiting import describe
from shunter.planning.plan import Plan

MAX_MESSAGE = 1000


def decide(plan: Plan, observed: Observed, now: datetime) -> Decision:
    uid = plan.job.metadata.uid
    if observed.status.ending:
        return clean_up(uid, observed.status, observed, now)
    tally = Tally(plan, with_ended_jobs(plan, observed, now))
    try:
        decision = _next(tally, now)
    except InvalidInput as error:
        decision = Decision(refused(observed.status, error, now))
    jobs = [job for step in plan.steps for job in step.jobs[:1]]
    status = presentable(decision.status, jobs)
    if status.ending:
        return clean_up(uid, presentable(with_the_way_on(tally, status), None), observed, now)
    stuck, next_stuck = given_up(tally, now)
    return Decision(status, [*decision.actions, *stuck], _earliest(decision.wake_at, next_stuck))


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
        with_reports(tally, follow_suspension(plan.job, tally.observed.status, now)),
        claim=tracked_claim(tally),
        export_to=_export_to(tally),
        restarts=tally.attempt,
        finished_jobs=sorted(tally.finished) or None,
        jobs_status=tally.jobs_status(),
    )
    if (lost := lost_claim(plan, tally.observed)) and not _can_do_without(tally, status):
        ttl = plan.policies.ttl_seconds_after_finished
        return Decision(ended(status, Phase.FAILED, lost, now, ttl))
    if tally.failed:
        return _after_failure(tally, status, now)
    if tally.succeeded:
        note = Note(Reason.ALL_JOBS_COMPLETED, _results(plan, status))
        ttl = plan.policies.ttl_seconds_after_finished
        return Decision(ended(status, Phase.COMPLETE, note, now, ttl))
    if late := expired(plan.job, status, now):
        return Decision(late)
    if refusal and refusal.permanent:
        raise InvalidInput("", refusal.message)
    return _carry_on(tally, status, now)


def _can_do_without(tally: Tally, status: TrainJobStatus) -> bool:
    """Running pods keep a deleted PVC. The last step may yet send the results elsewhere."""
    if tally.succeeded:
        return bool(status.export_to)
    running = {job.name for job in tally.current.values() if job.is_running_for(tally.uid)}
    return all({*tally.finished, *running}.issuperset(s.job_names) for s in tally.plan.steps)


def _carry_on(tally: Tally, status: TrainJobStatus, now: datetime) -> Decision:
    job, refusal = tally.plan.job, tally.observed.refusal
    pause = None if job.spec.suspend else pause_ends(status, now)
    moves = list(next_moves(tally, status.resumes or 0, pausing=bool(pause)))
    notes = [move for move in moves if isinstance(move, Note)]
    actions = [move for move in moves if not isinstance(move, Note)]
    if refusal and (actions or refusal.leaves_claim_owned):
        notes.insert(0, Note(refusal.reason, refusal.message))
    note, stop_at = sidecar_wait(tally.plan, tally.observed) or (None, None)
    notes += [note] if note else []
    still_restarting = status.phase == Phase.RESTARTING and earlier_attempt_remains(tally)
    if not job.spec.suspend and not still_restarting:
        status = backing_off(status, pause) if pause else _described(tally, status, notes)
    return Decision(status, actions, _earliest(pause, stop_at, deadline(job, status)))


def _described(tally: Tally, status: TrainJobStatus, obstacles: list[Note]) -> TrainJobStatus:
    phase, note = describe(tally)
    if obstacles and not tally.current and not tally.finished:
        phase = Phase.PENDING
    return noted(status, phase, obstacles[0] if obstacles else note)


def _earliest(*times: datetime | None) -> datetime | None:
    return min(filter(None, times), default=None)


def _after_failure(tally: Tally, status: TrainJobStatus, now: datetime) -> Decision:
    judged = (recover if tally.plan.recovery else after_failure)(tally, status, now)
    if judged.ending or judged.restarts != status.restarts:
        # A new attempt is recorded before its Jobs are deleted, or a crash would grant a free one.
        return Decision(judged, wake_at=now)
    job = tally.plan.job
    waiting = status if job.spec.suspend else judged
    # The verdict may take a grace period, and a suspension must not wait for it.
    running = [j for j in tally.own if job.spec.suspend and j.is_running_for(tally.uid)]
    actions = [SuspendJob(j.name, j.uid) for j in running]
    return Decision(expired(job, waiting, now) or waiting, actions, deadline(job, status))


def _export_to(tally: Tally) -> str | None:
    """The annotation may change later, but the exporter goes by the one that it started with."""
    exporter = tally.plan.step(Role.EXPORTER)
    started = exporter and {*tally.current, *tally.finished} & set(exporter.job_names)
    return tally.observed.status.export_to if started else tally.plan.export_to


def _results(plan: Plan, status: TrainJobStatus) -> str:
    done = "all steps completed" + (f", but {status.warning}" if status.warning else "")
    if status.export_to:
        return f"{done}; the results are at {status.export_to}"
    if not plan.claim:
        return done
    folder = f", in its folder {plan.claim.folder}" if plan.claim.folder else ""
    return f'{done}; the results are on claim "{plan.claim.name}"{folder}'
