"""python -m shunter_steps.export.verify

Exits 0 only if `shunter/export-to` still holds this job's whole results. It writes nothing.
"""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from shunter.api.annotations import EXPORT_TO
from shunter.api.names import EXPORT_VARIABLE
from shunter_steps.core.step import StepError, log, run_step
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.destination import (
    MARKER,
    UPLOAD_RETRIES,
    Destination,
    LocalFile,
    StoredFile,
    connected,
    files_beside,
    is_log,
    local_results,
)
from shunter_steps.storage.marker import has_content, read_marker, stored_sha256

_SMALL = 16 * 2**20


def verify(workspace: Workspace) -> None:
    if not (uri := os.environ.get(EXPORT_VARIABLE)):
        raise StepError(f"this job has no {EXPORT_TO}")
    with connected(uri, workspace) as destination:
        count = _check_export(destination, uri, local_results(workspace, destination))
    log.info("%s holds all %d file(s) of this job's results", uri, count)


def _check_export(destination: Destination, uri: str, results: Mapping[str, LocalFile]) -> int:
    marker = read_marker(destination, uri)
    if not marker or not marker.files:
        raise StepError(f"{uri} holds no export: no {MARKER} there lists any file")
    if marker.is_this_jobs is False:
        raise StepError(f"{uri} holds the results of {marker.owner}")
    if not marker.complete:
        raise StepError(f"the export to {uri} was interrupted")
    if marker.is_this_jobs is None and not results:
        raise StepError(f"{uri} names no job's UID, and there are no results to compare it with")
    there = files_beside(destination, marker.files)
    # Logs have grown since, and `shunter export` adds to them.
    wanted = {*marker.files, *(name for name in results if not is_log(name))}
    if missing := sorted(wanted - (there.keys() & marker.files.keys())):
        raise StepError(f"{uri} lacks {len(missing)} file(s) of the results, such as {missing[0]}")

    def is_intact(name: str) -> bool:
        listed, sent = there[name], marker.files[name]
        local = None if is_log(name) else results.get(name)
        if sent and marker.is_this_jobs:
            return _is_as_sent(destination, name, listed, sent) and _is_current(sent, local)
        return has_content(destination, name, listed, local) if local else is_log(name)

    with ThreadPoolExecutor(4) as pool:
        for name, intact in zip(marker.files, pool.map(is_intact, marker.files), strict=True):
            if not intact:
                pool.shutdown(cancel_futures=True)
                raise StepError(f"{name} at {uri} differs from this job's")
    if read_marker(destination, uri) != marker:
        raise StepError(f"the export at {uri} is being replaced")
    return len(marker.files)


def _is_as_sent(destination: Destination, name: str, listed: StoredFile, sent: StoredFile) -> bool:
    if listed.size != sent.size:
        return False
    same_object = sent.etag and listed.etag == sent.etag
    return bool(same_object) or stored_sha256(destination, name, listed) == sent.sha256


def _is_current(sent: StoredFile, local: LocalFile | None) -> bool:
    """Whether the volume has not got a later version since."""
    if local is None:
        return True
    return local.size == sent.size and (local.size > _SMALL or local.sha256 == sent.sha256)


if __name__ == "__main__":
    os.environ[UPLOAD_RETRIES] = "1"  # someone is waiting
    run_step(lambda: verify(Workspace.from_environment()))
