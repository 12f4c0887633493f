"""The Kubernetes backend: TrainJobs in one namespace of a cluster."""

import contextlib
import json
from collections.abc import Iterator, Sequence

from shunter.api import names
from shunter.api.annotations import KEEP_CLAIM
from shunter.api.base import Manifest, parse
from shunter.api.errors import BackendError, InvalidInput
from shunter.api.redaction import redact_text, secrets_in
from shunter.api.runtime import Runtime
from shunter.api.trainjob import TrainJob
from shunter.backends.base import Backend, NameTaken, NotFound, Pod, Refused, StoredJob, Submission
from shunter.backends.kubernetes.connection import ApiError, Connection, NamespacedApi, ignoring
from shunter.backends.kubernetes.helper_pod import cache_pod, initializer_pod, run_helper_pod
from shunter.backends.kubernetes.streams import pod_log
from shunter.backends.kubernetes.volume import PVC, KubernetesVolume, recorded_jobs
from shunter.backends.volume import Volume
from shunter.lifecycle.observed import RECORD_PREFIX, PvcState, pod_state
from shunter.lifecycle.retention import SHARED_LABEL, holds_work, outlives, released
from shunter.planning.injection import with_default_user
from shunter.planning.jobs import child
from shunter.planning.plan import Step, preview
from shunter.planning.pvcs import KEPT_LABEL
from shunter.planning.snapshot import read_snapshot, snapshot_name
from shunter.protocol.cache import StoredEntry
from shunter.protocol.history import History, history_in, history_name, with_timeline

_BY_REQUEST = "by-request"
_RUNTIME_KINDS = ("TrainingRuntime", "ClusterTrainingRuntime")  # in order of precedence


def connect(
    namespace: str | None = None,
    config_file: str | None = None,
    context: str | None = None,
    client_configuration: object = None,
) -> Backend:
    return KubernetesBackend(Connection(config_file, context, client_configuration), namespace)


