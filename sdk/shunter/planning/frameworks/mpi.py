"""The `mpi` policy: the trainer is one launcher, whose `mpirun` reaches the workers by SSH."""

from typing import Literal

from pydantic import Field

from shunter.api.base import Manifest, Model, parse
from shunter.api.errors import InvalidInput
from shunter.api.names import HOSTFILE, SSH_VOLUME, WORKER_STEP, Role
from shunter.api.runtime import Runtime
from shunter.planning.draft import (
    JobDraft,
    StepDraft,
    copy_json,
    literal,
    merge_into,
    role_of,
    set_env,
    set_values,
)
from shunter.planning.frameworks.base import Framework, add_shared_memory
from shunter.planning.jobs import child
from shunter.planning.resources import gpu_count
from shunter.protocol.logs import ERROR_PREFIX

PRIVATE_KEY, PUBLIC_KEY = "ssh-privatekey", "ssh-publickey"
_HOSTS_ANNOTATION = "shunter/hostfile"
_LONGEST_HOSTFILE = 200_000  # a pod's annotations may take 256 KiB
_SSH_ARGS = "-o ConnectionAttempts=10"
# Open MPI 5 ignores the OMPI_ names, and would then run every rank on the launcher.
_SLOTS = ("OMPI_MCA_orte_set_default_slots", "PRTE_MCA_prte_set_default_slots")
_VARIABLES = {
    "OMPI_MCA_orte_default_hostfile": HOSTFILE,
    "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
    "OMPI_MCA_plm_rsh_args": _SSH_ARGS,
    "PRTE_MCA_prte_default_hostfile": HOSTFILE,
    "PRTE_MCA_prte_keep_fqdn_hostnames": "false",
    "PRTE_MCA_plm_ssh_args": _SSH_ARGS,
}
# mpirun gives up at once on a name that DNS does not know yet, and takes its own for a worker's.
_WAIT = f"""\
for host in $(cut -d' ' -f1 {HOSTFILE}); do
  tries=0
  until
    if [ "${{host%%.*}}" = "$(cat /proc/sys/kernel/hostname)" ]; then said=$(getent hosts "$host")
    else said=$(${{OMPI_MCA_plm_rsh_agent:-ssh}} -n -o ConnectTimeout=5 "$host" true 2>&1); fi
  do
    case "$? $((tries += 1)) $said" in 127*) exit 0 ;; *" 1800 "* | *"Permission denied"*)
      echo "{ERROR_PREFIX}the launcher cannot reach $host: $said"; exit 1 ;;
    esac
    sleep 1
  done
done
"""


class MpiPolicy(Model):
    """The options of `mlPolicy.mpi`."""

    num_proc_per_node: int = Field(1, ge=1)
    mpi_implementation: Literal["OpenMPI"] = "OpenMPI"
    ssh_auth_mount_path: str = Field("/root/.ssh", pattern="^/")
    run_launcher_as_node: bool = False


class Mpi(Framework):
    """Open MPI 4 and 5."""

    reserved = (*_VARIABLES, *_SLOTS)

    def validate(self, runtime: Runtime) -> None:
        _policy(runtime)
        roles = {job.name: role_of(job) for job in runtime.spec.template.spec.replicated_jobs}
        if roles.get(WORKER_STEP, Role.TRAINER) or Role.TRAINER not in roles.values():
            problem = f'needs a step "{WORKER_STEP}" for the workers, and another as the trainer'
            raise InvalidInput("mlPolicy.mpi", f"{problem}; start from deepspeed-distributed")

    def set_nodes(self, draft: JobDraft, nodes: int) -> None:
        workers = next(step for step in draft.steps if step.name == WORKER_STEP)
        count = max(0, nodes - _policy(draft.runtime).run_launcher_as_node)
        workers.template["spec"]["parallelism"], workers.serves_trainer = count, True
        draft.trainer.template["spec"]["parallelism"] = 1
        if draft.runtime.spec.pod_group_policy:  # a gang's pods must all exist before one starts
            waits = draft.trainer.depends_on
            draft.trainer.depends_on = [each for each in waits if each.name != WORKER_STEP]

    def configure(self, draft: JobDraft) -> None:
        slots = dict.fromkeys(_SLOTS, str(_slots(draft)))
        set_values(draft.trainer.main, _VARIABLES | slots)

    def finish(self, draft: JobDraft) -> None:
        launcher, (workers,), spec = draft.trainer, draft.workers, draft.spec
        if spec.image:  # the ranks run the same program
            workers.main["image"] = spec.image
        set_env(workers.main, (variable.manifest() for variable in spec.env or []))
        if spec.resources_per_node and _policy(draft.runtime).run_launcher_as_node:
            workers.main["resources"] = copy_json(launcher.main["resources"])
        for step in (launcher, workers):
            _mount_keys(draft, step)
            add_shared_memory(step)
        _mount_hostfile(draft)
        if workers.pods_per_job:
            launcher.pod.setdefault("initContainers", []).append(_waiting(launcher.main))

    def processes_per_node(self, trainer: StepDraft) -> int | None:
        variables = {entry["name"]: entry.get("value") for entry in trainer.main["env"]}
        return int(variables[_SLOTS[0]])

    def ssh_secret(self, draft: JobDraft) -> Manifest:
        secret = child(draft.job, "v1", "Secret", _secret_name(draft))
        return secret | {"type": "kubernetes.io/ssh-auth", "immutable": True}


