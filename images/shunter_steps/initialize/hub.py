"""`hf://` addresses."""

from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import hf_hub_url

from shunter_steps.initialize.source import RemoteFile
from shunter_steps.step import StepError
from shunter_steps.storage.hub import HubPlace


class HubSource(HubPlace):
    names_one_file = False
    server = "hub"  # a mirror serves the same names
    _commit: str | None = None

    def list_files(self) -> list[RemoteFile]:
        # A download call would blame the connection for a repository that is refused.
        with self._explained():
            info = self._api.repo_info(
                self._address.repository,
                repo_type=self._kind,
                revision=self._address.revision,
                files_metadata=True,
                timeout=20,
            )
        self._commit = info.sha
        path = self._address.path
        found = {file.rfilename: file for file in getattr(info, "siblings", None) or []}
        self.names_one_file = path in found
        keys = [key for key in found if PurePosixPath(key).is_relative_to(path)]
        if path and not keys:
            raise StepError(
                f'{self._name} has no file or folder "{path}"; it has {", ".join(list(found)[:10])}'
            )
        # Kubeflow's SDK expects a dataset's files at their full path; a model must be at the top.
        base = PurePosixPath(path).parent if self.names_one_file else PurePosixPath(path)
        base = base if self._kind == "model" else PurePosixPath()
        return [
            RemoteFile(
                path=str(PurePosixPath(key).relative_to(base)),
                key=key,
                size=found[key].size,
                content=found[key].blob_id or (info.sha and f"{info.sha}/{key}"),
            )
            for key in keys
        ]

    def fetch(self, file: RemoteFile, stage: Path) -> None:
        where: dict[str, Any] = {"repo_type": self._kind, "revision": self._commit}
        with self._explained():
            url = hf_hub_url(self._address.repository, file.key, **where)
            self._api.get_hf_file_metadata(url=url, timeout=60)  # names a refusal, as above
            fetched = self._api.hf_hub_download(
                self._address.repository, file.key, local_dir=stage / ".hub", **where
            )
        Path(fetched).replace(stage / file.path)

    def origin(self) -> dict[str, Any]:
        return {"repository": self._address.repository, "revision": self._commit}