class KubernetesBackend(Backend):
    """The backend that stores TrainJobs on a cluster, where the operator runs them."""

    name = "cluster"

    def __init__(self, connection: Connection, namespace: str | None = None) -> None:
        self.namespace = namespace or connection.namespace
        self.api = NamespacedApi(connection, self.namespace)
        self.place = f'in namespace "{self.namespace}"'

    def runtimes(self) -> Sequence[Runtime]:
        bodies = [*self._list("TrainingRuntime")]
        with ignoring(403):
            bodies += self._list("ClusterTrainingRuntime")
        found: dict[str, Runtime] = {}
        for body in bodies:
            with contextlib.suppress(InvalidInput):  # an invalid runtime must not hide the others
                found.setdefault(body["metadata"]["name"], parse(Runtime, body))
        return sorted(found.values(), key=lambda runtime: runtime.name)

    def runtime(self, name: str, kind: str | None = None) -> Runtime | None:
        for candidate in [kind] if kind else _RUNTIME_KINDS:
            if body := self.api.find(candidate, name):
                return parse(Runtime, body, f'runtime "{name}"')
        return None

    def check(self, submission: Submission) -> TrainJob:
        self._prepare_runtime(submission)
        with contextlib.suppress(NameTaken):  # the server checks the name last
            self._create(submission.job, dryRun="All")
        self._create_secrets(submission, submission.job, dryRun="All")
        return submission.job

    def submit(self, submission: Submission) -> None:
        self._prepare_runtime(submission)
        created = self._create(submission.job)
        try:
            self._create_secrets(submission, parse(TrainJob, created))
        except BackendError:
            self.delete(StoredJob(created), keep=False)
            raise

    def _prepare_runtime(self, submission: Submission) -> None:
        """Check the job against its runtime, and install the runtime if it was submitted too."""
        runtime = self.runtime_for(submission)
        preview(submission.job, runtime)
        if runtime in submission.runtimes:
            self._install(runtime)

    def _create_secrets(self, submission: Submission, job: TrainJob, **query: str) -> None:
        for name, keys in submission.secrets.items():
            secret: Manifest = child(job, "v1", "Secret", name) | {"stringData": dict(keys)}
            secret["metadata"]["namespace"] = self.namespace
            # Blocking the owner's deletion takes a permission that users rarely have.
            for owner in secret["metadata"].get("ownerReferences", []):
                del owner["blockOwnerDeletion"]
            self.api.create(secret, **query)

    def get(self, name: str) -> StoredJob:
        if not name or not (body := self.api.find("TrainJob", name)):
            raise self._no_such_job(name)
        return StoredJob(body)

    def list(self) -> Sequence[StoredJob]:
        return [StoredJob(body) for body in self._list("TrainJob")]

    def deleted_jobs(self) -> Sequence[StoredJob]:
        recorded = []
        with ignoring(403):
            recorded = [*recorded_jobs(self.api.items(PVC, labelSelector=names.TRAINJOB_LABEL))]
        # List the jobs second, so that one which starts in between is not taken for deleted.
        living = {job.uid for job in self.list()} if recorded else set()
        return sorted((job for job in recorded if job.uid not in living), key=lambda j: j.created)

    def patch(self, job: StoredJob, change: Manifest) -> None:
        try:
            self.api.patch("TrainJob", job.name, job.uid, change)
        except ApiError as error:
            if error.code in (409, 422):
                raise Refused("", redact_text(str(error), secrets_in(job.body))) from None
            raise

    def runtime_of(self, job: StoredJob) -> Runtime | None:
        with contextlib.suppress(InvalidInput):
            if not job.is_deleted and (saved := self._config_map(snapshot_name(job.name))):
                return read_snapshot(saved.get("data", {}).get("runtime", ""))
            return self.runtime(job.runtime_ref.name, job.runtime_ref.kind)
        return None

    def pods(self, job: StoredJob) -> Sequence[Pod]:
        bodies = self.api.items("Pod", labelSelector=f"{names.JOBSET_UID_LABEL}={job.uid}")
        bodies.sort(key=lambda body: body["metadata"]["creationTimestamp"])
        return [Pod(pod_state(body), _main(body).get("resources", {})) for body in bodies]

    def logs(self, job: StoredJob, pod: Pod, *, follow: bool) -> Iterator[str]:
        if body := self.api.find("Pod", pod.state.name):
            container = pod.state.exit.container if pod.state.exit else _main(body)["name"]
            path = self.api.path("Pod", pod.state.name)
            yield from pod_log(self.api.connection, path, container, follow=follow)

    def events(self, job: StoredJob) -> Sequence[Manifest]:
        pods = [pod.state for pod in self.pods(job)]
        uids = {job.uid, *(pod.uid for pod in pods), *(pod.owner_uid for pod in pods)}
        return [e for e in self.api.items("Event") if e["involvedObject"].get("uid") in uids]

    def history(self, job: StoredJob) -> History:
        stored = self._config_map(history_name(job.name))
        return with_timeline(history_in(stored, job.uid), job.status)

    def volume(self, job: StoredJob) -> Volume | None:
        choice = job.status.claim
        return KubernetesVolume(self, self.api, job, choice) if choice else None

    def delete(self, job: StoredJob, *, keep: bool) -> bool:
        pvc, status = self._pvc(job), job.status
        is_ours = bool(pvc and names.TRAINJOB_LABEL in pvc.labels)
        is_guest = status.claim and not status.claim.created
        # Release the PVC here: the operator may be down, or may trust an export that is gone.
        if pvc and keep and is_ours and (holds_work(status) or not is_guest):
            with _unless_forbidden(job, pvc, "patch", outlives(job.body, status, pvc)):
                if metadata := released(job.body, status, pvc, _BY_REQUEST):
                    self.api.patch(PVC, pvc.name, pvc.uid, {"metadata": metadata})
        if pvc and not keep:  # a dry run first, so that a refusal changes nothing
            with _unless_forbidden(job, pvc, "delete", not outlives(job.body, status, pvc)):
                self.api.delete(PVC, pvc.name, pvc.uid, dry=True)
        self.api.delete("TrainJob", job.name, job.uid)
        if pvc and not keep:
            with ignoring(403):
                self.api.delete(PVC, pvc.name, pvc.uid)
        return keep and is_ours and holds_work(status)

    def remove_kept(self, job: StoredJob) -> None:
        if not (choice := job.status.claim) or not (pvc := self._pvc(job)):
            return
        if choice.folder or not choice.created:
            if choice.folder:
                self.cache_entries(pvc.name, [choice.folder])
            record = {"annotations": {RECORD_PREFIX + job.uid: None}}
            self.api.patch(PVC, pvc.name, pvc.uid, {"metadata": record})
            return
        others = {other.reference for other in self._sharing(job, pvc.name)}
        if not others and pvc.labels.keys() & {SHARED_LABEL, KEPT_LABEL}:
            # Some jobs leave a directory but no record.
            found = (entry.name for entry in self.cache_entries(pvc.name) if entry.kind == "job")
            others = {f"{name} (see shunter cache --claim {pvc.name})" for name in found}
        if others:
            raise self._in_use(job, pvc.name, others)
        self.api.delete(PVC, pvc.name, pvc.uid)

    def run_step(self, job: StoredJob, step: Step) -> Iterator[str]:
        annotations: Manifest = {}
        with ignoring(403):
            namespace = self.api.connection.request("GET", f"/api/v1/namespaces/{self.namespace}")
            annotations = namespace["metadata"].get("annotations", {})
        # As the operator runs it, or the pod could not write to the volume.
        template = with_default_user(step.jobs[0], annotations)["spec"]["template"]
        return run_helper_pod(self.api, template, step.main["name"])

    def cache_entries(self, pvc: str | None, remove: Sequence[str] = ()) -> Sequence[StoredEntry]:
        pvc = pvc or names.INITIALIZER_VOLUME
        if not self.api.find(PVC, pvc):
            problem = f'there is no PVC "{pvc}" {self.place}'
            raise NotFound("--claim", f"{problem}; name the one that jobs share")
        pod = cache_pod(initializer_pod(self.runtimes()), pvc, remove)
        lines: list[str] = []
        try:
            lines.extend(run_helper_pod(self.api, pod, "cache"))
        except BackendError as error:
            raise BackendError(": ".join([str(error), *lines[-1:]])) from None
        return [StoredEntry(**json.loads(line)) for line in lines if line.startswith("{")]

    def _pvc(self, job: StoredJob) -> PvcState | None:
        return volume.state() if (volume := self.volume(job)) else None

    def _config_map(self, name: str) -> Manifest | None:
        return self.api.find("ConfigMap", name, absent=(403, 404))

    def _create(self, resource: TrainJob | Runtime, **options: str) -> Manifest:
        body = resource.manifest()
        body.pop("status", None)
        kept = ("name", "labels", "annotations")  # `kubectl get` output has server-set fields too
        body["metadata"] = {key: value for key, value in body["metadata"].items() if key in kept}
        try:
            return self.api.create(body, fieldValidation="Strict", **options)
        except ApiError as error:
            if error.code == 409:
                raise self._name_taken(resource.name) from None
            if error.code in (400, 422):
                raise Refused("", redact_text(str(error), secrets_in(body))) from None
            raise

    def _install(self, runtime: Runtime) -> None:
        """Create the runtime. An existing one is never overwritten, as other jobs may use it."""
        existing = self.runtime(runtime.name, runtime.kind)
        if existing is None:
            self._create(runtime)
        elif existing.spec != runtime.spec:
            problem = "differs from the cluster's; rename it, or update that with kubectl apply"
            raise Refused(f'{runtime.kind} "{runtime.name}"', problem)

    def _list(self, kind: str) -> Sequence[Manifest]:
        with ignoring(404):
            return self.api.items(kind)
        raise BackendError("Shunter is not installed on this cluster; install it")


@contextlib.contextmanager
def _unless_forbidden(
    job: StoredJob, pvc: PvcState, verb: str, operator_does_it: bool
) -> Iterator[None]:
    """Ignore a 403 on a PVC if the operator makes the same change, and otherwise refuse."""
    try:
        yield
    except ApiError as error:
        if error.code != 403:
            raise
        if not operator_does_it:
            value = "true" if verb == "patch" else "false"
            fix = f'annotate the job with {KEEP_CLAIM}="{value}", and delete it a moment later'
            raise Refused(job.name, f'you may not {verb} PVC "{pvc.name}"; {fix}') from None


def _main(pod: Manifest) -> Manifest:
    wanted = (names.TRAINER_CONTAINER, pod["metadata"]["labels"].get(names.STEP_LABEL))
    containers: list[Manifest] = pod["spec"]["containers"]
    return next((c for c in containers if c["name"] in wanted), containers[0])
