"""The store for `hf://` URIs: a repository on the Hugging Face Hub."""

import os
import re
import shutil
import ssl
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import httpx2
import huggingface_hub as hub
import urllib3
from huggingface_hub import constants, errors
from huggingface_hub.utils._headers import build_hf_headers
from huggingface_hub.utils._http import parse_ratelimit_headers
from huggingface_hub.utils.tqdm import disable_progress_bars

from shunter.api.uris import HubUri
from shunter_steps.core.step import StepError, log
from shunter_steps.core.workspace import Workspace
from shunter_steps.storage.base import (
    MARKER,
    Conflict,
    LocalFile,
    Offline,
    RemoteFile,
    Snapshot,
    Storage,
    Transaction,
    TransientError,
    check_length,
    open_ranges,
    range_header,
    retried,
)

# The runtimes fill the last from the Secret hf-token. It is separate so that a job's token wins.
_TOKEN_VARIABLES = ("ACCESS_TOKEN", "HF_TOKEN", "SHUNTER_DEFAULT_HF_TOKEN")
_TOKEN_FIX = 'set HF_TOKEN, or key "token" of the Secret hf-token'
# The Hub may truncate a repository's list of files at this length. Its tree API is paginated.
_MAX_SIBLINGS = 1000


class HubStorage(Storage):
    """A model or dataset repository, or a directory or file in one."""

    uri: HubUri
    server = "hub"  # a mirror serves the same names
    keeps_history = True
    offline_variable = "HF_HUB_OFFLINE"

    @contextmanager
    def connect(self) -> Iterator[None]:
        variables, kind = self.credentials, "dataset" if self.is_dataset else "model"
        # Only a full commit hash is pinned: a branch or a tag can move.
        self.is_pinned = bool(re.fullmatch("[0-9a-f]{40}", self.uri.revision or ""))
        disable_progress_bars()
        constants.HF_HUB_DISABLE_TELEMETRY |= "HF_HUB_DISABLE_TELEMETRY" not in variables
        constants.HF_HUB_DISABLE_XET |= variables.is_true("HF_HUB_DISABLE_XET")
        self._token = variables.first(*_TOKEN_VARIABLES) or hub.get_token()
        endpoint = (variables.first("HF_ENDPOINT") or "").rstrip("/")
        self._api = hub.HfApi(endpoint=endpoint or None, token=self._token or False)
        self._name, self._is_writing = f"{kind} repository {self.uri.repository}", False
        self._repo: dict[str, Any] = {"repo_id": self.uri.repository, "repo_type": kind}
        self._repo["revision"] = self.uri.revision
        tuning = {name: value for name, value in variables.items() if name.startswith("HF_XET_")}
        with variables.ca_bundle() as bundle:
            ca = {"SSL_CERT_FILE": bundle} if bundle else {}
            with _network_settings(variables.proxy_variables() | ca | tuning):
                yield

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        endpoint = self._api.endpoint
        try:
            if self.credentials.is_true(self.offline_variable):
                raise errors.OfflineModeIsEnabled
            yield
        except errors.HfHubHTTPError as error:
            raise self._refusal(error) from None
        except errors.HFValidationError as error:
            raise StepError(f"{self._name} is not a valid name: {error}") from None
        except errors.OfflineModeIsEnabled:
            raise Offline(f"cannot reach {self._name}; unset {self.offline_variable}") from None
        except (httpx2.TransportError, errors.LocalEntryNotFoundError) as error:
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                raise self._refusal(error.__cause__) from None
            if ssl.SSLCertVerificationError.__name__ in repr(error) or "CERTIFICATE" in str(error):
                fix = "set SSL_CERT_FILE to your CA bundle"
                raise StepError(f"the certificate of {endpoint} is not trusted; {fix}") from None
            fix = "check the network, HF_ENDPOINT and HTTPS_PROXY"
            raise TransientError(f"cannot reach {endpoint} ({error}); {fix}") from None
        except (RuntimeError, ConnectionError, TimeoutError) as error:
            # Large files travel by LFS or Xet, whose failures are wrapped in these.
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                raise self._refusal(error.__cause__) from None
            raise TransientError(f"a transfer with {self._name} failed ({error})") from None

    def snapshot(self, target: Path) -> Snapshot:
        """Also pin all later reads to the commit that was listed."""
        path, found = self.uri.path, {file.key: file for file in self._pin_and_list()}
        keys = [key for key in found if PurePosixPath(key).is_relative_to(path)]
        if path and not keys:
            fix = f"it has {', '.join([*found][:10])}" if found else "check the path"
            raise StepError(f'{self._name} has no file or directory "{path}"; {fix}')
        # Kubeflow's SDK expects a dataset's files at their full path; a model must be at the top.
        base = PurePosixPath(path).parent if path in found else PurePosixPath(path)
        base = PurePosixPath() if self.is_dataset else base
        files = [replace(found[k], path=str(PurePosixPath(k).relative_to(base))) for k in keys]
        origin = {"repository": self.uri.repository, "revision": self._repo["revision"]}
        return Snapshot(files, origin, is_one_file=path in found)

    @retried
    def list(self, directory: str = ".", *, recursive: bool = True) -> dict[str, RemoteFile]:
        path = None if self._key(directory) == "." else self._key(directory)
        with suppress(errors.RemoteEntryNotFoundError):
            tree = self._api.list_repo_tree(path_in_repo=path, recursive=recursive, **self._repo)
            return {file.path: file for file in self._files_of(tree)}
        return {}

    @retried
    def read(self, name: str) -> bytes | None:
        try:
            return self._get(self._key(name), {})
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            return None

    def open(self, file: RemoteFile) -> BinaryIO:
        return open_ranges(file, self._read_range)

    @retried
    def download(self, file: RemoteFile, target: Path) -> None:
        # The download call would report a refusal as a connection error.
        self._api.get_hf_file_metadata(url=self._url(file.key), timeout=60)
        scratch = target.with_name(f".{target.name}.partial")  # kept for a retry to resume in
        fetched = self._api.hf_hub_download(filename=file.key, local_dir=scratch, **self._repo)
        Path(fetched).replace(target)
        shutil.rmtree(scratch, ignore_errors=True)

    @retried
    def create(self, workspace: Workspace) -> None:
        repository, branch, self._is_writing = self.uri.repository, self.uri.revision, True
        if not self._token:
            raise StepError(f"writing to the Hub needs a token; {_TOKEN_FIX}")
        if not self._api.repo_exists(repository):
            self._api.create_repo(repository, private=True, exist_ok=True)
            log.info("Created the private repository %s", repository)
        if branch and not self._api.revision_exists(repository, branch):
            self._api.create_branch(repository, branch=branch, exist_ok=True)

    def upload(self, name: str, source: Path | bytes) -> None:
        self.commit({name: source}, [], f"Add {name}")

    def delete(self, name: str) -> None:
        if self.stat(name):
            self.commit({}, [name], f"Remove {name}")

    def transaction(self, name: str, files: Mapping[str, LocalFile]) -> "HubTransaction":
        return HubTransaction(self, files)

    def abort_transactions(self, prefix: str) -> None:
        """An unfinished commit leaves nothing in the repository."""

    def export_name(self, result: PurePosixPath) -> str | None:
        """Put the model at the top, for loaders. Skip logs: they quote data, and may go public."""
        return None if result.parts[0] == "logs" else str(result).removeprefix("model/")

    @retried
    def head(self) -> str | None:
        """Return the commit that the branch is at."""
        return self._api.repo_info(timeout=60, **self._repo).sha

    @retried
    def commit(
        self,
        added: Mapping[str, Path | bytes],
        removed: Sequence[str],
        title: str,
        parent: str | None = None,
    ) -> None:
        """Make one commit. With `parent`, raise Conflict if the branch has moved past it."""
        operations: Sequence[hub.CommitOperation] = [
            *(hub.CommitOperationDelete(self._key(name)) for name in removed),
            *(hub.CommitOperationAdd(self._key(name), source) for name, source in added.items()),
        ]
        try:
            self._api.create_commit(
                operations=operations, commit_message=title, parent_commit=parent, **self._repo
            )
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in (409, 412):
                raise
            kind = Conflict if parent else TransientError
            raise kind(f"another commit to {self._name} came in between") from None

    @retried
    def _pin_and_list(self) -> Sequence[RemoteFile]:
        info = self._api.repo_info(timeout=20, **self._repo)
        if len(getattr(info, "siblings", None) or []) < _MAX_SIBLINGS:
            info = self._api.repo_info(files_metadata=True, timeout=60, **self._repo)
            self._repo["revision"] = commit = info.sha
            return [
                RemoteFile(key, key, file.size, file.blob_id or (commit and f"{commit}/{key}"))
                for file in getattr(info, "siblings", None) or []
                if (key := file.rfilename)
            ]
        self._repo["revision"], path = info.sha, self.uri.path
        named = self._api.get_paths_info(paths=path, **self._repo) if path else []
        return [*self._files_of(named)] or [*self.list().values()]

    def _files_of(self, tree: Iterable[object]) -> Iterator[RemoteFile]:
        for entry in tree:
            if isinstance(entry, hub.RepoFile):
                name = str(PurePosixPath(entry.path).relative_to(self.uri.path))
                sha256 = entry.lfs.sha256 if entry.lfs else None
                yield RemoteFile(name, entry.path, entry.size, entry.blob_id, sha256)

    @retried
    def _read_range(self, key: str, span: range) -> bytes:
        content = self._get(key, {"Range": range_header(span), "Accept-Encoding": "identity"})
        check_length(len(content), span)
        return content

    def _get(self, key: str, headers: dict[str, str]) -> bytes:
        headers = build_hf_headers(token=self._token or False) | headers
        answer = hub.get_session().get(
            self._url(key), headers=headers, follow_redirects=True, timeout=60
        )
        hub.hf_raise_for_status(answer)
        return answer.content

    def _key(self, name: str) -> str:
        return str(PurePosixPath(self.uri.path, name))

    def _url(self, key: str) -> str:
        return hub.hf_hub_url(filename=key, endpoint=self._api.endpoint, **self._repo)

    def _refusal(self, error: errors.HfHubHTTPError) -> StepError:
        code = error.response.status_code
        access = "use a token that has access" if self._token else _TOKEN_FIX
        if self._is_writing and code in (401, 403):
            return StepError(f"the token may not write to {self._name}; use one with write access")
        if isinstance(error, errors.GatedRepoError):
            return StepError(f"{self._name} is gated; accept its terms on the Hub, then {access}")
        if isinstance(error, errors.RevisionNotFoundError):
            revision = self.uri.revision
            return StepError(f'{self._name} has no revision "{revision}"; use a branch or commit')
        if isinstance(error, errors.RepositoryNotFoundError) or code == 404:
            return StepError(f"{self._name} was not found; check the name or, if private, {access}")
        if code in (408, 429) or code >= 500:
            message = f"{self._api.endpoint} answered {code} for {self._name}"
            if wait := _retry_after(error.response.headers):
                message += f" and asks to wait {wait:.0f} s"
            if code == 429 and not self._token:
                message += f"; for a higher rate limit, {_TOKEN_FIX}"
            return TransientError(message, wait)
        if code == 401 and self._token:
            return StepError(f"the Hub refused the token for {self._name}; {_TOKEN_FIX} again")
        return StepError(f"access to {self._name} was refused ({code}); check the name or {access}")


