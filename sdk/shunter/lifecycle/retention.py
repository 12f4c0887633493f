"""The retention rule: whether a job's PVC outlives the job.

There is no finalizer, so the PVC's owner reference must be right before anyone deletes the job.
The operator removes it before the trainer starts, and puts it back once nothing would be lost.
"""

import json
from contextlib import suppress
from dataclasses import replace

from shunter.api.annotations import CHECKPOINTS_TO, KEEP_CLAIM, RESUME_FROM, read_annotations
from shunter.api.base import Manifest
from shunter.api.errors import InvalidInput
from shunter.api.names import TRAINJOB_LABEL, Role
from shunter.api.redaction import HIDDEN, redact
from shunter.api.status import Contents, Phase, PvcChoice, Reason, TrainJobStatus
from shunter.lifecycle.actions import Action, Apply, Create, Decision, PatchPvc
from shunter.lifecycle.observed import RECORD_PREFIX, Observed, PvcState, digest, pvc_state
from shunter.lifecycle.status import Note
from shunter.lifecycle.step_states import StepStates
from shunter.planning.jobs import owner_reference
from shunter.planning.kueue import without_admission
from shunter.planning.pvcs import KEPT_LABEL, RETAINED_LABEL

# `shunter export` annotates a job with this and the job's UID, so a copy of it does not count.
EXPORTED_PREFIX = "client.shunter/exported-"
# The label of a job's PVC that also holds another job's directory.
SHARED_LABEL = "shunter/shared"
RECORD_VERSION = 1
INPUT_STEPS = (Role.DATASET, Role.MODEL, Role.PREPARE)
# An object's annotations may take 256 KiB in all.
_MAX_RECORD, _MAX_RECORDS = 32 * 1024, 192 * 1024


def outlives(body: Manifest, status: TrainJobStatus, pvc: PvcState) -> bool:
    if is_pinned(body, status, pvc):
        return True
    # An export takes only /workspace/output, and a user's own code may have written elsewhere.
    is_delivered = exported_to(body, status) and contents(status) != Contents.FILES
    return holds_work(status) and not is_delivered and keep_setting(body, status) is None


def is_pinned(body: Manifest, status: TrainJobStatus, pvc: PvcState) -> bool:
    """Whether the PVC is kept whatever it holds: it is shared, not the job's, or marked to keep."""
    if not status.claim or not status.claim.created or SHARED_LABEL in pvc.labels:
        return True
    belongs = pvc.belongs_to(body["metadata"]["uid"])
    keep = keep_setting(body, status)
    if keep is not None and (belongs or pvc.uid == status.claim.uid):
        return keep
    return KEPT_LABEL in pvc.labels or not belongs


def keep_setting(body: Manifest, status: TrainJobStatus) -> bool | None:
    """Returns the job's `shunter/keep-claim` if that is valid, or else its runtime's."""
    if value := body["metadata"].get("annotations", {}).get(KEEP_CLAIM):
        with suppress(InvalidInput):
            return read_annotations({KEEP_CLAIM: value}).keep_claim
    return status.claim.keep if status.claim else None


def exported_to(body: Manifest, status: TrainJobStatus) -> str | None:
    metadata = body["metadata"]
    by_hand: str | None = metadata.get("annotations", {}).get(EXPORTED_PREFIX + metadata["uid"])
    return by_hand or (status.export_to if status.condition(Phase.COMPLETE) else None)


def holds_work(status: TrainJobStatus) -> bool:
    return contents(status) != Contents.INPUTS


def contents(status: TrainJobStatus) -> str:
    """Returns what the PVC may hold. A status without that field is judged by its steps."""
    if not status.claim or status.claim.contents:
        return (status.claim and status.claim.contents) or Contents.INPUTS
    steps = status.jobs_status or []
    begun = {step.name for step in steps if step.active or step.succeeded or step.failed}
    if begun.union(span.step for span in status.spans or []).issubset(INPUT_STEPS):
        return Contents.INPUTS
    return Contents.CHECKPOINTS if Role.PREPARE in begun else Contents.FILES


