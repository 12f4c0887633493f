"""python -m hack.bench.checksums DIRECTORY

Saves 1 GiB there, and measures how long the save waits for checksums once all is on the disk.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch

from shunter_steps.checkpoint.checkpoints import Checkpoint, seal
from shunter_steps.checkpoint.saved_state import write_blocks
from shunter_steps.core.checksums import hashing

Blocks = dict[str, torch.Tensor]
Writer = Callable[[Path, list[Blocks]], Iterator[Path]]
_ROUNDS = 5


def safetensors(directory: Path, files: list[Blocks]) -> Iterator[Path]:
    for number, blocks in enumerate(files):
        yield write_blocks(blocks, directory / f"{number}.safetensors")


def torch_save(directory: Path, files: list[Blocks]) -> Iterator[Path]:
    torch.save(files, directory / "state.pt")
    yield directory / "state.pt"


def measure(write: Writer, files: list[Blocks], top: Path) -> tuple[float, float, float]:
    """The seconds of the save, of its wait for checksums, and of a check from the page cache."""
    with tempfile.TemporaryDirectory(dir=top) as name:
        directory, began = Path(name), time.perf_counter()
        with hashing(directory, 0) as flush:
            for path in write(directory, files):
                flush(path)
            flushed = time.perf_counter()
        hashed = time.perf_counter()
        seal(directory, {"step": 1, "fingerprint": {}})
        saved = time.perf_counter()
        Checkpoint.open(directory)
        return saved - began, hashed - flushed, time.perf_counter() - saved


def main(top: Path) -> None:
    files = [{str(n): torch.rand(2**22) for n in range(32)} for _ in range(2)]
    for write in (safetensors, torch_save):
        rounds = [measure(write, files, top) for _ in range(_ROUNDS)]
        save, _, check = map(median, zip(*rounds, strict=True))
        shares = [wait / whole for whole, wait, _ in rounds]
        print(
            f"{write.__name__}: a save takes {save:.2f} s, and waits for checksums for "
            f"{median(shares):.2%} of that (at most {max(shares):.2%}); a check takes {check:.2f} s"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
