"""Exports to `hf://`. The model is at the top, where transformers and vLLM look for it."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, RepoFile, errors

from shunter_steps.core.step import StepError, log
from shunter_steps.storage.destination import MARKER, Conflict, LocalFile, StoredFile, sha256_of
from shunter_steps.storage.hub import TOKEN_FIX, HubPlace
from shunter_steps.storage.retries import TransientError


class HubDestination(HubPlace):
    keeps_history = True

    def open(self) -> None:
        repository, branch = self._address.repository, self._address.revision
        if not self._token:
            raise StepError(f"writing to the Hub needs a token; {TOKEN_FIX}")
        with self._explained():
            if not self._api.repo_exists(repository):
                self._api.create_repo(repository, private=True, exist_ok=True)
                log.info("Created the private repository %s", repository)
            if branch and not self._api.revision_exists(repository, branch):
                self._api.create_branch(repository, branch=branch, exist_ok=True)

    def read(self, name: str) -> bytes | None:
        repository, revision = self._address.repository, self._address.revision
        with self._explained(), tempfile.TemporaryDirectory() as folder:
            if not self._api.file_exists(repository, self._path(name), revision=revision):
                return None
            path = self._api.hf_hub_download(
                repository, self._path(name), revision=revision, local_dir=folder
            )
            return Path(path).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        self.commit({name: content}, [], "Note Shunter's files")

    def delete(self, name: str) -> None:
        if self.read(name) is not None:
            self.commit({}, [name], "Remove Shunter's note")

    def files_in(self, directory: str) -> dict[str, StoredFile]:
        repository, revision = self._address.repository, self._address.revision
        path = None if self._path(directory) == "." else self._path(directory)
        with self._explained():
            try:
                entries = list(self._api.list_repo_tree(repository, path, revision=revision))
            except errors.RemoteEntryNotFoundError:
                return {}
        return {
            str(PurePosixPath(directory, PurePosixPath(entry.path).name)): StoredFile(
                entry.size, entry.lfs.sha256 if entry.lfs else None
            )
            for entry in entries
            if isinstance(entry, RepoFile)
        }

    def sha256(self, name: str) -> str:
        """Only small files come here: the Hub lists the hash of each large one."""
        return sha256_of([self.read(name) or b""])

    def name_of(self, result: PurePosixPath) -> str | None:
        """A repository may be made public, and logs quote the data."""
        return None if result.parts[0] == "logs" else str(result).removeprefix("model/")

    def discard_uploads(self, prefix: str) -> None:
        """A commit that was never made leaves nothing in the repository."""

    def new_upload(self, name: str, files: Mapping[str, LocalFile]) -> "HubUpload":
        return HubUpload(self, files)

    def head(self) -> str | None:
        with self._explained():
            info = self._api.repo_info(self._address.repository, revision=self._address.revision)
        return info.sha

    def commit(
        self,
        added: Mapping[str, Path | bytes],
        removed: Iterable[str],
        title: str,
        parent: str | None = None,
    ) -> None:
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(self._path(name)) for name in removed),
            *(CommitOperationAdd(self._path(name), content) for name, content in added.items()),
        ]
        try:
            with self._explained():
                self._api.create_commit(
                    self._address.repository,
                    operations,
                    commit_message=title,
                    revision=self._address.revision,
                    parent_commit=parent,
                )
        except Conflict as conflict:
            raise (conflict if parent else TransientError(str(conflict))) from None

    def _path(self, name: str) -> str:
        return str(PurePosixPath(self._address.path, name))

    def _refusal(self, error: errors.HfHubHTTPError) -> StepError:
        if error.response.status_code in (401, 403):
            return StepError(f"the token may not write to {self._name}; use one with write access")
        if error.response.status_code in (409, 412):
            return Conflict(f"another commit to {self._name} came in between")
        return super()._refusal(error)


class HubUpload:
    """An export as one commit, which the Hub refuses if the branch has moved since the check."""

    def __init__(self, hub: HubDestination, files: Mapping[str, LocalFile]) -> None:
        self._hub, self._files = hub, files
        self._parent: str | None = None
        self._added: dict[str, Path] = {}
        self._removed: set[str] = set()

    def transfer(self, replacing: bool) -> None:
        """Left to the commit, which skips unchanged files and so must not look any earlier."""

    def fence_others(self) -> None:
        self._parent = self._hub.head()

    def begin(self, marker: bytes) -> None:
        pass

    def remove(self, name: str, listed: StoredFile) -> None:
        self._removed.add(name)

    def publish(self, name: str) -> None:
        self._added[name] = self._files[name].path

    def commit(self, marker: bytes) -> None:
        removed = sorted(self._removed - self._added.keys())
        added: dict[str, Path | bytes] = {**self._added, MARKER: marker}
        self._hub.commit(added, removed, "Add the trained model", self._parent)

    def discard(self) -> None:
        pass
