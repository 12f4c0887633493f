"""Where a job's model is, or what it left in place of one."""

import filecmp
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from shunter.api.annotations import EXPORT_TO
from shunter.api.base import Manifest
from shunter.api.names import OUTPUT_PATH, Role
from shunter.api.status import Phase, Reason
from shunter.api.uris import FileUri, HubUri, Uri, parse_uri
from shunter.backends.base import Backend, BackendError, StoredJob
from shunter.backends.delivery import holds_results
from shunter.backends.local.backend import LocalBackend
from shunter.client.deletion_guard import has_trained
from shunter.lifecycle.retention import exported_to
from shunter.planning.plan import Plan


@dataclass(frozen=True)
class _Location:
    label: str
    value: str = ""
    """A path, URI or command to copy."""
    note: str = ""


def locations(backend: Backend, job: StoredJob, planned: Plan | None) -> list[Manifest]:
    """Empty until the job has trained to its end, unless its status is no longer known."""
    is_unknown = job.is_deleted or job.status.reason == Reason.DAMAGED
    if not job.is_over or not (is_unknown or has_trained(job, planned)):
        return []
    if not (results := backend.results(job)):
        note = f"None were kept. The job has no volume for {OUTPUT_PATH}."
        return [asdict(_Location("Results", note=note))]
    uri = exported_to(job.body, job.status)
    address = parse_uri(uri, EXPORT_TO) if uri else None
    if isinstance(backend, LocalBackend):
        has_model = _holds_model(Path(results))
        found = _on_this_machine(backend, job, Path(results))
    else:
        has_model = _makes_model(planned)
        found = _on_the_cluster(job, results, has_model)
    if isinstance(backend, LocalBackend) and isinstance(address, FileUri):
        found.append(_local_export(address.path, Path(results)))
    elif uri and address:
        found.append(_Location("Exported to", uri, _model_under(uri, address) if has_model else ""))
    return [asdict(location) for location in found]


def _holds_model(directory: Path) -> bool:
    return (directory / "model/config.json").is_file()


def _model_or_all(directory: Path) -> Path:
    return directory / "model" if _holds_model(directory) else directory


def _makes_model(planned: Plan | None) -> bool:
    """Only a pod could look into the PVC, so this goes by what the exporter writes."""
    if not planned or not planned.training or not planned.has_checkpoints:
        return False
    return bool(planned.step(Role.EXPORTER)) and not planned.training.parsed.synthetic


def _on_this_machine(backend: LocalBackend, job: StoredJob, results: Path) -> list[_Location]:
    if _holds_model(results):
        found = [_Location("Model", str(results / "model"), "Pass it to from_pretrained.")]
    elif any(results.glob("*")):
        found = [_Location("Results", str(results), "They have no model directory to load.")]
    else:
        found = [_Location("Results", note=f"There are none in the job's {OUTPUT_PATH}.")]
    if (results / "adapter/adapter_config.json").is_file():
        found.append(_Location("LoRA adapter", str(results / "adapter")))
    if job.is_deleted:
        found.append(_Location("Kept volume", str(results.parent)))
    if copy := backend.noted_copy(job):
        if _is_intact(copy, job):
            found.append(_Location("Copy", str(_model_or_all(copy))))
        else:
            found.append(_Location("Copy", note=f"The one in {copy} has changed or is gone."))
    return found


def _is_intact(copy: Path, job: StoredJob) -> bool:
    try:
        return holds_results(copy, job.uid)
    except (BackendError, OSError):
        return False


def _on_the_cluster(job: StoredJob, results: str, has_model: bool) -> list[_Location]:
    namespace, directory = job.body["metadata"]["namespace"], f"./{job.name}"
    command = shlex.join(["shunter", "results", "-n", namespace, job.reference, directory])
    if not has_model:
        note = f"It fetches whatever the job wrote to {OUTPUT_PATH}."
    elif job.phase == Phase.COMPLETE:
        note = f"The model is then in {directory}/model. Pass that to from_pretrained."
    else:
        note = f"If the exporter wrote the model, it is then in {directory}/model."
    return [_Location("Results", note=f"On {results}."), _Location("To fetch them", command, note)]


def _local_export(directory: Path, results: Path) -> _Location:
    """A summary holds its run's timings, so it tells this job's export from a later one's."""
    own, sent = results / "summary.json", directory / "summary.json"
    is_replaced = own.is_file() and not (sent.is_file() and filecmp.cmp(own, sent, shallow=False))
    if is_replaced or not directory.is_dir() or _holds_model(results) != _holds_model(directory):
        return _Location("Export", note=f"The one in {directory} has been replaced or is gone.")
    return _Location("Exported to", str(_model_or_all(directory)))


def _model_under(uri: str, address: Uri) -> str:
    if not isinstance(address, HubUri):
        return f"The model is in {uri.rstrip('/')}/model."
    given = {"revision": address.revision, "subfolder": address.path}
    arguments = [f'"{address.repository}"', *(f'{k}="{v}"' for k, v in given.items() if v)]
    return f"Load it with from_pretrained({', '.join(arguments)})."
