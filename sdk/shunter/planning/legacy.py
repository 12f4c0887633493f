"""Reads the spellings of earlier Kubeflow Trainer releases, so that their manifests still run."""

from collections.abc import Iterator

from shunter.api.base import Manifest
from shunter.api.names import ANCESTOR_LABEL, DATASET_PATH, MODEL_PATH
from shunter.api.runtime import ReplicatedJob, TorchPolicy
from shunter.api.trainjob import Trainer, TrainJobSpec


def ancestor_label(job: ReplicatedJob) -> str | None:
    """Return the step's ancestor label. Before Kubeflow Trainer 2.0, it was on the pod."""
    for metadata in (job.template.metadata, job.template.spec.template.metadata):
        if metadata and (value := (metadata.labels or {}).get(ANCESTOR_LABEL)):
            return value
    return None


def overrides(spec: TrainJobSpec) -> Iterator[tuple[str, str, Manifest]]:
    """Yield the field, step and pod template patch of each override of releases 2.0 and 2.1."""
    for field, entries in (
        ("podSpecOverrides", spec.pod_spec_overrides),
        ("podTemplateOverrides", spec.pod_template_overrides),
    ):
        for index, entry in enumerate(entries or ()):
            patch = entry.manifest()
            steps = dict.fromkeys(target["name"] for target in patch.pop("targetJobs"))
            pod = {"spec": patch} if field == "podSpecOverrides" else patch
            yield from ((f"spec.{field}[{index}]", step, pod) for step in steps)


def jobset_patch(spec: TrainJobSpec) -> Manifest:
    """Return `spec.labels` and `spec.annotations` as a patch of the JobSet's metadata."""
    return {"labels": spec.labels or {}, "annotations": spec.annotations or {}}


def num_proc_per_node(trainer: Trainer, policy: TorchPolicy) -> str:
    """Return the job's numProcPerNode, or else the policy's: a number, "auto", "cpu" or "gpu"."""
    given = (trainer.num_proc_per_node, policy.num_proc_per_node)
    return str(next((value for value in given if value not in (None, "auto")), "auto"))


def split_config_argument(container: Manifest) -> None:
    """Split `--config NAME`, which early runtimes pass to `tune run` as one argument."""
    if container.get("command", [])[:2] == ["tune", "run"]:
        container["command"] = [
            part
            for word in container["command"]
            for part in (word.split(maxsplit=1) if word.startswith("--config ") else [word])
        ]


def default_sub_path(mount_path: str) -> str:
    """Keep model and dataset apart in early runtimes, which mount the PVC's root at both paths."""
    path = mount_path.rstrip("/")
    return path.rpartition("/")[2] if path in (DATASET_PATH, MODEL_PATH) else ""
