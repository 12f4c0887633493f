"""The locations of a job's model and results, as the page lists them."""

import filecmp
import shlex
from pathlib import Path

from shunter.api.annotations import EXPORT_TO
from shunter.api.base import Manifest
from shunter.api.names import OUTPUT_PATH, Role
from shunter.api.status import Phase, Reason
from shunter.api.uris import FileUri, HubUri, Uri, parse_uri
from shunter.backends.base import Backend, StoredJob
from shunter.backends.results import holds_results
from shunter.lifecycle.retention import exported_to
from shunter.planning.plan import Plan


def _location(label: str, value: str | Path = "", note: str = "") -> Manifest:
    """Return one row of the list. `value` is a path, URI or command to copy."""
    return {"label": label, "value": str(value), "note": note}


def locations(backend: Backend, job: StoredJob, planned: Plan | None) -> list[Manifest]:
    """Return the locations. A job that is known not to have trained has none."""
    is_unknown = job.is_deleted or job.status.reason == Reason.DAMAGED
    if not job.is_over or not (is_unknown or job.has_trained(planned)):
        return []
    if not (volume := backend.volume(job)):
        note = f"None were kept. The job has no volume for {OUTPUT_PATH}."
        return [_location("Results", note=note)]
    uri = exported_to(job.body, job.status)
    parsed = parse_uri(uri, EXPORT_TO) if uri else None
    if results := volume.results_path:
        has_model = _holds_model(results)
        found = _on_this_machine(job, results, volume.recorded_copy())
    else:
        has_model = _makes_model(planned)
        found = _on_the_cluster(job, volume.results, has_model)
    if results and isinstance(parsed, FileUri):
        found.append(_local_export(parsed.path, results))
    elif uri and parsed:
        found.append(_location("Exported to", uri, _model_under(uri, parsed) if has_model else ""))
    return found


def _holds_model(directory: Path) -> bool:
    return (directory / "model/config.json").is_file()


def _model_or_all(directory: Path) -> Path:
    return directory / "model" if _holds_model(directory) else directory


def _makes_model(planned: Plan | None) -> bool:
    """True if the plan's exporter writes a model. Looking into the PVC would need a pod."""
    if not planned or not planned.training or not planned.has_checkpoints:
        return False
    return bool(planned.step(Role.EXPORTER)) and not planned.training.parsed.synthetic


def _on_this_machine(job: StoredJob, results: Path, copy: Path | None) -> list[Manifest]:
    if _holds_model(results):
        found = [_location("Model", results / "model", "Pass it to from_pretrained.")]
    elif any(results.glob("*")):
        found = [_location("Results", results, "They have no model directory to load.")]
    else:
        found = [_location("Results", note=f"There are none in the job's {OUTPUT_PATH}.")]
    if (results / "adapter/adapter_config.json").is_file():
        found.append(_location("LoRA adapter", results / "adapter"))
    if job.is_deleted:
        found.append(_location("Kept volume", results.parent))
    if copy and holds_results(copy, job.uid):
        found.append(_location("Copy", _model_or_all(copy)))
    elif copy:
        found.append(_location("Copy", note=f"The one in {copy} has changed or is gone."))
    return found


def _on_the_cluster(job: StoredJob, results: str, has_model: bool) -> list[Manifest]:
    namespace, directory = job.body["metadata"]["namespace"], f"./{job.name}"
    command = shlex.join(["shunter", "results", "-n", namespace, job.reference, directory])
    if not has_model:
        note = f"It fetches whatever the job wrote to {OUTPUT_PATH}."
    elif job.phase == Phase.COMPLETE:
        note = f"The model is then in {directory}/model. Pass that to from_pretrained."
    else:
        note = f"If the exporter wrote the model, it is then in {directory}/model."
    return [_location("Results", note=f"On {results}."), _location("To fetch them", command, note)]


def _local_export(directory: Path, results: Path) -> Manifest:
    """Locate a file:// export. Its summary.json shows whether a later job has replaced it."""
    own, sent = results / "summary.json", directory / "summary.json"
    is_replaced = own.is_file() and not (sent.is_file() and filecmp.cmp(own, sent, shallow=False))
    if is_replaced or not directory.is_dir() or _holds_model(results) != _holds_model(directory):
        return _location("Export", note=f"The one in {directory} has been replaced or is gone.")
    return _location("Exported to", _model_or_all(directory))


def _model_under(uri: str, parsed: Uri) -> str:
    if not isinstance(parsed, HubUri):
        return f"The model is in {uri.rstrip('/')}/model."
    given = {"revision": parsed.revision, "subfolder": parsed.path}
    arguments = [f'"{parsed.repository}"', *(f'{k}="{v}"' for k, v in given.items() if v)]
    return f"Load it with from_pretrained({', '.join(arguments)})."
