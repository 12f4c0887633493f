"""`plan`: everything that a TrainJob will get, and the order in which it gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from shunter.api.annotations import (
    EXPORT_TO,
    Annotations,
    annotation_field,
    read_annotations,
    without_faulty,
)
from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.names import GPUS_VARIABLE, INITIALIZER_VOLUME, Role
from shunter.api.runtime import Dependency, JobSetSpec, Runtime
from shunter.api.status import ClaimChoice
from shunter.api.trainjob import TrainJob
from shunter.planning.annotation_checks import (
    check_annotations,
    check_storage_annotations,
    misplaced_annotations,
)
from shunter.planning.claim_mounts import add_workspace, initializer_volumes, mount_claim
from shunter.planning.claim_templates import DeclaredClaim, attach_volumes, declared_claims
from shunter.planning.companions import COMPANIONS, follow_trainer
from shunter.planning.directories import make_directories
from shunter.planning.draft import StepDraft, draft_steps, env_value, set_env, step_with_role
from shunter.planning.efa import configure_efa
from shunter.planning.export import configure_export, mark_temporary_export
from shunter.planning.in_place import read_in_place
from shunter.planning.initializer_claim import (
    SHARED,
    ExistingClaim,
    choose_claim,
    initializer_claim,
)
from shunter.planning.initializers import configure_initializers
from shunter.planning.jobs import build_jobs, headless_service
from shunter.planning.kueue import without_admission
from shunter.planning.neuron import configure_neuron, is_trainium
from shunter.planning.patching import apply_patches, jobset_metadata, step_patches
from shunter.planning.placement import place_steps
from shunter.planning.pod_group import form_pod_group, gang
from shunter.planning.pod_user import with_default_user
from shunter.planning.pretraining import configure_pretraining
from shunter.planning.progress import DEFAULT_ADDRESS, with_reporting
from shunter.planning.recovery import Recovery, configure_recovery
from shunter.planning.resources import complete_devices, gpu_count, tolerate_accelerator_taints
from shunter.planning.runtime_checks import check_runtime, refuse_exclusive_placement
from shunter.planning.secret_variables import mark_secret_variables
from shunter.planning.storage import BoundClaim, Storage
from shunter.planning.torch_policy import add_shared_memory, process_count
from shunter.planning.trainer import TIDY_HEAP, Training, configure_trainer
from shunter.training.topology import OWN_CODE, TOPOLOGY_VARIABLE, Topology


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
    ignored: Sequence[InvalidInput] = ()
    """The annotations for which a new job would be refused. One that has started goes on."""

    @property
    def has_checkpoints(self) -> bool:
        return bool(self.training and not self.training.topology.runs_own_code)

    def step(self, role: Role) -> Step | None:
        return next((step for step in self.steps if step.role is role), None)

    def objects(self) -> list[Manifest]:
        jobs = [
            with_default_user(with_reporting(job, DEFAULT_ADDRESS), {})
            for step in self.steps
            for job in step.jobs
        ]
        return list(filter(None, [*self.claims, self.service, self.pod_group, *jobs]))


def plan(
    job: TrainJob,
    runtime: Runtime,
    claims: Mapping[str, ExistingClaim] | None = None,
    storage: Storage | None = None,
    *,
    accepted: bool = False,
) -> Plan:
    """`claims` are those of the namespace. They matter until the status records a choice.

    A job is `accepted` once it has started, and no annotation can stop it from then on.
    """
    accepted = accepted or _has_started(job)
    ignored = list(islice(misplaced_annotations(job, runtime), 1))
    if ignored and not accepted:
        raise ignored[0]
    # A finished job is planned for an export that someone asks for now.
    strict = [EXPORT_TO] if job.status and job.status.ending else []
    if accepted:
        given = job.metadata.annotations or {}
        sound, faults = without_faulty({k: v for k, v in given.items() if k not in strict})
        job = _annotated(job, sound | {key: given[key] for key in strict if key in given})
        ignored += faults
    while True:
        try:
            planned = _plan(job, runtime, claims or {}, storage or Storage(), accepted=accepted)
        except InvalidInput as error:
            given = job.metadata.annotations or {}
            rest = {
                k: v for k, v in given.items() if k in strict or annotation_field(k) != error.field
            }
            if not accepted or rest == given:
                raise
            job = _annotated(job, rest)
            ignored.append(error)
        else:
            return replace(planned, ignored=ignored)


def _has_started(job: TrainJob) -> bool:
    return bool(job.status and job.status.jobs_status)


def _annotated(job: TrainJob, annotations: dict[str, str]) -> TrainJob:
    if annotations == (job.metadata.annotations or {}):
        return job
    metadata = job.metadata.model_copy(update={"annotations": annotations})
    return job.model_copy(update={"metadata": metadata})


def _plan(
    job: TrainJob,
    runtime: Runtime,
    claims: Mapping[str, ExistingClaim],
    storage: Storage,
    *,
    accepted: bool,
) -> Plan:
    annotations = job_annotations(job, runtime)
    check_runtime(runtime)
    spec = runtime.spec.template.spec
    steps = draft_steps(runtime)
    declared = declared_claims(runtime, steps)
    training = _apply_job(job, runtime, steps, accepted=accepted)
    check_annotations(job, runtime, steps, training.topology.engine if training else OWN_CODE)
    configure_export(job, annotations, steps)
    for step in steps:
        attach_volumes(job, step, declared)
        complete_devices(step)
        tolerate_accelerator_taints(step)
    # A job keeps the PVC that it started with, and does not gain one.
    has_claim = job.status and job.status.claim
    wants_claim = has_claim or (annotations.storage_requests and not _has_started(job))
    if wants_claim and not any(map(initializer_volumes, steps)):
        add_workspace(steps)

    initializer = declared.pop(INITIALIZER_VOLUME, None)
    choice = _choice(job, annotations, steps, initializer, claims)
    new_claims = [claim.manifest(job) for claim in declared.values()]
    if choice and choice.created:
        new_claims.insert(0, initializer_claim(job, choice, annotations, initializer))
    _use_claims(job, steps, choice, new_claims, storage)

    recovery = configure_recovery(job, spec, annotations, training, steps)
    mark_temporary_export(annotations, steps, new_claims)
    mark_secret_variables(steps)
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


def preview(job: TrainJob, runtime: Runtime, *, accepted: bool = False) -> Plan:
    """The plan in a namespace that has no claim but the one that the job may name."""
    named = job_annotations(job, runtime).claim
    fresh = job.model_copy(update={"status": None})
    claims = {named: ExistingClaim([SHARED], {})} if named else {}
    return plan(fresh, runtime, claims, accepted=accepted)


def helper_plan(job: TrainJob, runtime: Runtime) -> Plan:
    """The plan from which a client takes a pod of its own, to reach a job's bound PVC.

    Kueue has not admitted that pod, so it gets neither a flavor's selector nor a scheduling gate.
    It keeps the tolerations, as the volume may be local to a tainted node.
    """
    as_run = plan(job, runtime)
    storage = Storage(claims=dict.fromkeys(as_run.mounted_claims, BoundClaim()))
    planned = plan(parse(TrainJob, without_admission(job.manifest())), runtime, storage=storage)
    for step, admitted in zip(planned.steps, as_run.steps, strict=True):
        for own, other in zip(step.jobs, admitted.jobs, strict=True):
            if tolerations := other["spec"]["template"]["spec"].get("tolerations"):
                own["spec"]["template"]["spec"]["tolerations"] = tolerations
    return planned


def job_annotations(job: TrainJob, runtime: Runtime) -> Annotations:
    return read_annotations((runtime.metadata.annotations or {}) | (job.metadata.annotations or {}))


def _apply_job(
    job: TrainJob, runtime: Runtime, steps: Sequence[StepDraft], *, accepted: bool
) -> Training | None:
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

    training = configure_trainer(job, runtime, trainer, steps, accepted=accepted)
    if companions:
        set_env(
            trainer.main,
            [{"name": TOPOLOGY_VARIABLE, "value": training.topology.model_dump_json()}],
        )
    for step in companions:
        follow_trainer(step, trainer, training.settings)
        apply_patches(step, patches)
    read_in_place(steps)
    if not training.topology.runs_own_code and training.parsed.reads_corpus:
        configure_pretraining(job, training.parsed, steps)
    _equip(job, runtime, trainer, training.topology)
    return training


def _equip(job: TrainJob, runtime: Runtime, trainer: StepDraft, topology: Topology) -> None:
    """What concerns devices comes last, so that `prepare` and `exporter` inherit none of it."""
    if is_trainium(runtime):
        configure_neuron(trainer)
    elif not topology.runs_own_code:
        # With the count, the trainer fails if CUDA does not start, and does not train on the CPU.
        gpus = gpu_count(trainer.main)
        for name, value in ({GPUS_VARIABLE: str(gpus)} if gpus else TIDY_HEAP).items():
            set_env(trainer.main, [{"name": name, "value": env_value(trainer.main, name) or value}])
    configure_efa(job.name, trainer, topology)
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


def _use_claims(
    job: TrainJob,
    steps: Sequence[StepDraft],
    choice: ClaimChoice | None,
    new_claims: Sequence[Manifest],
    storage: Storage,
) -> None:
    new = {claim["metadata"]["name"]: claim for claim in new_claims}
    started = _has_started(job)
    # Before the start, a PVC of a new one's name is an earlier job's, and is about to go.
    is_there = choice and (started or not choice.created)
    existing = storage.claims.get(choice.name) if choice and is_there else None
    check_storage_annotations(job, choice, existing, started=started)
    if choice:
        users = [step for step in steps if initializer_volumes(step)]
        mount_claim(steps, choice)
        if choice.single_node:
            unbound = {
                name
                for name in _mounted_claims(users)
                if storage.is_bound_by_first_pod(
                    existing if name == choice.name else storage.claims.get(name), new.get(name)
                )
            }
            place_steps(steps, users, choice.name, unbound)
    make_directories(steps, {*new, *([choice.name] if choice else [])}, new)


def _mounted_claims(steps: Sequence[StepDraft]) -> frozenset[str]:
    return frozenset(name for step in steps for name in step.claims)
