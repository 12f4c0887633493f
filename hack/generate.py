"""Writes the CRDs and the shipped runtimes. A test fails if the files are out of date."""

from pathlib import Path

import jinja2
import yaml

from hack.crds import definitions
from shunter.api.version import VERSION

ROOT = Path(__file__).parent.parent
_HEADER = "# Written by `make generate`. Edit {source} instead.\n"


def generated_files() -> dict[Path, str]:
    crds = {name: _dump(crd) for name, crd in definitions().items()}
    return {
        **_folder(ROOT / "manifests/crds", crds, "sdk/shunter/api/"),
        **_folder(
            ROOT / "runtimes/generated", _runtimes(), "runtimes/catalogue.yaml or a template"
        ),
    }


def _runtimes() -> dict[str, str]:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT / "runtimes/templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    rows = yaml.safe_load((ROOT / "runtimes/catalogue.yaml").read_bytes())
    return {
        row["name"]: templates.get_template(f"{row['engine']}.yaml.j2").render(row, version=VERSION)
        for row in rows
    }


def _folder(folder: Path, texts: dict[str, str], source: str) -> dict[Path, str]:
    index = {
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        "resources": [f"{name}.yaml" for name in texts],
    }
    return {
        folder / f"{name}.yaml": _HEADER.format(source=source) + text.rstrip() + "\n"
        for name, text in {**texts, "kustomization": _dump(index)}.items()
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _dump(document: object) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=100)


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
