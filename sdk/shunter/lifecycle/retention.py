"""The retention rule: whether a job's PVC outlives the job.

There is no finalizer, so the PVC's owner reference must be right before anyone deletes the job.
The operator removes it before the trainer starts, and puts it back once nothing would be lost.
"""

import json
from dataclasses import replace

from shunter.api.annotations import KEEP_CLAIM, read_annotations, without_faulty
from shunter.api.base import Manifest
from shunter.api.names import TRAINJOB_LABEL, Role
from shunter.api.redaction import HIDDEN, redact
from shunter.api.status import ClaimChoice, Contents, Phase, TrainJobStatus
from shunter.lifecycle.actions import Action, Apply, Create, Decision, PatchClaim
from shunter.lifecycle.observed import RECORD_PREFIX, ClaimState, Observed, claim_state, digest
from shunter.lifecycle.step_states import Tally
from shunter.planning.children import owner_reference
from shunter.planning.initializer_claim import KEPT_LABEL, RETAINED_LABEL
from shunter.planning.kueue import without_admission

# Before its UID, on a job whose results `shunter export` has sent. A copy of the job has another.
EXPORTED_PREFIX = "client.shunter/exported-"
# On a job's PVC that holds another job's directory too.
SHARED_LABEL = "shunter/shared"
RECORD_VERSION = 1
INPUT_STEPS = (Role.DATASET, Role.MODEL, Role.PREPARE)
# An object's annotations may take 256 KiB in all.
_LONGEST_RECORD, _ALL_RECORDS = 32 * 1024, 192 * 1024


def outlives(body: Manifest, status: TrainJobStatus, claim: ClaimState) -> bool:
    if is_pinned(body, status, claim):
        return True
    is_undelivered = holds_work(status) and not exported_to(body, status)
    return is_undelivered and keep_setting(body, status) is None


def is_pinned(body: Manifest, status: TrainJobStatus, claim: ClaimState) -> bool:
    """Whether the PVC stays whatever it holds, as it is not this job's alone or is to be kept."""
    if not status.claim or not status.claim.created or SHARED_LABEL in claim.labels:
        return True
    belongs = claim.belongs_to(body["metadata"]["uid"])
    keep = keep_setting(body, status)
    if keep is not None and (belongs or claim.uid == status.claim.uid):
        return keep
    return KEPT_LABEL in claim.labels or not belongs


def keep_setting(body: Manifest, status: TrainJobStatus) -> bool | None:
    """`shunter/keep-claim`, of the job or else of its runtime."""
    sound, _ = without_faulty(body["metadata"].get("annotations", {}))
    keep = read_annotations(sound).keep_claim
    return status.claim.keep if keep is None and status.claim else keep


def exported_to(body: Manifest, status: TrainJobStatus) -> str | None:
    metadata = body["metadata"]
    by_hand: str | None = metadata.get("annotations", {}).get(EXPORTED_PREFIX + metadata["uid"])
    return by_hand or (status.export_to if status.condition(Phase.COMPLETE) else None)


def holds_work(status: TrainJobStatus) -> bool:
    return contents(status) != Contents.INPUTS


def contents(status: TrainJobStatus) -> str:
    """A status without the field tells by the steps that have run."""
    if not status.claim or status.claim.contents:
        return (status.claim and status.claim.contents) or Contents.INPUTS
    steps = status.jobs_status or []
    begun = {step.name for step in steps if step.active or step.succeeded or step.failed}
    if begun.union(span.step for span in status.spans or []).issubset(INPUT_STEPS):
        return Contents.INPUTS
    return Contents.CHECKPOINTS if Role.PREPARE in begun else Contents.FILES


def tracked_claim(tally: Tally) -> ClaimChoice | None:
    """The plan's choice, with that PVC's UID and what it may hold once the due steps start."""
    plan, status = tally.plan, tally.observed.status
    if not plan.claim:
        return None
    workers = (step for step in plan.steps if step.role not in INPUT_STEPS)
    has_begun = holds_work(status) or any(
        tally.is_done(step) or (tally.is_due(step) and not plan.job.spec.suspend)
        for step in workers
    )
    work = Contents.CHECKPOINTS if plan.has_checkpoints else Contents.FILES
    uid, claim = status.claim and status.claim.uid, tally.observed.claims.get(plan.claim.name)
    # Not earlier, when it would cost a write of its own.
    if not uid and claim and (tally.finished or any(job.active for job in tally.own)):
        uid = claim.uid or None
    changes = {"uid": uid, "contents": (work if has_begun else Contents.INPUTS).value}
    return plan.claim.model_copy(update=changes)


