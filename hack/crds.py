"""Generates the CustomResourceDefinitions from the pydantic models."""

from collections.abc import Iterable
from typing import Any

from shunter.api import names
from shunter.api.base import Manifest, Model, cel
from shunter.api.runtime import ClusterTrainingRuntime, TrainingRuntime
from shunter.api.trainjob import DNS_LABEL, DNS_LABEL_FIX, Trainer, TrainJob


def _unchanged(field: str) -> str:
    # Not self.?field: the API server rates a comparison of optionals as too costly.
    new, old = f"self.{field}", f"oldSelf.{field}"
    return f"(has({new}) ? has({old}) && {new} == {old} : !has({old}))"


def _nodes(spec: str) -> str:
    return f"(has({spec}.trainer) && has({spec}.trainer.numNodes) ? {spec}.trainer.numNodes : -1)"


_PRESERVE = "x-kubernetes-preserve-unknown-fields"
_AGE = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}
_REPORTED = ".status.trainerStatus"
_JOB_COLUMNS = [
    {"name": "Runtime", "type": "string", "jsonPath": ".spec.runtimeRef.name"},
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
    {"name": "Reason", "type": "string", "jsonPath": ".status.reason"},
    {"name": "Progress", "type": "integer", "jsonPath": f"{_REPORTED}.progressPercentage"},
    {"name": "Loss", "type": "string", "jsonPath": f'{_REPORTED}.metrics[?(@.name=="loss")].value'},
    {"name": "Time left", "type": "string", "jsonPath": ".status.timeLeft"},
    {"name": "Restarts", "type": "integer", "jsonPath": ".status.restarts"},
    _AGE,
    {"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1},
]
_ONLY_NODES = " && ".join(
    ["has(self.trainer)"]
    + [
        f"!has(self.trainer.{f.alias})"
        for f in Trainer.model_fields.values()
        if f.alias != "numNodes"
    ]
)
_ON_ONE_NODE = "has(oldSelf.status) && has(oldSelf.status.claim) && oldSelf.status.claim.singleNode"
_JOB_RULES = cel(
    (f"self.metadata.name.matches('{DNS_LABEL}')", f"metadata.name {DNS_LABEL_FIX}"),
    ("size(self.metadata.name) <= 63", "metadata.name must be at most 63 characters"),
    (
        # Check only changes: the trainer may not mount that PVC, and status writes must still pass.
        f"{_nodes('self.spec')} <= 1 || {_nodes('self.spec')} == {_nodes('oldSelf.spec')}"
        f" || !({_ON_ONE_NODE})",
        "several nodes need a ReadWriteMany PVC, and this job's is not one; keep numNodes at 1",
    ),
)
_SPEC_RULES = cel(
    # A field's own `self == oldSelf` is skipped when the field is added or removed.
    *(
        (f"has(self.{field}) == has(oldSelf.{field})", f"{field} cannot be added or removed")
        for field in ("initializer", "activeDeadlineSeconds")
    ),
    (
        f"has(self.trainer) == has(oldSelf.trainer) || {_ONLY_NODES}",
        "trainer cannot be added or removed, except to give numNodes",
    ),
    (
        f"oldSelf.suspend || {_nodes('self')} == {_nodes('oldSelf')}",
        "trainer.numNodes can change only while suspend is true",
    ),
    *(
        (
            f"self.suspend || oldSelf.suspend || {_unchanged(field)}",
            f"{field} can change only while suspend is true",
        )
        for field in ("runtimePatches", "podTemplateOverrides", "podSpecOverrides")
    ),
)


def definitions() -> dict[str, Manifest]:
    job = _definition(TrainJob, "Namespaced", _JOB_COLUMNS)
    version = job["spec"]["versions"][0]
    version["subresources"] = {"status": {}}
    schema = version["schema"]["openAPIV3Schema"]
    schema |= _JOB_RULES
    spec = schema["properties"]["spec"]
    spec |= _SPEC_RULES
    spec["properties"]["trainer"] |= _trainer_rules(spec["properties"]["trainer"]["properties"])
    runtimes = [
        _definition(TrainingRuntime, "Namespaced", [_AGE]),
        _definition(ClusterTrainingRuntime, "Cluster", [_AGE]),
    ]
    return {crd["spec"]["names"]["plural"]: crd for crd in [job, *runtimes]}


def _trainer_rules(fields: Iterable[str]) -> Manifest:
    # The operator turns the old string form of numProcPerNode into a number.
    is_text = "has({0}.numProcPerNode) && type({0}.numProcPerNode) == string"
    exception = {"numProcPerNode": f" || {is_text.format('self')} || {is_text.format('oldSelf')}"}
    return cel(
        *(
            (
                f"{_unchanged(field)}{exception.get(field, '')}",
                f"{field} cannot change; delete the TrainJob and create it again",
            )
            for field in fields
            if field != "numNodes"
        )
    )


def _definition(model: type[Model], scope: str, columns: list[Any]) -> Manifest:
    kind = model.__name__
    source = model.model_json_schema()
    schema = _structural(source, source.pop("$defs"))
    schema["properties"] |= {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
    }
    schema["required"] = ["spec"]
    schema["description"] = model.__doc__
    plural = f"{kind.lower()}s"
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "names": {
                "kind": kind,
                "listKind": f"{kind}List",
                "plural": plural,
                "singular": kind.lower(),
            },
            "scope": scope,
            "versions": [
                {
                    "name": names.API_VERSION.partition("/")[2],
                    "served": True,
                    "storage": True,
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _structural(node: Manifest, shared: Manifest) -> Manifest:
    """Convert JSON Schema to the subset that Kubernetes takes: no references, unions or nulls."""
    node = dict(node)
    if "anyOf" in node:
        (only,) = (option for option in node.pop("anyOf") if option.get("type") != "null")
        node = only | node
    if "$ref" in node:
        target = dict(shared[node.pop("$ref").rpartition("/")[2]])
        target.pop("description", None)  # a docstring is for developers
        node = target | node
    node.pop("title", None)
    if node.get("default", "") is None:
        del node["default"]
    if "const" in node:
        node["enum"] = [node.pop("const")]
    extra = node.pop("additionalProperties", False)
    if isinstance(extra, dict):
        node["additionalProperties"] = _structural(extra, shared)
    if extra is True or not {"type", "x-kubernetes-int-or-string"} & node.keys():
        node[_PRESERVE] = True
    if properties := node.pop("properties", None):
        node["properties"] = {key: _structural(value, shared) for key, value in properties.items()}
    if "items" in node:
        node["items"] = _structural(node["items"], shared)
    return node
