"""What a kubelet or an eviction writes into a pod's status."""

import json

EVICTED = {
    "type": "DisruptionTarget",
    "status": "True",
    "reason": "EvictionByEvictionAPI",
    "message": "evicting",
}


def report(**fields):
    """A trainer's termination message."""
    return json.dumps({"shunter_report": 1, **fields})


def ended_pod(pod, code, message="", reason="Error", time=None):
    """The status that a kubelet gives a pod whose container has ended."""
    ended = {"exitCode": code, "message": message, "reason": reason, "finishedAt": time}
    container = {"name": pod["spec"]["containers"][0]["name"], "state": {"terminated": ended}}
    required = {"image": "", "imageID": "", "ready": False, "restartCount": 0}
    return {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container | required]}
