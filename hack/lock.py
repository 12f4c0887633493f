"""Writes constraints.txt and each image's lock file. Pins that still fit are kept."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
CONSTRAINTS = ROOT / "constraints.txt"
LOCKS = ROOT / "images/locks"
_HEADER = "# Written by `make lock`.\n"
_EXTRAS = {
    "operator": "operator",
    "initializer": "initializer",
    "trainer": "train trackers",
    "torchtune": "torchtune trackers",
    "deepspeed": "deepspeed",
}
_CUDA_ONLY = re.compile(r"^(nvidia-|cuda-|triton==).*\n", re.MULTILINE)


def _resolve(extras: str, path: Path, *flags: str) -> str:
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--quiet"]
    command += ["--universal", "--no-header", "--no-annotate", "--python-version", "3.11"]
    command += [f"--extra={extra}" for extra in extras.split()]
    subprocess.run([*command, "-o", str(path), *flags], cwd=ROOT, check=True)
    path.write_text(pins := _HEADER + path.read_text())
    return pins


if __name__ == "__main__":
    _resolve("dev", CONSTRAINTS)
    locks = {
        image: _resolve(extra, LOCKS / f"{image}.txt", "--constraint", str(CONSTRAINTS))
        for image, extra in _EXTRAS.items()
    }
    for image in ("jax", "xgboost"):  # they have no torch, and their own versions of CUDA
        _resolve(image, LOCKS / f"{image}.txt")
    # The CPU build needs the same packages, less CUDA's.
    for image in ("trainer", "torchtune"):
        cpu = re.sub(r"(?m)^torch==\S+", r"\g<0>+cpu", _CUDA_ONLY.sub("", locks[image]))
        (LOCKS / f"{image}-cpu.txt").write_text(cpu)
