"""Plans and jobs, for people."""

import sys
from datetime import timedelta
from time import time

from shunter.api.base import Manifest
from shunter.api.names import IN_PLACE_VARIABLE, Role
from shunter.api.redaction import redact
from shunter.api.status import StepStatus
from shunter.backends.base import Backend, StoredJob
from shunter.cli.figures import history_of, progress_text, training_figures
from shunter.cli.output import age, print_table, say
from shunter.planning.draft import env_value
from shunter.planning.initializers import STORAGE_URI
from shunter.planning.plan import Plan
from shunter.planning.resources import count_of
from shunter.protocol.history import History
from shunter.training.hardware import EFA

_COMMAND_WIDTH = 160


def print_plan(plan: Plan) -> None:
    say(f"TrainJob {plan.job.name}, on runtime {plan.job.spec.runtime_ref.name}")
    for claim in plan.claims:
        spec = claim["spec"]
        size = spec.get("resources", {}).get("requests", {}).get("storage")
        say(f"Claim {claim['metadata']['name']}: {size}, {', '.join(spec.get('accessModes', []))}")
    for name in sorted(plan.mounted_claims - {claim["metadata"]["name"] for claim in plan.claims}):
        say(f"Claim {name}: must exist")
    if plan.service:
        say(f"Service {plan.service['metadata']['name']}: headless")
    rows: list[tuple[object, ...]] = [("STEP", "PODS", "AFTER", "DOES")]
    # Together, because one container's command may repeat another's secret.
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
    """Where the runtime's name and numNodes do not say what a node gets."""
    if not (trainer := plan.step(Role.TRAINER)) or not plan.training:
        return None
    topology, efa = plan.training.topology, count_of(trainer.main, EFA)
    if not topology.device and not efa:
        return None
    on = f" on {topology.device}" if topology.device else ""
    return f"Each node: {topology.processes_per_node} process(es){on}, {efa} EFA interface(s)"


def _work(container: Manifest, role: Role | None) -> str:
    if address := env_value(container, STORAGE_URI):
        return f"{'link to' if env_value(container, IN_PLACE_VARIABLE) else 'fetch'} {address}"
    args = [] if role in (Role.PREPARE, Role.EXPORTER) else container.get("args", [])
    words = " ".join([*container.get("command", [container.get("image", "")]), *args]).split()
    line = " ".join(words)
    return line if len(line) <= _COMMAND_WIDTH else f"{line[:_COMMAND_WIDTH]}..."


def print_status(backend: Backend, job: StoredJob) -> None:
    status, history = job.status, history_of(backend, job)
    can_draw = sys.stdout.isatty() and sys.stdout.encoding.lower().startswith("utf")
    fields = {
        "Name": job.name,
        "Runtime": job.runtime_ref.name,
        "Age": age(job.body["metadata"]["creationTimestamp"]),
        "Phase": job.phase,
        "Reason": status.reason,
        "Message": status.message,
        "Progress": progress_text(status),
        **training_figures(status, history, drawn=can_draw),
        "Checkpoint": status.checkpoint and f"step {status.checkpoint}",
        "Restarts": status.restarts,
        "Lost steps": status.lost_steps,
        "Goodput": status.goodput and f"{status.goodput:.0%}",
        "Results": backend.results(job) if job.phase == "Complete" or job.is_deleted else None,
        "Exported to": status.export_to if job.phase == "Complete" else None,
    }
    print_table((f"{name}:", value) for name, value in fields.items() if value)
    if steps := status.jobs_status:
        say()
        rows = [(step.name, step_state(job, step), _time_in(step, history)) for step in steps]
        print_table([("STEP", "STATE", "TIME"), *rows])


def _time_in(step: StepStatus, history: History) -> str:
    if not (spans := [span for span in history.spans if span.step == step.name]):
        return ""
    seconds = sum(max(0, (span.ended or time()) - span.started) for span in spans)
    return f"{timedelta(seconds=round(seconds))}{', from the cache' if spans[-1].cached else ''}"


def step_state(job: StoredJob, step: StepStatus) -> str:
    states = {"failed": step.failed, "suspended": step.suspended, "running": step.active}
    idle = "done" if step.succeeded else "unfinished" if job.is_over else "waiting"
    return next((state for state, count in states.items() if count), idle)
