"""A script that writes matching files to stdout: python -c SOURCE DIRECTORY PATTERN OFFSETS.

First comes a line of JSON with their sizes, then each file's bytes from its offset, followed by
their SHA-256. The client sends this source to the pod, so that it works with any image.
"""

import fnmatch
import hashlib
import json
import sys
from pathlib import Path

CHUNK = 2**20


def send(directory: Path, pattern: str, offsets: dict[str, int]) -> None:
    output = sys.stdout.buffer
    paths = {path.relative_to(directory).as_posix(): path for path in sorted(directory.rglob("*"))}
    paths = {name: path for name, path in paths.items() if fnmatch.fnmatchcase(name, pattern)}
    sizes = {
        name: max(0, path.stat().st_size - offsets.get(name, 0))
        for name, path in paths.items()
        if path.is_file()
    }
    links = [name for name, path in paths.items() if path.is_symlink() and name not in sizes]
    output.write(json.dumps({"sizes": sizes, "links": links}).encode() + b"\n")
    for name, left in sizes.items():
        digest = hashlib.sha256()
        with paths[name].open("rb") as file:
            file.seek(offsets.get(name, 0))
            while left:
                if not (chunk := file.read(min(left, CHUNK))):
                    sys.exit(f"{name} changed while it was read")
                digest.update(chunk)
                output.write(chunk)
                left -= len(chunk)
        output.write(digest.digest())


if __name__ == "__main__":
    send(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))