def tracked_pvc(steps: StepStates) -> PvcChoice | None:
    """Returns `status.claim`, with the PVC's UID and what it may hold once the due steps start."""
    plan, status = steps.plan, steps.observed.status
    if not plan.claim:
        return None
    workers = (step for step in plan.steps if step.role not in INPUT_STEPS)
    has_begun = holds_work(status) or any(
        steps.is_done(step) or (steps.is_due(step) and not plan.job.spec.suspend)
        for step in workers
    )
    work = Contents.CHECKPOINTS if plan.has_checkpoints else Contents.FILES
    uid, pvc = status.claim and status.claim.uid, steps.observed.claims.get(plan.claim.name)
    # Recording the UID any earlier would cost an extra status write.
    if not uid and pvc and (steps.finished or any(job.active for job in steps.own)):
        uid = pvc.uid or None
    changes = {"uid": uid, "contents": (work if has_begun else Contents.INPUTS).value}
    return plan.claim.model_copy(update=changes)


def lost_pvc(steps: StepStates) -> Note | None:
    """Reports a PVC that was deleted while in use. A new one of that name would lack its files."""
    plan, status = steps.plan, steps.observed.status
    chosen = status.claim
    own = {chosen.name: chosen.uid} if chosen and (chosen.uid or status.finished_jobs) else {}
    created = {pvc["metadata"]["name"] for pvc in plan.claims}
    for name in [*own, *(steps.needed_pvcs if status.finished_jobs else [])]:
        pvc = steps.observed.claims.get(name)
        if pvc and own.get(name) in (None, pvc.uid):
            if not pvc.terminating:
                continue
            problem = (
                "and disappears with this job's pods. To save its files, first set its "
                "PersistentVolume's persistentVolumeReclaimPolicy to Retain"
            )
        elif name in own or name in created:
            problem = "with all that the job had written there"
        else:
            continue
        mirror = (plan.job.metadata.annotations or {}).get(CHECKPOINTS_TO)
        fix = "Recreate the job" + (f", with {RESUME_FROM}: {mirror}" if mirror else "")
        return Note(Reason.CLAIM_LOST, f'PVC "{name}" was deleted while in use, {problem}. {fix}')
    return None


def with_retention(body: Manifest, observed: Observed, decision: Decision) -> Decision:
    """Adds the PVC's owner patch: before any creation, but after stops, which it must not block."""
    status = decision.status
    if not status.claim:
        return decision
    if pvc := observed.claims.get(status.claim.name):
        if not (patch := _patch(body, status, pvc)):
            return decision
        starts = [a for a in decision.actions if isinstance(a, Create | Apply)]
        others = [a for a in decision.actions if not isinstance(a, Create | Apply)]
        return replace(decision, actions=[*others, PatchPvc(pvc.name, patch), *starts])
    return replace(decision, actions=[_released_if_new(body, status, a) for a in decision.actions])


def released(body: Manifest, status: TrainJobStatus, pvc: PvcState, holder: str) -> Manifest:
    """Returns the metadata patch that makes the PVC outlive the job.

    The operator may undo it only if `holder` is the job's UID.
    """
    assert status.claim
    labels = {}
    if status.claim.folder:
        labels[SHARED_LABEL] = "true"
    elif keep_setting(body, status):
        labels[KEPT_LABEL] = "true"
    elif pvc.belongs_to(body["metadata"]["uid"]):
        labels[RETAINED_LABEL] = holder
    elif contents(status) == Contents.CHECKPOINTS:  # a job of the same name would overwrite them
        labels[KEPT_LABEL] = "true"
    patch: Manifest = {}
    if not labels.items() <= pvc.labels.items():
        patch["labels"] = labels
    if pvc.owner_kind == "TrainJob":
        patch["ownerReferences"] = list(pvc.other_owners) or None
    key = RECORD_PREFIX + body["metadata"]["uid"]
    if holds_work(status) and pvc.records.get(key) != digest(record := _record(body, status)):
        taken = sum(length for other, (length, _) in pvc.records.items() if other != key)
        if taken + len(record) <= _MAX_RECORDS:
            patch["annotations"] = {key: record}
    return patch and patch | {"uid": pvc.uid}


