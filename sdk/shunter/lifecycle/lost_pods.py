"""Pods that the cluster took away, or whose node no longer answers."""

from datetime import datetime, timedelta

from shunter.lifecycle.actions import Delete
from shunter.lifecycle.observed import PodState
from shunter.lifecycle.step_states import Tally
from shunter.protocol.termination import LOST_NODE_SECONDS

_KUBELETS_DELAY = timedelta(seconds=15)
# Without a DisruptionTarget condition, these are the kubelet's words for a pod's own excess.
_OVER_ITS_LIMITS = ("Evicted", "DeadlineExceeded")
# How a container has ended that its node cannot find any more.
_LOST_CONTAINER = ("Unknown", "ContainerStatusUnknown")


def disruption(pod: PodState, now: datetime) -> str | None:
    """What happened to the pod, if that was no fault of the job."""
    name = f"{pod.step}-{pod.index}"
    if pod.disruption:
        return f"{name} was taken away ({pod.disruption})"
    if _was_turned_away(pod):
        return f"{name} was turned away by its node ({pod.reason}: {pod.message})"
    if pod.exit and pod.exit.reason in _LOST_CONTAINER and not pod.reason and not pod.terminating:
        return f"the node of {name} was restarted"
    overdue = (due := _overdue_at(pod)) and due <= now
    if not pod.finished and (pod.lost_since or overdue):
        return f"the node of {name} does not answer"
    return None


def given_up(tally: Tally, now: datetime) -> tuple[list[Delete], datetime | None]:
    """Deletions of the pods that are stuck terminating, and when the next one will be."""
    stuck, times = [], []
    for pod in tally.observed.pods:
        if pod.finished or not (due := _overdue_at(pod)):
            continue
        if pod.lost_since and tally.plan.recovery:
            lost = datetime.fromisoformat(pod.lost_since)
            due = min(due, lost + timedelta(seconds=LOST_NODE_SECONDS))
        if due <= now:
            stuck.append(Delete("Pod", pod.name, pod.uid))
        else:
            times.append(due)
    return stuck, min(times, default=None)


def _was_turned_away(pod: PodState) -> bool:
    is_rejected = pod.message.startswith("Pod was rejected")  # as Evicted too, by a node in need
    return pod.phase == "Failed" and (is_rejected or pod.reason not in ("", *_OVER_ITS_LIMITS))


def _overdue_at(pod: PodState) -> datetime | None:
    return datetime.fromisoformat(pod.grace_ends) + _KUBELETS_DELAY if pod.grace_ends else None
