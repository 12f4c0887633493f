"""Checks that `shunter/export-to` still holds all of this job's results. It writes nothing.

Run as `python -m shunter_steps.export.verify`. Exit code 0 lets a client delete the job's PVC.
"""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from shunter.api.annotations import EXPORT_TO
from shunter.api.names import EXPORT_VARIABLE
from shunter_steps.core.step import StepError, log, run_step
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.base import MARKER, LocalFile, RemoteFile
from shunter_steps.storage.delivery import Destination, ExportedFile, is_log, open_destination


def verify(workspace: Workspace) -> None:
    if not (uri := os.environ.get(EXPORT_VARIABLE)):
        raise StepError(f"this job has no {EXPORT_TO}")
    # A user is waiting for the answer, so retry only once.
    with open_destination(uri) as destination, destination.storage.limit_retries(1):
        count = _check_export(destination, destination.local_results(workspace))
    log.info("%s holds all %d file(s) of this job's results", uri, count)


def _check_export(destination: Destination, results: Mapping[str, LocalFile]) -> int:
    uri, marker = destination.uri, destination.read_marker()
    if not marker or not marker.files:
        raise StepError(f"{uri} holds no export: {MARKER} is missing or lists no file")
    if marker.is_this_jobs is False:
        raise StepError(f"{uri} holds the results of {marker.owner}")
    if not marker.complete:
        raise StepError(f"the export to {uri} was interrupted")
    if marker.is_this_jobs is None and not results:
        raise StepError(f"{uri} names no job UID, and there are no results to compare it with")
    there = destination.files_beside(marker.files)
    # Logs are not compared with the PVC's: they have grown since the export.
    wanted = {*marker.files, *(name for name in results if not is_log(name))}
    if missing := sorted(wanted - (there.keys() & marker.files.keys())):
        raise StepError(f"{uri} lacks {len(missing)} file(s) of the results, such as {missing[0]}")

    def is_intact(name: str) -> bool:
        sent, local = marker.files[name], None if is_log(name) else results.get(name)
        if sent and marker.is_this_jobs:
            # The PVC may have a newer version. Retrained weights keep their size.
            is_current = not local or (local.size == sent.size and local.sha256 == sent.sha256)
            return is_current and _is_as_sent(destination, there[name], sent)
        return destination.has_content(there[name], local) if local else is_log(name)

    with ThreadPoolExecutor(4) as pool:
        for name, intact in zip(marker.files, pool.map(is_intact, marker.files), strict=True):
            if not intact:
                pool.shutdown(cancel_futures=True)
                raise StepError(f"{name} at {uri} differs from this job's")
    if destination.read_marker() != marker:
        raise StepError(f"the export at {uri} is being replaced")
    return len(marker.files)


def _is_as_sent(destination: Destination, listed: RemoteFile, sent: ExportedFile) -> bool:
    if listed.size != sent.size:
        return False
    is_same_object = bool(sent.etag) and listed.etag == sent.etag
    return is_same_object or destination.storage.sha256(listed) == sent.sha256


if __name__ == "__main__":
    run_step(lambda: verify(Workspace.from_environment()))