def _patch(body: Manifest, status: TrainJobStatus, pvc: PvcState) -> Manifest | None:
    """Returns the patch that releases the PVC or gives it back to the job, if one is needed."""
    assert status.claim
    metadata, uid = body["metadata"], body["metadata"]["uid"]
    is_another = status.claim.uid not in (None, pvc.uid)
    if pvc.terminating or is_another or TRAINJOB_LABEL not in pvc.labels:
        return None
    if not status.claim.created:
        return released(body, status, pvc, uid) if holds_work(status) else None
    if pvc.owner_uid not in ("", uid) or pvc.labels.get(RETAINED_LABEL, uid) != uid:
        return None
    if outlives(body, status, pvc):
        return released(body, status, pvc, uid)
    if pvc.owner_uid:
        return None
    return {
        "uid": pvc.uid,
        "resourceVersion": pvc.version,  # another job may have begun to share it
        "ownerReferences": [owner_reference(metadata["name"], uid), *pvc.other_owners],
        "labels": dict.fromkeys([RETAINED_LABEL, KEPT_LABEL]),
        "annotations": {RECORD_PREFIX + uid: None},
    }


def _released_if_new(body: Manifest, status: TrainJobStatus, action: Action) -> Action:
    """Creates the PVC without an owner if the trainer starts at once, which saves the patch."""
    assert status.claim
    if not isinstance(action, Create) or action.manifest["kind"] != "PersistentVolumeClaim":
        return action
    metadata = action.manifest["metadata"]
    pvc = pvc_state(action.manifest | {"metadata": metadata | {"uid": ""}})
    if pvc.name != status.claim.name or not outlives(body, status, pvc):
        return action
    patch = released(body, status, pvc, body["metadata"]["uid"])
    kept = {key: metadata.get(key, {}) | patch.get(key, {}) for key in ("labels", "annotations")}
    rest = {key: value for key, value in metadata.items() if key != "ownerReferences"}
    return Create(action.manifest | {"metadata": rest | kept})


def _record(body: Manifest, status: TrainJobStatus) -> str:
    """Returns the JSON with which clients list, fetch and resume the job after its deletion."""
    assert status.claim
    job = without_admission({key: body[key] for key in ("metadata", "spec")})
    given, spec = job["metadata"], job["spec"] | {"suspend": False}
    if contents(status) == Contents.FILES and "trainer" in spec:
        # A command line may hold any secret, and such a job is not resumed anyway.
        shown = {k: v for k, v in spec["trainer"].items() if k not in ("args", "env")}
        spec["trainer"] = shown | {"command": [HIDDEN]}
    metadata = {key: given[key] for key in ("name", "uid", "creationTimestamp")}
    annotations = {k: v for k, v in given.get("annotations", {}).items() if "shunter/" in k}
    keep = {KEEP_CLAIM: "true"} if keep_setting(body, status) else {}
    least = {
        "metadata": metadata | {"annotations": keep},
        "spec": {"runtimeRef": spec["runtimeRef"]},
    }
    whole = {
        "metadata": metadata | {"labels": given.get("labels", {}), "annotations": annotations},
        "spec": spec,
    }
    pvc = status.claim.model_copy(update={"uid": None, "contents": contents(status)}).manifest()

    def text(job: Manifest) -> str:
        fields = {"formatVersion": RECORD_VERSION, "job": job, "claim": pvc}
        return json.dumps(
            fields | {"whole": job is not least}, separators=(",", ":"), sort_keys=True
        )

    return text(least if len(text(whole)) > _MAX_RECORD else redact(whole))
