"""Whether a failed Job is the TrainJob's own fault. Only then does a restart spend the budget."""

from datetime import datetime
from enum import IntEnum
from typing import NamedTuple

from shunter.api.base import Manifest
from shunter.lifecycle.failure import Cause, first_cause
from shunter.lifecycle.failure_policy import why_it_failed
from shunter.lifecycle.lost_pods import disruption
from shunter.lifecycle.observed import JobState, PodState
from shunter.lifecycle.step_states import Tally
from shunter.protocol.termination import ErrorKind

# A culprit that is slow to end is deleted and vanishes too, so that excuse must not last for ever.
_EXCUSES_IN_A_ROW = 5


class Blame(IntEnum):
    """Of several failed Jobs, the highest decides."""

    NOBODY = 0
    UNKNOWN_YET = 1
    THE_JOB = 2


class Verdict(NamedTuple):
    job: JobState
    blame: Blame
    text: str
    cause: Cause | None = None
    """Only if the job is to blame."""


def judge(tally: Tally, job: JobState, in_a_row: int, now: datetime) -> Verdict:
    pods, spec = tally.pods_of(job), tally.steps[job.step].jobs[0]["spec"]
    size = spec["parallelism"]
    cause = first_cause(job, list(filter(_is_witness, pods)), several=size > 1)
    trouble = cause and cause.trouble
    text = cause.text if cause else why_it_failed(tally, job, tally.observed.status)
    if trouble is ErrorKind.LASTING or _is_kubernetes_verdict(job, spec):
        return Verdict(job, Blame.THE_JOB, text, cause)
    if outside := next(filter(None, (disruption(pod, now) for pod in pods)), None):
        return Verdict(job, Blame.NOBODY, outside)

    remaining = [pod for pod in pods if not pod.terminating]
    if not cause and len(remaining) >= size and not all(pod.finished for pod in pods):
        return Verdict(job, Blame.UNKNOWN_YET, f"{job.step} failed")  # the pod's news is to come
    if not cause or trouble is ErrorKind.STOPPED:
        return Verdict(
            job, Blame.NOBODY, f"a pod of {job.step} was deleted, evicted or told to stop"
        )
    if not all(pod.finished for pod in pods):
        return Verdict(job, Blame.UNKNOWN_YET, text)  # one may be on a node that was just lost
    if trouble is ErrorKind.PEER_ERROR and len(remaining) < size and in_a_row < _EXCUSES_IN_A_ROW:
        return Verdict(job, Blame.NOBODY, f"a pod of {job.step} vanished, and its peers lost touch")
    return Verdict(job, Blame.THE_JOB, text, cause)


def _is_witness(pod: PodState) -> bool:
    """Kubernetes deletes a failed Job's other pods. Of those, only a fault of their own counts."""
    own_fault = pod.report and pod.report.trouble in (ErrorKind.LASTING, ErrorKind.ERROR)
    return bool(not pod.terminating or own_fault or (pod.exit and pod.exit.is_out_of_memory))


def _is_kubernetes_verdict(job: JobState, spec: Manifest) -> bool:
    """A step's own deadline or policy; or retries in place, after which the pod is deleted."""
    assert job.failure
    in_place = spec["template"]["spec"]["restartPolicy"] == "OnFailure"
    return bool(in_place or job.failure.reason != "BackoffLimitExceeded")
