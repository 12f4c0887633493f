"""TrainJobs in one namespace of a cluster."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from urllib.parse import quote

from shunter.api import names
from shunter.api.annotations import CLAIM, KEEP_CLAIM, RESUME_FROM
from shunter.api.base import Manifest, parse
from shunter.api.errors import InvalidInput
from shunter.api.names import CLAIM_TOP
from shunter.api.redaction import redact_text, secrets_in
from shunter.api.runtime import Runtime
from shunter.api.status import ClaimChoice
from shunter.api.trainjob import TrainJob
from shunter.backends.base import (
    BackendError,
    NameTaken,
    NotFound,
    Pod,
    Refused,
    StoredJob,
    Submission,
    in_use,
    name_taken,
    no_such_job,
    runtime_for,
)
from shunter.backends.kubernetes.connection import ApiError, Connection
from shunter.backends.kubernetes.helper_pod import holdings_pod, run_errand
from shunter.backends.kubernetes.kept_claims import recorded_jobs
from shunter.backends.kubernetes.pod_logs import pod_log
from shunter.lifecycle.observed import RECORD_PREFIX, ClaimState, claim_state, pod_state
from shunter.lifecycle.retention import SHARED_LABEL, holds_work, outlives, released
from shunter.planning.children import child
from shunter.planning.initializer_claim import KEPT_LABEL
from shunter.planning.plan import Step, preview
from shunter.planning.snapshot import read_snapshot, snapshot_name
from shunter.protocol.cache import Holding
from shunter.protocol.history import History, history_in, history_name, with_timeline

_CLAIM = "PersistentVolumeClaim"
_BY_REQUEST = "by-request"
_RUNTIME_KINDS = ("TrainingRuntime", "ClusterTrainingRuntime")  # a namespace's own comes first


class KubernetesBackend:
    def __init__(self, api: Connection, namespace: str | None = None) -> None:
        self.api = api
        self.namespace = namespace or api.namespace
        self.place = f'in namespace "{self.namespace}"'

    def runtimes(self) -> list[Runtime]:
        found: dict[str, Runtime] = {}
        for kind in _RUNTIME_KINDS:
            for body in self._list_if_allowed(kind):
                with contextlib.suppress(InvalidInput):  # one bad runtime hides no other
                    found.setdefault(body["metadata"]["name"], parse(Runtime, body))
        return sorted(found.values(), key=lambda runtime: runtime.name)

    def runtime(self, name: str, kind: str | None = None) -> Runtime | None:
        for candidate in [kind] if kind else _RUNTIME_KINDS:
            if body := self.api.find(self.path(candidate, name)):
                return parse(Runtime, body, f'runtime "{name}"')
        return None

    def check(self, submission: Submission) -> TrainJob:
        """The API server says that a name is taken only once all else has passed."""
        self._prepare_runtime(submission)
        with contextlib.suppress(NameTaken):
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
        """Checks the job against its runtime, and installs that if the submission brings it."""
        runtime = runtime_for(submission, self)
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
            self.api.request("POST", self.path("Secret"), secret, query)

    def job(self, name: str) -> StoredJob:
        if not name or not (body := self.api.find(self.path("TrainJob", name))):
            raise no_such_job(name, self.place)
        return StoredJob(body)

    def jobs(self) -> list[StoredJob]:
        return [StoredJob(body) for body in self._list("TrainJob")]

    def deleted_jobs(self) -> list[StoredJob]:
        try:
            claims = self.api.items(self.path(_CLAIM), labelSelector=names.TRAINJOB_LABEL)
        except ApiError as error:
            if error.code != 403:
                raise
            return []
        if not (recorded := list(recorded_jobs(claims))):
            return []
        # In this order, a job that starts in between is not taken for a deleted one.
        living = {job.uid for job in self.jobs()}
        gone = (job for job in recorded if job.uid not in living)
        return sorted(gone, key=lambda job: job.body["metadata"]["creationTimestamp"])

    def runtime_of(self, job: StoredJob) -> Runtime | None:
        path = self.path("ConfigMap", snapshot_name(job.name))
        with contextlib.suppress(InvalidInput):
            if not job.is_deleted and (saved := self.api.find(path, absent=(403, 404))):
                return read_snapshot(saved.get("data", {}).get("runtime", ""))
            return self.runtime(job.runtime_ref.name, job.runtime_ref.kind)
        return None

    def pods(self, job: StoredJob) -> list[Pod]:
        selector = f"{names.JOBSET_UID_LABEL}={job.body['metadata']['uid']}"
        bodies = self.api.items(self.path("Pod"), labelSelector=selector)
        bodies.sort(key=lambda body: body["metadata"]["creationTimestamp"])
        return [Pod(pod_state(body), _main(body).get("resources", {})) for body in bodies]

    def logs(self, job: StoredJob, pod: Pod, *, follow: bool) -> Iterator[str]:
        path = self.path("Pod", pod.state.name)
        if body := self.api.find(path):
            container = pod.state.exit.container if pod.state.exit else _main(body)["name"]
            yield from pod_log(self.api, path, container, follow=follow)

    def events(self, job: StoredJob) -> list[Manifest]:
        pods = [pod.state for pod in self.pods(job)]
        uids = {job.body["metadata"]["uid"], *(p.uid for p in pods), *(p.owner_uid for p in pods)}
        events = self.api.items(self.path("Event"))
        return [event for event in events if event["involvedObject"].get("uid") in uids]

    def history(self, job: StoredJob) -> History:
        stored = self.api.find(self.path("ConfigMap", history_name(job.name)), absent=(403, 404))
        return with_timeline(history_in(stored, job.body["metadata"]["uid"]), job.status)

    def set_suspended(self, name: str, suspended: bool) -> None:
        self.api.request("PATCH", self.path("TrainJob", name), {"spec": {"suspend": suspended}})

    def set_nodes(self, name: str, nodes: int) -> None:
        try:
            change = {"spec": {"trainer": {"numNodes": nodes}}}
            self.api.request("PATCH", self.path("TrainJob", name), change)
        except ApiError as error:
            if error.code == 422:
                raise Refused("--nodes", str(error)) from None
            raise

    def lend_checkpoints(self, job: StoredJob, claim: ClaimChoice) -> dict[str, str]:
        if not (state := self.claim_of(job)):
            raise NotFound("", f'the PVC "{claim.name}" of job "{job.name}" is gone')
        if claim.created:  # or deleting the failed job would take the new one's volume along
            patch = released(job.body, job.status, state, job.uid)
            patch["labels"] = patch.get("labels", {}) | {SHARED_LABEL: "true"}
            # The operator does the same, before the new job writes anything of value.
            with _unless_forbidden(job, state, "patch", True):
                self._patch_claim(state, patch)
        folder = PurePosixPath(CLAIM_TOP, claim.folder or "", names.CHECKPOINTS_FOLDER)
        return {CLAIM: claim.name, RESUME_FROM: f"file://{folder}"}

    def successor(self, job: StoredJob, body: Manifest) -> Submission:
        return Submission(parse(TrainJob, body))

    def annotate(self, job: StoredJob, annotations: Mapping[str, str]) -> None:
        metadata = {"uid": job.uid, "annotations": dict(annotations)}
        self.api.request("PATCH", self.path("TrainJob", job.name), {"metadata": metadata})

    def claim_of(self, job: StoredJob) -> ClaimState | None:
        if not (choice := job.status.claim):
            return None
        try:
            body = self.api.find(self.path(_CLAIM, choice.name))
        except ApiError as error:
            if error.code != 403:
                raise
            labels = {names.TRAINJOB_LABEL: job.name} if choice.created else {}
            return ClaimState(name=choice.name, owner_uid=job.uid, labels=labels)  # as planned
        claim = body and claim_state(body)
        return (
            claim if claim and not claim.terminating and choice.uid in (None, claim.uid) else None
        )

    def delete(self, job: StoredJob, *, keep: bool) -> bool:
        claim, status = self.claim_of(job), job.status
        is_ours = bool(claim and names.TRAINJOB_LABEL in claim.labels)
        is_guest = status.claim and not status.claim.created
        # The operator may be down, or may have taken an export for granted.
        if claim and keep and is_ours and (holds_work(status) or not is_guest):
            with _unless_forbidden(job, claim, "patch", outlives(job.body, status, claim)):
                self._patch_claim(claim, released(job.body, status, claim, _BY_REQUEST))
        if claim and not keep:  # first, so that a refusal changes nothing
            with _unless_forbidden(job, claim, "delete", not outlives(job.body, status, claim)):
                self._delete(_CLAIM, claim.name, claim.uid, dry=True)
        self._delete("TrainJob", job.name, job.uid)
        if claim and not keep:
            with _unless_forbidden(job, claim, "delete", True):
                self._delete(_CLAIM, claim.name, claim.uid)
        return keep and is_ours and holds_work(status)

    def _patch_claim(self, claim: ClaimState, metadata: Manifest) -> None:
        if metadata:
            guarded = metadata | {"uid": claim.uid}
            self.api.request("PATCH", self.path(_CLAIM, claim.name), {"metadata": guarded})

    def remove_kept(self, job: StoredJob) -> None:
        if not (choice := job.status.claim) or not (claim := self.claim_of(job)):
            return
        if choice.folder or not choice.created:
            if choice.folder:
                self.holdings(claim.name, [choice.folder])
            self._patch_claim(claim, {"annotations": {RECORD_PREFIX + job.uid: None}})
            return
        jobs = [*self.jobs(), *self.deleted_jobs()]
        users = [j for j in jobs if j.status.claim and j.status.claim.name == claim.name]
        others = {j.reference for j in users if j.uid != job.uid}
        if not others and claim.labels.keys() & {SHARED_LABEL, KEPT_LABEL}:  # some left no record
            others = {
                f"{h.name} (see shunter cache --claim {claim.name})"
                for h in self.holdings(claim.name)
                if h.kind == "job"
            }
        if others:
            raise in_use(job, claim.name, others)
        self._delete(_CLAIM, claim.name, claim.uid)

    def _delete(self, kind: str, name: str, uid: str, *, dry: bool = False) -> None:
        options = {"preconditions": {"uid": uid}, "dryRun": ["All"] if dry else []}
        try:
            self.api.request("DELETE", self.path(kind, name), options)
        except ApiError as error:
            if error.code != 404:
                raise

    def results(self, job: StoredJob) -> str | None:
        if not (claim := job.status.claim):
            return None
        folder = f"{claim.folder}/output" if claim.folder else "output"
        return f'claim "{claim.name}" {self.place}, under {folder}'

    def run_again(self, job: StoredJob, step: Step) -> Iterator[str]:
        template = step.jobs[0]["spec"]["template"]
        return run_errand(self.api, self.path("Pod"), template, step.main["name"])

    def holdings(self, claim: str | None, remove: Sequence[str] = ()) -> list[Holding]:
        claim = claim or names.INITIALIZER_VOLUME
        if not self.api.find(self.path(_CLAIM, claim)):
            problem = f'there is no claim "{claim}" {self.place}'
            raise NotFound("--claim", f"{problem}; name the one that jobs share")
        pod = holdings_pod(self.initializer_pod(), claim, remove)
        lines: list[str] = []
        try:
            lines.extend(run_errand(self.api, self.path("Pod"), pod, "cache"))
        except BackendError as error:
            raise BackendError(": ".join([str(error), *lines[-1:]])) from None
        return [Holding(**json.loads(line)) for line in lines if line.startswith("{")]

    def initializer_pod(self) -> Manifest:
        for runtime in self.runtimes():
            for step in runtime.spec.template.spec.replicated_jobs:
                pod: Manifest = step.template.spec.template.spec.manifest()
                if names.INITIALIZER_MODULE in pod["containers"][0].get("command", []):
                    return pod
        raise BackendError("no runtime has Shunter's initializer; install Shunter's runtimes")

    def _create(self, resource: TrainJob | Runtime, **options: str) -> Manifest:
        body = resource.manifest()
        body.pop("status", None)
        kept = ("name", "labels", "annotations")  # a file from `kubectl get` has the server's too
        body["metadata"] = {key: value for key, value in body["metadata"].items() if key in kept}
        query = {"fieldValidation": "Strict", **options}
        try:
            return self.api.request("POST", self.path(resource.kind), body, query)
        except ApiError as error:
            if error.code == 409:
                raise name_taken(resource.name, self.place) from None
            if error.code in (400, 422):
                raise Refused("", redact_text(str(error), secrets_in(body))) from None
            raise

    def _install(self, runtime: Runtime) -> None:
        """Others may rely on the one that is there, so it is never overwritten."""
        existing = self.runtime(runtime.name, runtime.kind)
        if existing is None:
            self._create(runtime)
        elif existing.spec != runtime.spec:
            problem = "differs from the cluster's; rename it, or update that with kubectl apply"
            raise Refused(f'{runtime.kind} "{runtime.name}"', problem)

    def _list(self, kind: str) -> list[Manifest]:
        try:
            return self.api.items(self.path(kind))
        except ApiError as error:
            if error.code != 404:
                raise
            raise BackendError("Shunter is not installed on this cluster; install it") from None

    def _list_if_allowed(self, kind: str) -> list[Manifest]:
        try:
            return self._list(kind)
        except ApiError as error:
            if error.code == 403 and kind == "ClusterTrainingRuntime":
                return []
            raise

    def path(self, kind: str, name: str = "") -> str:
        group = f"/apis/{names.API_VERSION}" if "Train" in kind else "/api/v1"
        scope = "" if kind.startswith("Cluster") else f"/namespaces/{quote(self.namespace, '')}"
        return f"{group}{scope}/{kind.lower()}s/{quote(name, '')}".rstrip("/")


@contextlib.contextmanager
def _unless_forbidden(
    job: StoredJob, claim: ClaimState, verb: str, operator_does_it: bool
) -> Iterator[None]:
    """A user may have rights to TrainJobs alone."""
    try:
        yield
    except ApiError as error:
        if error.code != 403:
            raise
        if not operator_does_it:
            value = "true" if verb == "patch" else "false"
            fix = f'annotate the job with {KEEP_CLAIM}="{value}", and delete it a moment later'
            raise Refused(job.name, f'you may not {verb} PVC "{claim.name}"; {fix}') from None


def _main(pod: Manifest) -> Manifest:
    wanted = (names.TRAINER_CONTAINER, pod["metadata"]["labels"].get(names.STEP_LABEL))
    containers: list[Manifest] = pod["spec"]["containers"]
    return next((c for c in containers if c["name"] in wanted), containers[0])
