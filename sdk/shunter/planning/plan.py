"""`plan`: everything that a TrainJob will get, and the order in which it gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shunter.api.annotations import Annotations, read_annotations
from shunter.api.errors import InvalidInput
from shunter.api.layout import ENGINE_MODULES, LAYOUT_VARIABLE, Engine, Layout
from shunter.api.model import Manifest
from shunter.api.names import GPUS_VARIABLE, INITIALIZER_VOLUME, Role
from shunter.api.runtime import Dependency, JobSetSpec, Runtime
from shunter.api.status import ClaimChoice
from shunter.api.trainjob import TrainJob
from shunter.planning.claim_mounts import initializer_volumes, mount_claim
from shunter.planning.claim_templates import DeclaredClaim, attach_volumes, declared_claims
from shunter.planning.companions import COMPANIONS, follow_trainer
from shunter.planning.draft import StepDraft, draft_steps, env_value, set_env, step_with_role
from shunter.planning.efa import configure_efa
from shunter.planning.export import configure_export
from shunter.planning.in_place import read_in_place
from shunter.planning.initializer_claim import (
    SHARED,
    ExistingClaim,
    choose_claim,
    initializer_claim,
)
from shunter.planning.initializers import configure_initializers
from shunter.planning.jobs import build_jobs, headless_service
from shunter.planning.neuron import configure_neuron, is_trainium
from shunter.planning.patching import apply_patches, jobset_metadata, step_patches
from shunter.planning.pod_group import form_pod_group, gang
from shunter.planning.pretraining import configure_pretraining
from shunter.planning.progress import DEFAULT_ADDRESS, with_reporting
from shunter.planning.recovery import Recovery, configure_recovery
from shunter.planning.resources import gpu_count, tolerate_accelerator_taints
from shunter.planning.runtime_checks import check_runtime, refuse_exclusive_placement
from shunter.planning.torch_policy import add_shared_memory, process_count
from shunter.planning.trainer import TIDY_HEAP, Training, configure_trainer


@dataclass(frozen=True)
class Step:
    name: str
    role: Role | None
    depends_on: Sequence[Dependency]
    jobs: Sequence[Manifest]
    in_pod_group: bool

    @property
    def job_names(self) -> list[str]:
        return [job["metadata"]["name"] for job in self.jobs]

    @property
    def main(self) -> Manifest:
        """The container that the step's role speaks of, or else its first."""
        containers: list[Manifest] = self.jobs[0]["spec"]["template"]["spec"]["containers"]
        name = self.role and self.role.container
        return next((c for c in containers if c["name"] == name), containers[0])


@dataclass(frozen=True)
class Plan:
    job: TrainJob
    policies: JobSetSpec
    claim: ClaimChoice | None
    claims: Sequence[Manifest]
    """To be created."""
    mounted_claims: frozenset[str]
    service: Manifest | None
    pod_group: Manifest | None
    steps: Sequence[Step]
    processes_per_node: int | None
    training: Training | None
    export_to: str | None
    recovery: Recovery | None

    @property
    def has_checkpoints(self) -> bool:
        return bool(self.training and self.training.layout.engine is not Engine.OTHER)

    def step(self, role: Role) -> Step | None:
        return next((step for step in self.steps if step.role is role), None)

    def objects(self) -> list[Manifest]:
        jobs = [with_reporting(job, DEFAULT_ADDRESS) for step in self.steps for job in step.jobs]
        return list(filter(None, [*self.claims, self.service, self.pod_group, *jobs]))


