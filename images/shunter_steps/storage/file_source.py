"""`file://` addresses."""

import os
import shutil
from pathlib import Path
from typing import Any, BinaryIO

from shunter.api.names import IN_PLACE_VARIABLE
from shunter.api.uris import FileUri
from shunter_steps.core.step import StepError
from shunter_steps.storage.source import RemoteFile


class FileSource:
    server = "local"
    is_pinned = False

    def __init__(self, address: FileUri, target: Path) -> None:
        self._path, self._target = address.path, target.resolve()
        self.names_one_file = self._path.is_file()
        self._in_place = os.environ.get(IN_PLACE_VARIABLE) == "true"

    def list_files(self) -> list[RemoteFile]:
        if self.names_one_file:
            return [RemoteFile(self._path.name, str(self._path), self._path.stat().st_size)]
        if not self._path.is_dir():
            raise StepError(
                f"{self._path} does not exist; check the path and, on a cluster, "
                "that a volume is mounted there"
            )
        files = []
        seen = {self._target}
        for folder, subfolders, names in os.walk(self._path, followlinks=True):
            seen.add(Path(folder).resolve())
            subfolders[:] = sorted(
                name
                for name in subfolders
                if not name.startswith(".") and Path(folder, name).resolve() not in seen
            )
            for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
                relative = path.relative_to(self._path).as_posix()
                if path.is_file():
                    files.append(RemoteFile(relative, str(path), path.stat().st_size))
        return files

    def fetch(self, file: RemoteFile, stage: Path) -> None:
        if self._in_place and not self._is_in_the_target(file):
            (stage / file.path).symlink_to(file.key)
        else:
            shutil.copyfile(file.key, stage / file.path)

    def _is_in_the_target(self, file: RemoteFile) -> bool:
        """By way of another mount, say. A link would then replace the very file that it names."""
        target = self._target / file.path
        return target.exists() and not target.is_symlink() and target.samefile(file.key)

    def open(self, file: RemoteFile) -> BinaryIO:
        return Path(file.key).open("rb")

    def origin(self) -> dict[str, Any]:
        return {}
