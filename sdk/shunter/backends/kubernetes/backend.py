"""TrainJobs in one namespace of a cluster."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from urllib.parse import quote

from shunter.api import names
from shunter.api.annotations import CLAIM, KEEP_CLAIM, RESUME_FROM
from shunter.api.errors import InvalidInput
from shunter.api.history import History, history_in, history_name
from shunter.api.holdings import Holding
from shunter.api.model import Manifest, parse
from shunter.api.names import CLAIM_TOP
from shunter.api.runtime import Runtime
from shunter.api.secrecy import redact_text, secrets_in
from shunter.api.status import ClaimChoice
from shunter.api.timeline import with_timeline
from shunter.api.trainjob import TrainJob
from shunter.backends.base import (
    BackendError,
    NotFound,
    Pod,
    Refused,
    StoredJob,
    Submission,
    name_taken,
    no_such_job,
    runtime_for,
)
from shunter.backends.kubernetes.connection import ApiError, Connection
from shunter.backends.kubernetes.errand import holdings_pod, run_errand
from shunter.backends.kubernetes.pod_logs import pod_log
from shunter.lifecycle.projections import pod_state
from shunter.planning.children import child
from shunter.planning.plan import Step, preview
from shunter.planning.snapshot import read_snapshot, snapshot_name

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

    def submit(self, submission: Submission, *, replace: bool = False) -> None:
        runtime = runtime_for(submission, self)
        preview(submission.job, runtime)
        if runtime in submission.runtimes:
            self._install(runtime)
        if replace:
            with contextlib.suppress(NotFound):
                self.delete(submission.job.name)
        job = parse(TrainJob, self._create(submission.job))
        try:
            for name, keys in submission.secrets.items():
                secret = child(job, "v1", "Secret", name)
                secret["stringData"] = dict(keys)
                # Blocking the owner's deletion takes a permission that users rarely have.
                del secret["metadata"]["ownerReferences"][0]["blockOwnerDeletion"]
                self.api.request("POST", self.path("Secret"), secret)
        except BackendError:
            self.delete(job.name)
            raise

    def job(self, name: str) -> StoredJob:
        if not name or not (body := self.api.find(self.path("TrainJob", name))):
            raise no_such_job(name, self.place)
        return StoredJob(body)

    def jobs(self) -> list[StoredJob]:
        return [StoredJob(body) for body in self._list("TrainJob")]

    def runtime_of(self, job: StoredJob) -> Runtime | None:
        path = self.path("ConfigMap", snapshot_name(job.name))
        with contextlib.suppress(InvalidInput):
            if saved := self.api.find(path, absent=(403, 404)):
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
        if claim.created:  # or deleting the failed job would take the new one's volume along
            kept = {"metadata": {"annotations": {KEEP_CLAIM: "true"}}}
            self.api.request("PATCH", self.path("TrainJob", job.name), kept)
        folder = PurePosixPath(CLAIM_TOP, claim.folder or "", names.CHECKPOINTS_FOLDER)
        return {CLAIM: claim.name, RESUME_FROM: f"file://{folder}"}

    def successor(self, job: StoredJob, body: Manifest) -> Submission:
        return Submission(parse(TrainJob, body))

    def delete(self, name: str) -> None:
        self.api.request("DELETE", self.path("TrainJob", self.job(name).name))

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
        if not self.api.find(self.path("PersistentVolumeClaim", claim)):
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

    def _create(self, resource: TrainJob | Runtime) -> Manifest:
        body = resource.manifest()
        body.pop("status", None)
        kept = ("name", "labels", "annotations")  # a file from `kubectl get` has the server's too
        body["metadata"] = {key: value for key, value in body["metadata"].items() if key in kept}
        query = {"fieldValidation": "Strict"}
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


def _main(pod: Manifest) -> Manifest:
    wanted = (names.TRAINER_CONTAINER, pod["metadata"]["labels"].get(names.STEP_LABEL))
    containers: list[Manifest] = pod["spec"]["containers"]
    return next((c for c in containers if c["name"] in wanted), containers[0])