class HubTransaction(Transaction):
    """A transaction as one commit, which the Hub refuses if the branch has moved meanwhile."""

    def __init__(self, storage: HubStorage, files: Mapping[str, LocalFile]) -> None:
        self._hub, self._files = storage, files
        self._parent: str | None = None
        self._removed: set[str] = set()

    def stage(self, replacing: bool) -> None:
        """Do nothing: the commit must transfer the files, since it decides which are unchanged."""

    def fence_others(self) -> None:
        self._parent = self._hub.head()

    def begin(self, marker: bytes) -> None:
        pass

    def remove(self, file: RemoteFile) -> None:
        self._removed.add(file.path)

    def publish(self, name: str) -> None:
        self._removed.discard(name)

    def commit(self, marker: bytes) -> None:
        added: dict[str, Path | bytes] = {name: file.path for name, file in self._files.items()}
        added[MARKER] = marker
        self._hub.commit(added, sorted(self._removed), "Add the trained model", self._parent)

    def discard(self) -> None:
        pass


def _retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that the `Retry-After` or `RateLimit` header asks to wait, or 0."""
    limit = parse_ratelimit_headers(headers)
    wait = limit.reset_in_seconds + 1 if limit and not limit.remaining else 0  # it rounds down
    with suppress(urllib3.exceptions.InvalidHeader):
        return max(wait, urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0")))
    return wait


@contextmanager
def _network_settings(variables: Mapping[str, str]) -> Iterator[None]:
    """Export the proxy and the CA for a while: Xet's native client reads only the environment."""
    with ExitStack() as restore:
        for name, value in variables.items():
            if (before := os.environ.get(name)) is None:
                restore.callback(os.environ.pop, name, None)
            else:
                restore.callback(os.environ.__setitem__, name, before)
            os.environ[name] = value
        hub.close_session()  # the shared HTTP client reads them when it is created
        restore.callback(hub.close_session)
        yield
