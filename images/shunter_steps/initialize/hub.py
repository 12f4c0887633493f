"""`hf://` addresses."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import httpx2
from huggingface_hub import HfApi, errors, get_token, hf_hub_url

from shunter.api.addresses import HubAddress
from shunter_steps.initialize.source import RemoteFile, TransientError
from shunter_steps.step import StepError

# The runtimes fill the last from the Secret hf-token. Its own name lets a job's token win.
_TOKEN_VARIABLES = ("ACCESS_TOKEN", "HF_TOKEN", "SHUNTER_DEFAULT_HF_TOKEN")
_TOKEN_FIX = 'set HF_TOKEN, or key "token" of the Secret hf-token'


class HubSource:
    def __init__(self, address: HubAddress, kind: str) -> None:
        tokens = (os.environ.get(name, "").strip() for name in _TOKEN_VARIABLES)
        self._token = next(filter(None, tokens), None) or get_token()
        self._api = HfApi(token=self._token or False)
        self._address, self._kind = address, kind
        self._commit = address.revision
        self.names_one_file = False

    def list_files(self) -> list[RemoteFile]:
        # A download call would blame the connection for a repository that is refused.
        with self._explained():
            info = self._api.repo_info(
                self._address.repository,
                repo_type=self._kind,
                revision=self._address.revision,
                files_metadata=True,
                timeout=60,
            )
        self._commit = info.sha
        path = self._address.path
        sizes = {file.rfilename: file.size for file in getattr(info, "siblings", None) or []}
        self.names_one_file = path in sizes
        keys = [key for key in sizes if PurePosixPath(key).is_relative_to(path)]
        if path and not keys:
            raise StepError(
                f'{self._name} has no file or folder "{path}"; it has {", ".join(list(sizes)[:10])}'
            )
        # Kubeflow's SDK expects a dataset's files at their full path; a model must be at the top.
        base = PurePosixPath(path).parent if self.names_one_file else PurePosixPath(path)
        base = base if self._kind == "model" else PurePosixPath()
        return [RemoteFile(str(PurePosixPath(k).relative_to(base)), k, sizes[k]) for k in keys]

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

    @property
    def _name(self) -> str:
        return f"{self._kind} repository {self._address.repository}"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.HfHubHTTPError as error:
            raise self._refusal(error) from None
        except errors.HFValidationError as error:
            raise StepError(f"{self._name} is not a valid name: {error}") from None
        except errors.OfflineModeIsEnabled:
            raise StepError(f"cannot fetch {self._name}; unset HF_HUB_OFFLINE") from None
        except (httpx2.TransportError, errors.LocalEntryNotFoundError) as error:
            if ssl.SSLCertVerificationError.__name__ in repr(error) or "CERTIFICATE" in str(error):
                raise StepError(
                    f"the certificate of {self._api.endpoint} is not trusted; "
                    "set SSL_CERT_FILE to your CA bundle"
                ) from None
            raise TransientError(
                f"cannot reach {self._api.endpoint} ({error}); "
                "check the network, HF_ENDPOINT and HTTPS_PROXY"
            ) from None

    def _refusal(self, error: errors.HfHubHTTPError) -> StepError:
        code = error.response.status_code
        access = "use a token that has access" if self._token else _TOKEN_FIX
        if isinstance(error, errors.GatedRepoError):
            return StepError(f"{self._name} is gated; accept its terms on the Hub, then {access}")
        if isinstance(error, errors.RevisionNotFoundError):
            revision = self._address.revision
            return StepError(f'{self._name} has no revision "{revision}"; use a branch or commit')
        if isinstance(error, errors.RepositoryNotFoundError) or code == 404:
            return StepError(f"{self._name} was not found; check the name or, if private, {access}")
        if code in (408, 429) or code >= 500:
            return TransientError(f"{self._api.endpoint} answered {code} for {self._name}")
        if code == 401 and self._token:
            return StepError(f"the Hub refused the token for {self._name}; {_TOKEN_FIX} anew")
        return StepError(f"access to {self._name} was refused ({code}); check the name or {access}")
