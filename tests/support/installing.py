"""Shunter as a user installs it: in an environment of its own, with no lock."""

import sys
import tomllib
from importlib.metadata import version

from packaging.requirements import Requirement

from tests.support.commands import ROOT, run

_NOT_INSTALLED = ("dev", "jax", "xgboost", "deepspeed")
GIT_URL = f"git+file://localhost{ROOT}"  # pip 23 wants a host


def oldest_versions():
    """A pin at the lower bound of everything that pyproject.toml requires, but for development."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (
        lines
        for name, lines in project["optional-dependencies"].items()
        if name not in _NOT_INSTALLED
    )
    pins = []
    for required in map(Requirement, [*project["dependencies"], *(x for e in extras for x in e)]):
        bounds = [each.version for each in required.specifier if each.operator in (">=", "==")]
        if required.name != "shunter":
            assert bounds, f"{required.name} has no lower bound"
            pins.append(f"{required.name}=={bounds[0]}")
    return pins


def install(directory, extras="train,operator", pins=(), source=GIT_URL):
    """Installs the last commit at the newest versions but for `pins`. Returns its bin directory."""
    run(sys.executable, "-m", "venv", directory, check=True)
    # The build of torch that runs these tests, so that no CPU run fetches CUDA's gigabytes.
    pins = [*(pin for pin in pins if not pin.startswith("torch==")), f"torch=={version('torch')}"]
    (directory / "pins.txt").write_text("\n".join(pins))
    wanted = f"shunter[{extras}] @ {source}" if extras else f"shunter @ {source}"
    pip = [directory / "bin/pip", "install", "--constraint", directory / "pins.txt"]
    run(*pip, wanted, check=True)
    return directory / "bin"
