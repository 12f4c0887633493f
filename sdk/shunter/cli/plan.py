"""`shunter plan`, which shows what the operator would create for a job."""

from pathlib import Path

from shunter.api.base import Manifest
from shunter.api.documents import read_job_files
from shunter.api.errors import InvalidInput
from shunter.api.names import IN_PLACE_VARIABLE, Role
from shunter.api.redaction import redact
from shunter.backends.base import ShippedRuntimes, Submission, runtime_for
from shunter.backends.local.preflight import with_absolute_uris
from shunter.cli.estimate import estimate, print_estimate
from shunter.cli.output import Format, print_manifest, print_table, say
from shunter.planning.draft import env_value
from shunter.planning.initializers import STORAGE_URI
from shunter.planning.plan import Plan, preview
from shunter.planning.resources import count_of
from shunter.planning.snapshot import snapshot
from shunter.training.hardware import EFA

_COMMAND_WIDTH = 160


def show_plan(
    files: list[Path], form: Format | None, device: str | None, model_config: Path | None
) -> None:
    given = read_job_files(files)
    job = with_absolute_uris(given.job, given.folder)
    runtime = runtime_for(Submission(job, given.runtimes), ShippedRuntimes())
    planned = preview(job, runtime)
    needs = estimate(planned, device, model_config)
    if form:
        items = [snapshot(job, runtime), *planned.objects()]
        print_manifest({"apiVersion": "v1", "kind": "List", "items": items}, form)
    else:
        print_plan(planned)
        print_estimate(planned, needs)
    if device and needs and (verdict := needs.verdict) and verdict.impossible:
        raise InvalidInput("--device", verdict.message)


def print_plan(plan: Plan) -> None:
    say(f"TrainJob {plan.job.name}, on runtime {plan.job.spec.runtime_ref.name}")
    for pvc in plan.claims:
        spec = pvc["spec"]
        size = spec.get("resources", {}).get("requests", {}).get("storage")
        say(f"PVC {pvc['metadata']['name']}: {size}, {', '.join(spec.get('accessModes', []))}")
    for name in sorted(plan.mounted_claims - {pvc["metadata"]["name"] for pvc in plan.claims}):
        say(f"PVC {name}: must exist")
    if plan.service:
        say(f"Service {plan.service['metadata']['name']}: headless")
    rows: list[tuple[object, ...]] = [("STEP", "PODS", "AFTER", "DOES")]
    # Redact them together, as one container's command may repeat another's secret.
    mains, _ = redact([[step.main for step in plan.steps], plan.objects()])
    for step, main in zip(plan.steps, mains, strict=True):
        pods = sum(job["spec"]["parallelism"] for job in step.jobs)
        after = ", ".join(dependency.name for dependency in step.depends_on) or "-"
        rows.append((step.name, pods, after, _work(main, step.role) if pods else "-"))
    if line := _devices(plan):
        say(line)
    if plan.export_to:
        say(f"Export to {plan.export_to}")
    say()
    print_table(rows)


def _devices(plan: Plan) -> str | None:
    """Describe each node's devices, if the job has a named device or EFA."""
    if not (trainer := plan.step(Role.TRAINER)) or not plan.training:
        return None
    topology, efa = plan.training.topology, count_of(trainer.main, EFA)
    if not topology.device and not efa:
        return None
    on = f" on {topology.device}" if topology.device else ""
    return f"Each node: {topology.processes_per_node} process(es){on}, {efa} EFA interface(s)"


def _work(container: Manifest, role: Role | None) -> str:
    if uri := env_value(container, STORAGE_URI):
        return f"{'link to' if env_value(container, IN_PLACE_VARIABLE) else 'fetch'} {uri}"
    args = [] if role in (Role.PREPARE, Role.EXPORTER) else container.get("args", [])
    words = " ".join([*container.get("command", [container.get("image", "")]), *args]).split()
    line = " ".join(words)
    return line if len(line) <= _COMMAND_WIDTH else f"{line[:_COMMAND_WIDTH]}..."
