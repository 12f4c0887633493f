"""Writes the CRDs, the shipped runtimes and their components. A test fails if they are stale."""

import json
from pathlib import Path
from typing import Any

import jinja2
import yaml

from hack.components import components
from hack.crds import definitions
from shunter.api.version import VERSION
from shunter.training.hardware import INSTANCES

ROOT = Path(__file__).parent.parent
_HEADER = "# Written by `make generate`. Edit {source} instead.\n"
_SHAPE_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "intermediate_size", "vocab_size"),
    *("tie_word_embeddings", "max_position_embeddings"),
)
_NAMESPACE = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kubeflow-system"}}
# Argo CD and Flux would delete what is no longer in their source.
_KEPT = {
    "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
    "kustomize.toolkit.fluxcd.io/prune": "disabled",
}


def generated_files() -> dict[Path, str]:
    catalogue = yaml.safe_load((ROOT / "runtimes/catalogue.yaml").read_bytes())
    shapes = {name: _config(*row) for name, row in catalogue["models"].items()}
    crds = {name: _dump(crd) for name, crd in definitions().items()}
    # It is here, and in no overlay, because deleting it would delete any jobs and PVCs in it.
    crds["namespace"] = _dump(_NAMESPACE)
    runtimes = _runtimes(catalogue)
    return {
        **_directory(ROOT / "manifests/crds", crds, "sdk/shunter/api/", commonAnnotations=_KEPT),
        **_directory(
            ROOT / "runtimes/generated", runtimes, "runtimes/catalogue.yaml or a template"
        ),
        **{
            ROOT / "manifests/components" / name / "kustomization.yaml": (
                _HEADER.format(source="hack/components.py") + _dump(component)
            )
            for name, component in components(runtimes).items()
        },
        ROOT / "runtimes/generated/models.json": json.dumps(shapes, indent=1) + "\n",
    }


def _config(*row: Any) -> dict[str, Any]:
    sizes, further = row[: len(_SHAPE_KEYS)], row[len(_SHAPE_KEYS) :]
    return dict(zip(_SHAPE_KEYS, sizes, strict=True)) | dict(*further)


def _runtimes(catalogue: dict[str, Any]) -> dict[str, str]:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT / "runtimes/templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    defaults = {"version": VERSION, **{key: catalogue[key] for key in ("dataset", "corpus")}}
    defaults |= {"nodes": 1, "gpus": 0, "cpus": 0, "settings": [], "export_memory": 16}
    defaults |= {"layout": [1, 1], "length": 4096, "steps": 1000}
    defaults |= {"model": None, "instance": None, "instances": INSTANCES}
    return {
        row["name"]: templates.get_template(f"{row['engine']}.yaml.j2").render(defaults | row)
        for row in catalogue["runtimes"]
    }


def _directory(
    directory: Path, texts: dict[str, str], source: str, **more: object
) -> dict[Path, str]:
    index = {
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        "resources": [f"{name}.yaml" for name in texts],
        **more,
    }
    return {
        directory / f"{name}.yaml": _HEADER.format(source=source) + text.rstrip() + "\n"
        for name, text in {**texts, "kustomization": _dump(index)}.items()
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if value.endswith("\n") else style)


def _dump(document: object) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=100)


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