def _policy(runtime: Runtime) -> MpiPolicy:
    assert runtime.spec.ml_policy
    return parse(MpiPolicy, runtime.spec.ml_policy.mpi, "mlPolicy.mpi")


def _slots(draft: JobDraft) -> int:
    if isinstance(wanted := draft.spec.num_proc_per_node, int) or str(wanted).isdecimal():
        return int(str(wanted))
    default = _policy(draft.runtime).num_proc_per_node
    gpus = max(gpu_count(step.main) for step in (draft.trainer, *draft.workers))
    return default if default > 1 else gpus or 1


def _secret_name(draft: JobDraft) -> str:
    """The operator cannot read a Secret to see whose it is, so the name has the job's UID."""
    return f"{draft.job.name}-mpi-ssh-auth-{draft.job.metadata.uid[:8]}".rstrip("-")


def _mount_keys(draft: JobDraft, step: StepDraft) -> None:
    files = [
        {"key": PRIVATE_KEY, "path": "id_rsa", "mode": 0o640},
        {"key": PUBLIC_KEY, "path": "id_rsa.pub", "mode": 0o644},
        {"key": PUBLIC_KEY, "path": "authorized_keys", "mode": 0o644},
    ]
    # ssh refuses a key of its own user that the group may read. Others read root's through fsGroup.
    context = step.pod.get("securityContext", {}) | step.main.get("securityContext", {})
    if context.get("runAsUser") == 0 or _policy(draft.runtime).ssh_auth_mount_path == "/root/.ssh":
        files[0]["mode"] = 0o600
    volume = {"name": SSH_VOLUME, "secret": {"secretName": _secret_name(draft), "items": files}}
    step.mount(
        volume, {"name": volume["name"], "mountPath": _policy(draft.runtime).ssh_auth_mount_path}
    )


def _mount_hostfile(draft: JobDraft) -> None:
    """From an annotation, so that it changes with the pod. Rank 0 is on a launcher that trains."""
    launcher, (workers,), slots = draft.trainer, draft.workers, _slots(draft)
    if workers.replicas * workers.pods_per_job * len(draft.hostname(workers)) > _LONGEST_HOSTFILE:
        raise InvalidInput("spec.trainer.numNodes", "is too large for a hostfile; lower it")
    hosts = [draft.hostname(launcher)] if _policy(draft.runtime).run_launcher_as_node else []
    pods = ((job, pod) for job in range(workers.replicas) for pod in range(workers.pods_per_job))
    hosts += (draft.hostname(workers, *each) for each in pods)
    text = "".join(f"{host} slots={slots}\n" for host in hosts)
    merge_into(launcher.pod_template, {"metadata": {"annotations": {_HOSTS_ANNOTATION: text}}})
    directory, _, name = HOSTFILE.rpartition("/")
    source = {
        "path": name,
        "fieldRef": {"fieldPath": f"metadata.annotations['{_HOSTS_ANNOTATION}']"},
    }
    volume = {"name": "mpi-hostfile", "downwardAPI": {"items": [source]}}
    launcher.mount(volume, {"name": volume["name"], "mountPath": directory})


def _waiting(launcher: Manifest) -> Manifest:
    kept = ("image", "imagePullPolicy", "securityContext", "env", "volumeMounts", "resources")
    container = {field: copy_json(launcher[field]) for field in kept if field in launcher}
    return {"name": "shunter-wait", **container, "command": ["sh", "-c", literal(_WAIT)]}