def plan(
    job: TrainJob, runtime: Runtime, claims: Mapping[str, ExistingClaim] | None = None
) -> Plan:
    """`claims` are those of the namespace. They matter until the status records a choice."""
    annotations = job_annotations(job, runtime)
    check_runtime(runtime)
    spec = runtime.spec.template.spec
    steps = draft_steps(runtime)
    declared = declared_claims(runtime, steps)
    training = _apply_job(job, runtime, steps)
    configure_export(job, annotations, steps)
    for step in steps:
        attach_volumes(job, step, declared)
        tolerate_accelerator_taints(step)

    initializer = declared.pop(INITIALIZER_VOLUME, None)
    choice = _choice(job, annotations, steps, initializer, claims or {})
    new_claims = [claim.manifest(job) for claim in declared.values()]
    if choice:
        mount_claim(steps, choice)
        if choice.created:
            new_claims.insert(0, initializer_claim(job, choice, annotations, initializer))

    recovery = configure_recovery(job, spec, annotations, training, steps)
    jobset = jobset_metadata(job, runtime)
    for metadata in [jobset, *(step.template.get("metadata", {}) for step in steps)]:
        refuse_exclusive_placement(metadata.get("annotations"))
    group_policy = runtime.spec.pod_group_policy
    members = gang(steps) if group_policy else []
    pod_group = group_policy and form_pod_group(job, group_policy, members, jobset)
    jobs = build_jobs(job, spec, steps)
    return Plan(
        job=job,
        policies=spec,
        claim=choice,
        claims=new_claims,
        mounted_claims=_mounted_claims(steps),
        service=headless_service(job, spec),
        pod_group=pod_group or None,
        steps=[Step(s.name, s.role, s.depends_on, jobs[s.name], s in members) for s in steps],
        processes_per_node=process_count(step_with_role(steps, Role.TRAINER)),
        training=training,
        export_to=annotations.export_to,
        recovery=recovery,
    )


def preview(job: TrainJob, runtime: Runtime) -> Plan:
    """The plan in a namespace that has no claim but the one that the job may name."""
    named = job_annotations(job, runtime).claim
    fresh = job.model_copy(update={"status": None})
    return plan(fresh, runtime, {named: ExistingClaim([SHARED], {})} if named else {})


def job_annotations(job: TrainJob, runtime: Runtime) -> Annotations:
    return read_annotations((runtime.metadata.annotations or {}) | (job.metadata.annotations or {}))


def _apply_job(job: TrainJob, runtime: Runtime, steps: Sequence[StepDraft]) -> Training | None:
    patches = step_patches(job, steps)
    trainer = step_with_role(steps, Role.TRAINER)
    companions = [step for step in steps if trainer and step.role in COMPANIONS]
    for step in steps:
        if step not in companions:
            apply_patches(step, patches)
    configure_initializers(job, steps)
    if not trainer:
        if job.spec.trainer and job.spec.trainer.manifest():
            problem = f'runtime "{runtime.name}" has no step with the ancestor label "trainer"'
            raise InvalidInput("spec.trainer", f"{problem}; label one, or remove this")
        return None

    training = configure_trainer(job, runtime, trainer, steps)
    if companions:
        set_env(
            trainer.main, [{"name": LAYOUT_VARIABLE, "value": training.layout.model_dump_json()}]
        )
    for step in companions:
        follow_trainer(step, trainer, training.settings)
        apply_patches(step, patches)
    read_in_place(steps)
    if training.layout.engine in ENGINE_MODULES.values() and training.parsed.pretrain:
        configure_pretraining(job, training.parsed, steps)
    _equip(job, runtime, trainer, training.layout)
    return training


def _equip(job: TrainJob, runtime: Runtime, trainer: StepDraft, layout: Layout) -> None:
    """What concerns devices comes last, so that `prepare` and `exporter` inherit none of it."""
    if is_trainium(runtime):
        configure_neuron(trainer)
    elif layout.engine is not Engine.OTHER:
        # With the count, the trainer fails if CUDA does not start, and does not train on the CPU.
        gpus = gpu_count(trainer.main)
        for name, value in ({GPUS_VARIABLE: str(gpus)} if gpus else TIDY_HEAP).items():
            set_env(trainer.main, [{"name": name, "value": env_value(trainer.main, name) or value}])
    configure_efa(job.name, trainer, layout)
    if runtime.spec.ml_policy and runtime.spec.ml_policy.torch:
        add_shared_memory(trainer)


def _choice(
    job: TrainJob,
    annotations: Annotations,
    steps: Sequence[StepDraft],
    declared: DeclaredClaim | None,
    claims: Mapping[str, ExistingClaim],
) -> ClaimChoice | None:
    users = [step for step in steps if initializer_volumes(step)]
    if not users:
        return None
    if job.status and job.status.claim:
        return job.status.claim
    nodes = max(step.pods_per_job * step.replicas for step in users)
    return choose_claim(job, annotations, declared, nodes, claims)


def _mounted_claims(steps: Sequence[StepDraft]) -> frozenset[str]:
    volumes = [volume for step in steps for volume in step.pod.get("volumes", [])]
    return frozenset(
        volume["persistentVolumeClaim"]["claimName"]
        for volume in volumes
        if "persistentVolumeClaim" in volume
    )
