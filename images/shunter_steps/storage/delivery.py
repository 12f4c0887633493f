"""Sends the results to `shunter/export-to`, which never holds a mix of two exports."""

import json
import os
import random
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import PurePosixPath
from secrets import token_hex

from shunter.api.names import EXPORT_VARIABLE, JOB_VARIABLE
from shunter.protocol.export import JOB_UID_VARIABLE
from shunter_steps.core.step import StepError, job_name, log
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.destination import (
    UPLOAD_PREFIX,
    Conflict,
    Destination,
    LocalFile,
    StoredFile,
    Upload,
    connected,
    local_results,
    patiently,
)
from shunter_steps.storage.marker import MODEL_CONFIGS, SUMMARY, Marker, replaceable_files

# The last job whose `prepare` chose this destination. It reserves nothing: that job may fail.
_PLANNED = ".shunter-export-planned.json"
_ROUNDS = 8


def check_destination(workspace: Workspace) -> None:
    """Fails before training if the export would."""
    if not (uri := os.environ.get(EXPORT_VARIABLE)):
        return
    job, uid = os.environ.get(JOB_VARIABLE), os.environ.get(JOB_UID_VARIABLE)
    note = json.dumps({"job": job, "uid": uid}).encode()
    with connected(uri, workspace) as destination:
        patiently(destination.open)
        earlier = replaceable_files(destination, uri)
        if patiently(destination.read, _PLANNED) not in (None, note):
            log.warning("Warning: another job chose %s too; the first to finish gets it", uri)
        if earlier:  # replacing takes the right to delete
            patiently(destination.delete, _PLANNED)
        patiently(destination.write, _PLANNED, note)
        if patiently(destination.read, _PLANNED) is None:
            raise StepError(f"{uri} can be written but not read; allow reading it too")
    log.info("The results will go to %s%s", uri, ", in place of those there" if earlier else "")


def deliver(workspace: Workspace) -> None:
    if not (uri := os.environ.get(EXPORT_VARIABLE)):
        return
    try:
        with connected(uri, workspace) as destination:
            patiently(destination.open)
            send(destination, uri, local_results(workspace, destination))
    except StepError as error:
        again = f"`shunter export {job_name()}` sends them"
        raise StepError(f"{error}. The results are safe: {again}") from None
    log.info("The results are at %s", uri)


def send(destination: Destination, uri: str, files: Mapping[str, LocalFile]) -> None:
    own = f"{UPLOAD_PREFIX}{os.environ.get(JOB_UID_VARIABLE, '')}-"
    replacing = bool(replaceable_files(destination, uri, files))
    log.info("Sending %d file(s) to %s", len(files), uri)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda file: file.sha256, files.values()))
    patiently(destination.discard_uploads, own)  # each attempt that was killed has left a copy
    for number in range(1, _ROUNDS + 1):
        upload = destination.new_upload(own + token_hex(8), files)
        try:
            patiently(upload.transfer, replacing)
            _replace(destination, uri, files, upload)
            break
        except Conflict as conflict:
            if number == _ROUNDS:
                raise
            log.warning("%s. Starting again", conflict)
        finally:
            with suppress(StepError):
                upload.discard()
        time.sleep(random.uniform(0, 2**number / 4))  # or two would fence each other again
        replacing = bool(replaceable_files(destination, uri, files))
    with suppress(StepError):
        destination.delete(_PLANNED)


def _replace(
    destination: Destination, uri: str, files: Mapping[str, LocalFile], upload: Upload
) -> None:
    """All of the earlier export goes before any of the new one appears."""
    replaceable_files(destination, uri, files)  # so that a job that is refused fences nobody off
    patiently(upload.fence_others)
    earlier = replaceable_files(destination, uri, files)
    names = dict.fromkeys([*earlier, *files])
    patiently(upload.begin, Marker.of_this_job(names, complete=False).encode())
    for name in sorted(earlier, key=_turn, reverse=True):
        patiently(upload.remove, name, earlier[name])
    sent = {
        name: StoredFile(files[name].size, files[name].sha256, patiently(upload.publish, name))
        for name in sorted(files, key=_turn)
    }
    patiently(upload.commit, Marker.of_this_job(sent, complete=True).encode())


def _turn(name: str) -> int:
    """What makes a directory load, or shows it to be whole, is the last in and the first out."""
    last = [*MODEL_CONFIGS, SUMMARY]
    base = PurePosixPath(name).name
    return last.index(base) if base in last else -1