def with_retention(body: Manifest, observed: Observed, decision: Decision) -> Decision:
    """Sees to the PVC's owner before anything is created. A refusal must not hold up a stop."""
    status = decision.status
    if not status.claim:
        return decision
    if claim := observed.claims.get(status.claim.name):
        if not (patch := _patch(body, status, claim)):
            return decision
        starts = [a for a in decision.actions if isinstance(a, Create | Apply)]
        others = [a for a in decision.actions if not isinstance(a, Create | Apply)]
        return replace(decision, actions=[*others, PatchClaim(claim.name, patch), *starts])
    return replace(decision, actions=[_if_new(body, status, a) for a in decision.actions])


def released(body: Manifest, status: TrainJobStatus, claim: ClaimState, holder: str) -> Manifest:
    """The metadata patch after which the PVC stays. Only a `holder` that is the job's UID lets
    the operator undo it."""
    assert status.claim
    labels = {}
    if status.claim.folder:
        labels[SHARED_LABEL] = "true"
    elif keep_setting(body, status):
        labels[KEPT_LABEL] = "true"
    elif claim.belongs_to(body["metadata"]["uid"]):
        labels[RETAINED_LABEL] = holder
    elif contents(status) == Contents.CHECKPOINTS:  # a job of the same name would overwrite them
        labels[KEPT_LABEL] = "true"
    patch: Manifest = {}
    if not labels.items() <= claim.labels.items():
        patch["labels"] = labels
    if claim.owner_kind == "TrainJob":
        patch["ownerReferences"] = list(claim.other_owners) or None
    key = RECORD_PREFIX + body["metadata"]["uid"]
    if holds_work(status) and claim.records.get(key) != digest(record := _record(body, status)):
        taken = sum(length for other, (length, _) in claim.records.items() if other != key)
        if taken + len(record) <= _ALL_RECORDS:
            patch["annotations"] = {key: record}
    return patch and patch | {"uid": claim.uid}


def _patch(body: Manifest, status: TrainJobStatus, claim: ClaimState) -> Manifest | None:
    assert status.claim
    metadata, uid = body["metadata"], body["metadata"]["uid"]
    is_another = status.claim.uid not in (None, claim.uid)
    if claim.terminating or is_another or TRAINJOB_LABEL not in claim.labels:
        return None
    if not status.claim.created:
        return released(body, status, claim, uid) if holds_work(status) else None
    if claim.owner_uid not in ("", uid) or claim.labels.get(RETAINED_LABEL, uid) != uid:
        return None
    if outlives(body, status, claim):
        return released(body, status, claim, uid)
    if claim.owner_uid:
        return None
    return {
        "uid": claim.uid,
        "resourceVersion": claim.version,  # another job may have begun to share it
        "ownerReferences": [owner_reference(metadata["name"], uid), *claim.other_owners],
        "labels": dict.fromkeys([RETAINED_LABEL, KEPT_LABEL]),
        "annotations": {RECORD_PREFIX + uid: None},
    }


def _if_new(body: Manifest, status: TrainJobStatus, action: Action) -> Action:
    """A PVC that is created together with the trainer has no owner from the start."""
    assert status.claim
    if not isinstance(action, Create) or action.manifest["kind"] != "PersistentVolumeClaim":
        return action
    metadata = action.manifest["metadata"]
    claim = claim_state(action.manifest | {"metadata": metadata | {"uid": ""}})
    if claim.name != status.claim.name or not outlives(body, status, claim):
        return action
    patch = released(body, status, claim, body["metadata"]["uid"])
    kept = {key: metadata.get(key, {}) | patch.get(key, {}) for key in ("labels", "annotations")}
    rest = {key: value for key, value in metadata.items() if key != "ownerReferences"}
    return Create(action.manifest | {"metadata": rest | kept})


def _record(body: Manifest, status: TrainJobStatus) -> str:
    """What is needed to list, fetch and resume the job once it is deleted."""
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
    claim = status.claim.model_copy(update={"uid": None, "contents": contents(status)}).manifest()

    def text(job: Manifest) -> str:
        fields = {"formatVersion": RECORD_VERSION, "job": job, "claim": claim}
        return json.dumps(
            fields | {"whole": job is not least}, separators=(",", ":"), sort_keys=True
        )

    if len(text(whole)) > _LONGEST_RECORD:
        return text(least)
    return text(redact(whole))
