"""`shunter doctor`: checks a cluster, tries a tiny job on it, and writes a support bundle."""

import contextlib
import time
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import yaml

from shunter.api.errors import BackendError, InvalidInput
from shunter.api.redaction import redact_text
from shunter.api.status import Phase, Reason
from shunter.api.version import VERSION
from shunter.backends.base import StoredJob, unknown_runtime
from shunter.backends.kubernetes.backend import KubernetesBackend
from shunter.backends.kubernetes.connection import Connection, NamespacedApi
from shunter.backends.kubernetes.diagnosis import Diagnosis, Finding, Verdict
from shunter.cli.output import exit_on_signals, say
from shunter.client.submission import build_submission
from shunter.client.types import CustomTrainer, FileInitializer, Initializer
from shunter.options import Annotations

_RUNTIME = "torch-distributed"
_LOG_LINES = 2000
# These pass by themselves for a while, as a volume is provisioned or a node is added.
_STUCK_AFTER = {Reason.WAITING_FOR_IMAGE: 20, Reason.CREATION_REFUSED: 20}


def doctor(
    namespace: str | None, run: bool, storage_class: str | None, seconds: int, report: Path | None
) -> int:
    """Print each finding as it comes, and return the exit status."""
    exit_on_signals()
    backend = KubernetesBackend(Connection(), namespace)
    diagnosis, lines, verdicts = Diagnosis(backend.api), [], set()
    for findings in (
        diagnosis.findings(),
        _tiny_job(backend, storage_class, seconds) if run else (),
    ):
        for finding in findings:
            lines.append(redact_text(f"{finding.verdict:<8} {finding.check:<13} {finding.text}"))
            verdicts.add(finding.verdict)
            say(lines[-1])
    if report:
        _write_bundle(report, lines, diagnosis, backend)
        say(f"Wrote {report}")
    return int(Verdict.FAULT in verdicts)


def _on_each_node() -> None:
    import os
    import pathlib
    import time

    torch = __import__("torch.distributed")  # this runs in the pods, and the client has no torch
    torch.distributed.init_process_group("gloo")
    rank, workspace = torch.distributed.get_rank(), pathlib.Path(os.environ["SHUNTER_WORKSPACE"])
    (workspace / f"rank-{rank}").touch()
    torch.distributed.barrier()
    for _ in range(90):  # a network file system may show a new file late
        if {"rank-0", "rank-1"} <= {path.name for path in workspace.iterdir()}:
            break
        time.sleep(1)
    else:
        raise SystemExit("shunter: error: the nodes do not see each other's files on the PVC")
    __import__("shunter").update_trainjob_status(100)
    torch.distributed.destroy_process_group()


def _tiny_job(
    backend: KubernetesBackend, storage_class: str | None, seconds: int
) -> Iterator[Finding]:
    annotations = {"shunter/storage-size": "1Gi", "shunter/keep-claim": "false"}
    if backend.api.find("PersistentVolumeClaim", "initializer", absent=(403, 404)):
        annotations = {}
    annotations |= {"shunter/storage-class": storage_class} if storage_class else {}
    trainer = CustomTrainer(
        _on_each_node, num_nodes=2, resources_per_node={"cpu": 0.5, "memory": "1Gi"}
    )
    try:
        if not (runtime := backend.runtime(_RUNTIME)):
            raise unknown_runtime("runtime", _RUNTIME, backend.runtimes())
        initializer = Initializer(dataset=FileInitializer("file:///etc/hosts"))
        submission = build_submission(runtime, initializer, trainer, [Annotations(annotations)])
        metadata = submission.job.metadata.model_copy(
            update={"name": f"doctor-{submission.job.name}"}
        )
        backend.submit(
            replace(submission, job=submission.job.model_copy(update={"metadata": metadata}))
        )
    except (InvalidInput, BackendError) as error:
        yield Finding("A tiny job", Verdict.FAULT, str(error))
        return
    try:
        yield from _outcome(_followed(backend, metadata.name, seconds))
    finally:
        with contextlib.suppress(BackendError):
            backend.delete(backend.get(metadata.name), keep=False)


def _followed(backend: KubernetesBackend, name: str, seconds: int) -> StoredJob:
    """The job once it has failed, is stuck, or is complete and has had time to report."""
    started = changed = time.monotonic()
    reason, limits = None, {**_STUCK_AFTER, Reason.ALL_JOBS_COMPLETED: 10}
    while True:
        status, now = (job := backend.get(name)).status, time.monotonic()
        reason, changed = status.reason, changed if status.reason == reason else now
        is_stuck = any(reason == own and now - changed > limit for own, limit in limits.items())
        is_over = status.phase == Phase.FAILED or (status.ending and status.trainer_status)
        if is_over or is_stuck or now - started > seconds:
            return job
        time.sleep(0.5)


def _outcome(job: StoredJob) -> Iterator[Finding]:
    status = job.status
    if status.phase != Phase.COMPLETE:
        cause = status.message or "the operator has not taken it up; read the operator's log"
        yield Finding("A tiny job", Verdict.FAULT, f"it is {job.phase}: {cause}")
        return
    yield Finding("A tiny job", Verdict.OK, "two nodes pulled their image, met, and shared a PVC")
    if status.trainer_status:
        yield Finding("Progress", Verdict.OK, "the job's report arrived")
    else:
        fix = "let pods reach the Service shunter-operator on port 10443"
        yield Finding("Progress", Verdict.FAULT, f"the job's report did not arrive; {fix}")


def _write_bundle(
    path: Path, lines: list[str], diagnosis: Diagnosis, backend: KubernetesBackend
) -> None:
    """Only chosen fields go in. Specs, variables and jobs' messages and logs may hold secrets."""
    files = {"findings.txt": "\n".join([f"shunter {VERSION}", *lines, ""])}
    with contextlib.suppress(BackendError):
        fields = {"phase", "reason", "restarts", "jobs_status", "spans", "claim"}
        jobs = {
            job.name: job.status.model_dump(mode="json", include=fields) for job in backend.list()
        }
        files["jobs.yaml"] = yaml.safe_dump(jobs)
    with contextlib.suppress(BackendError):
        nodes = backend.api.connection.items("/api/v1/nodes")
        kept = [
            {key: node["status"].get(key) for key in ("allocatable", "conditions")}
            for node in nodes
        ]
        files["nodes.yaml"] = yaml.safe_dump(kept)
    with contextlib.suppress(BackendError):
        for pod in (pod for each in diagnosis.operators for pod in diagnosis.pods_of(each)):
            name, place = pod["metadata"]["name"], pod["metadata"]["namespace"]
            files[f"{name}.yaml"] = yaml.safe_dump(pod["status"])
            api, query = NamespacedApi(backend.api.connection, place), {"tailLines": _LOG_LINES}
            with contextlib.suppress(BackendError):
                log = api.connection.open("GET", f"{api.path('Pod', name)}/log", query).data
                files[f"{name}.log"] = log.decode(errors="replace")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as bundle:
        for name, text in files.items():
            bundle.writestr(name, redact_text(text))
