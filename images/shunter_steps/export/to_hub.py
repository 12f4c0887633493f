"""Exports to `hf://`. The model is at the top, where transformers and vLLM look for it."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, errors

from shunter_steps.step import StepError, log
from shunter_steps.storage.hub import TOKEN_FIX, HubPlace


class HubDestination(HubPlace):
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
        self._commit([CommitOperationAdd(self._path(name), content)], "Note Shunter's files")

    def name_of(self, result: PurePosixPath) -> str | None:
        """A repository may be made public, and logs quote the data."""
        return None if result.parts[0] == "logs" else str(result).removeprefix("model/")

    def upload(self, files: Mapping[str, Path], stale: Sequence[str]) -> None:
        """In one commit, so that the model is never there in part."""
        added = [CommitOperationAdd(self._path(name), path) for name, path in files.items()]
        with self._explained():
            there = (
                self._api.list_repo_files(self._address.repository, revision=self._address.revision)
                if stale
                else []
            )
        removed = [CommitOperationDelete(self._path(n)) for n in stale if self._path(n) in there]
        self._commit([*added, *removed], "Add the trained model")

    def _commit(
        self, operations: Sequence[CommitOperationAdd | CommitOperationDelete], title: str
    ) -> None:
        with self._explained():
            self._api.create_commit(
                self._address.repository,
                operations,
                commit_message=title,
                revision=self._address.revision,
            )

    def _path(self, name: str) -> str:
        return str(PurePosixPath(self._address.path, name))

    def _refusal(self, error: errors.HfHubHTTPError) -> StepError:
        if error.response.status_code in (401, 403):
            return StepError(f"the token may not write to {self._name}; use one with write access")
        return super()._refusal(error)
