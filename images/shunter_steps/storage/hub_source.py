"""`hf://` addresses."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from huggingface_hub import RepoFile, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils._headers import build_hf_headers

from shunter_steps.core.step import StepError
from shunter_steps.storage.hub import HubPlace
from shunter_steps.storage.ranges import ranged_file
from shunter_steps.storage.source import RemoteFile

_SHORT_LIST = 1000  # the Hub may cut a longer one, except in its tree, which comes in pages


class HubSource(HubPlace):
    names_one_file = False
    server = "hub"  # a mirror serves the same names
    _commit: str | None = None

    @property
    def is_pinned(self) -> bool:
        """Only a full commit hash is: a branch or a tag can move."""
        return bool(re.fullmatch("[0-9a-f]{40}", self._address.revision or ""))

    def list_files(self) -> list[RemoteFile]:
        path = self._address.path
        with self._explained():
            found = self._files()
        self.names_one_file = path in found
        keys = [key for key in found if PurePosixPath(key).is_relative_to(path)]
        if path and not keys:
            fix = f"it has {', '.join(list(found)[:10])}" if found else "check the path"
            raise StepError(f'{self._name} has no file or folder "{path}"; {fix}')
        # Kubeflow's SDK expects a dataset's files at their full path; a model must be at the top.
        base = PurePosixPath(path).parent if self.names_one_file else PurePosixPath(path)
        base = base if self._kind == "model" else PurePosixPath()
        return [replace(found[key], path=str(PurePosixPath(key).relative_to(base))) for key in keys]

    def _files(self) -> dict[str, RemoteFile]:
        repository, path = self._address.repository, self._address.path
        where: dict[str, Any] = {"repo_type": self._kind, "revision": self._address.revision}
        # A download call would blame the connection for a repository that is refused.
        info = self._api.repo_info(repository, timeout=20, **where)
        entries: list[tuple[str, int | None, str | None]]
        if len(getattr(info, "siblings", None) or []) < _SHORT_LIST:
            info = self._api.repo_info(repository, files_metadata=True, timeout=60, **where)
            entries = [
                (f.rfilename, f.size, f.blob_id) for f in getattr(info, "siblings", None) or []
            ]
        else:
            where["revision"] = info.sha
            tree = self._api.get_paths_info(repository, path, **where) if path else []
            if not path or (tree and not isinstance(tree[0], RepoFile)):
                tree = list(
                    self._api.list_repo_tree(repository, path or None, recursive=True, **where)
                )
            entries = [(f.path, f.size, f.blob_id) for f in tree if isinstance(f, RepoFile)]
        self._commit = info.sha
        return {
            key: RemoteFile(key, key, size, blob or (info.sha and f"{info.sha}/{key}"))
            for key, size, blob in entries
        }

    def fetch(self, file: RemoteFile, stage: Path) -> None:
        where: dict[str, Any] = {"repo_type": self._kind, "revision": self._commit}
        with self._explained():
            self._api.get_hf_file_metadata(
                url=self._url(file), timeout=60
            )  # names a refusal, as above
            fetched = self._api.hf_hub_download(
                self._address.repository, file.key, local_dir=stage / ".hub", **where
            )
        Path(fetched).replace(stage / file.path)

    def open(self, file: RemoteFile) -> BinaryIO:
        url, access = self._url(file), build_hf_headers(token=self._token or False)

        def fetch(span: str) -> bytes:
            headers = access | {"Range": span, "Accept-Encoding": "identity"}
            with self._explained():
                answer = get_session().get(url, headers=headers, follow_redirects=True, timeout=60)
                hf_raise_for_status(answer)
            return answer.content

        return ranged_file(file.size or 0, fetch)

    def _url(self, file: RemoteFile) -> str:
        revision = self._commit or self._address.revision  # the listing may be the cache's
        where: dict[str, Any] = {"repo_type": self._kind, "revision": revision}
        return hf_hub_url(self._address.repository, file.key, endpoint=self._api.endpoint, **where)

    def origin(self) -> dict[str, Any]:
        return {"repository": self._address.repository, "revision": self._commit}
