"""A step's log, by the step's name."""

import time
from collections.abc import Iterator

from shunter.api.errors import suggestion
from shunter.backends.base import Backend, NotFound, Pod, StoredJob

_POLL_SECONDS = 0.5


def newest_pods(backend: Backend, job: StoredJob) -> dict[str, Pod]:
    return {pod.label: pod for pod in backend.pods(job)}


def step_logs(backend: Backend, name: str, step: str, *, follow: bool) -> Iterator[str]:
    """When following, waits for the step's pod to start."""
    job = backend.job(name)
    _check_step(job, step)
    while True:
        pods = newest_pods(backend, job)
        pod = pods.get(step) or pods.get(f"{step}-0") or pods.get(step.removesuffix("-0"))
        if pod and (pod.state.phase != "Pending" or pod.state.exit):
            yield from backend.logs(job, pod, follow=follow)
            return
        if not follow or job.status.ending:
            peers = [name for name, p in pods.items() if step.startswith(f"{p.state.step}-")]
            if peers and not pod:
                raise NotFound("step", f'there is no pod "{step}"; use one of: {", ".join(peers)}')
            return
        time.sleep(_POLL_SECONDS)
        job = backend.job(name)


def _check_step(job: StoredJob, step: str) -> None:
    known = [entry.name for entry in job.status.jobs_status or []]
    if known and not any(step == name or step.startswith(f"{name}-") for name in known):
        raise NotFound("step", f'"{job.name}" has no step "{step}"; {suggestion(step, known)}')
