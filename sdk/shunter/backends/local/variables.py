"""A container's `env` and `envFrom`, resolved as the kubelet resolves them."""

import math
import re
from collections.abc import Mapping

from shunter.api.base import Manifest
from shunter.api.core import amount
from shunter.backends.local.run_folder import RunFolder

_REFERENCE = re.compile(r"\$\$|\$\(([^)$]*)\)")
_FIELD = re.compile(r"metadata\.(labels|annotations)\['(.*)'\]")


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replace `$(NAME)` with its value if it has one, and `$$` with `$`."""
    return _REFERENCE.sub(lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


def container_variables(run: RunFolder, metadata: Manifest, container: Manifest) -> dict[str, str]:
    """Resolve the variables. A missing Secret is skipped, so the shell's own values apply."""
    variables: dict[str, str] = {}
    for source in container.get("envFrom", []):
        for kind, field in (("Secret", "secretRef"), ("ConfigMap", "configMapRef")):
            if field in source:
                keys = _keys(run, kind, source[field]["name"])
                variables |= {source.get("prefix", "") + key: text for key, text in keys.items()}
    for entry in container.get("env", []):
        if "valueFrom" not in entry:
            variables[entry["name"]] = expand(entry.get("value", ""), variables)
        elif (value := _look_up(run, metadata, container, entry["valueFrom"])) is not None:
            variables[entry["name"]] = value
    return variables


def _keys(run: RunFolder, kind: str, name: str) -> dict[str, str]:
    files = (path for path in run.keys(kind, name).glob("*") if path.is_file())
    return {path.name: path.read_text(encoding="utf-8").removesuffix("\n") for path in files}


def _look_up(
    run: RunFolder, metadata: Manifest, container: Manifest, source: Manifest
) -> str | None:
    match source:
        case {"secretKeyRef": {"name": name, "key": key}}:
            return _keys(run, "Secret", name).get(key)
        case {"configMapKeyRef": {"name": name, "key": key}}:
            return _keys(run, "ConfigMap", name).get(key)
        case {"fieldRef": {"fieldPath": path}}:
            return _pod_field(metadata, path)
        case {"resourceFieldRef": {"resource": resource, **options}}:
            side, _, name = resource.partition(".")
            quantity = container.get("resources", {}).get(side, {}).get(name, 0)
            return str(math.ceil(amount(quantity) / (amount(options.get("divisor", 1)) or 1)))
    return None


def _pod_field(metadata: Manifest, path: str) -> str:
    if found := _FIELD.fullmatch(path):
        return str(metadata.get(found[1], {}).get(found[2], ""))
    if path.startswith("status."):  # the pod's and the host's IP addresses
        return "127.0.0.1"
    return str(metadata.get(path.removeprefix("metadata."), "localhost"))
