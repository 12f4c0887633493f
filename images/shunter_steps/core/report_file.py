"""Writes the pod's termination message. The watchdog imports this, so it must stay light."""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any

_TROUBLES = ("lasting", "error", "killed", "stopped", "stalled", "echo", None)
_LONGEST_MESSAGE = 600  # the kubelet keeps 4,096 bytes, and JSON may take six for a character


def update_report(**fields: Any) -> None:
    """All ranks of a pod share the file. Of their troubles it keeps the first of the worst kind."""
    if not (path := os.environ.get("SHUNTER_REPORT")):
        return
    if "message" in fields:
        fields["message"] = fields["message"][:_LONGEST_MESSAGE]
    with contextlib.suppress(OSError), Path(path).open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        try:
            report = json.load(file)
        except ValueError:
            report = {"shunter_report": 1}
        known, new = (_TROUBLES.index(side.get("trouble")) for side in (report, fields))
        # Once a rank has stalled, it is torchrun that stops its neighbours.
        is_echo = (report.get("trouble"), fields.get("trouble")) == ("stalled", "stopped")
        if "trouble" not in fields or (new < known and not is_echo):
            file.truncate(0)
            file.write(json.dumps(report | fields))
