"""Says what a job that has not ended is doing, or what it is waiting for."""

from collections.abc import Iterator, Sequence

from shunter.api.names import Role
from shunter.api.status import Phase, Reason
from shunter.lifecycle.actions import Note
from shunter.lifecycle.failure import job_error
from shunter.lifecycle.observed import ClaimState, JobState, PodState
from shunter.lifecycle.step_states import Tally
from shunter.planning.initializer_claim import SHARED
from shunter.planning.plan import Step

# When steps run side by side, the first of these names the phase.
_PHASES = {
    Role.TRAINER: Phase.TRAINING,
    Role.DATASET: Phase.INITIALIZING,
    Role.MODEL: Phase.INITIALIZING,
    Role.PREPARE: Phase.PREPARING,
    Role.EXPORTER: Phase.EXPORTING,
}
_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


def describe(tally: Tally) -> tuple[Phase, Note]:
    steps = [s for s in tally.plan.steps if tally.is_due(s) or tally.unfinished_jobs(s)]
    roles = {step.role for step in steps}
    phase = next((phase for role, phase in _PHASES.items() if role in roles), Phase.RUNNING)
    jobs = [job for step in steps for job in tally.unfinished_jobs(step)]
    hindrances = (note for job in jobs for note in _hindrances(tally, job))
    return phase, next(hindrances, None) or _progress(tally, steps, jobs)


def _progress(tally: Tally, steps: Sequence[Step], jobs: Sequence[JobState]) -> Note:
    listed = " and ".join(step.name for step in steps)
    # A Job is not ready between its pod's end and its own.
    if jobs and all(job.ready or any(p.finished for p in tally.pods_of(job)) for job in jobs):
        return Note(Reason.STEP_RUNNING, f"running {listed}")
    return Note(Reason.STEP_STARTING, f"starting {listed}")


def _hindrances(tally: Tally, job: JobState) -> Iterator[Note]:
    pods = tally.pods_of(job)
    spec = tally.steps[job.step].jobs[0]["spec"]
    if len(pods) < spec["parallelism"] and (warning := tally.observed.warnings.get(job.uid)):
        yield Note(Reason.CREATION_REFUSED, f"{job.step} cannot create its pods: {warning}")
    for pod in pods:
        if pod.phase == "Pending" and (note := _pending(tally, pod)):
            yield note
    if not job.ready and spec.get("backoffLimit") != 0 and (error := job_error(job, pods)):
        yield Note(Reason.CONTAINER_RESTARTING, error)


def _pending(tally: Tally, pod: PodState) -> Note | None:
    warning = tally.observed.warnings.get(pod.uid) or ""
    if pod.reason in _IMAGE_REASONS:
        fix = "check the image's name and imagePullSecrets"
        return Note(Reason.WAITING_FOR_IMAGE, f"{pod.step} cannot pull: {pod.message}; {fix}")
    starting = pod.reason in ("ContainerCreating", "PodInitializing")
    if pod.reason.startswith("CreateContainer") or (starting and warning):
        cause = pod.message or warning
        if "secret" in cause.lower():
            fix = "the job goes on once that exists"
            return Note(Reason.WAITING_FOR_SECRET, f"{pod.step} waits: {cause}; {fix}")
        return Note(Reason.WAITING_FOR_POD, f"{pod.step} cannot start: {cause}")
    claims = (tally.observed.claims.get(name) for name in sorted(tally.plan.mounted_claims))
    for claim in claims:
        if claim and not claim.bound:
            failure = tally.observed.warnings.get(claim.uid)
            if failure or "volume" in pod.message.lower():
                return _unbound(claim, failure or pod.message)
    if pod.reason in ("Unschedulable", "SchedulingGated"):
        return Note(Reason.WAITING_FOR_NODE, f"{pod.step} has no node yet: {pod.message}")
    return None


def _unbound(claim: ClaimState, cause: str) -> Note:
    fix = "with shunter/storage-class set to a class that can provision it"
    if SHARED in claim.spec.get("accessModes", []):
        fix = (
            f"with one node or, as several nodes need {SHARED}, with such a class in "
            "shunter/storage-class or such a claim in shunter/claim"
        )
    problem = f'claim "{claim.name}" is not bound ({cause})'
    return Note(Reason.WAITING_FOR_CLAIM, f"{problem}; if that lasts, create the job anew {fix}")
