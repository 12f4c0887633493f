"""A connection to an `hf://` address, whose failures name their fix."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub import HfApi, errors, get_token
from huggingface_hub.utils.tqdm import disable_progress_bars

from shunter.api.uris import HubUri
from shunter_steps.core.step import StepError
from shunter_steps.storage.retries import Offline, TransientError, Unreachable

# The runtimes fill the last from the Secret hf-token. Its own name lets a job's token win.
_TOKEN_VARIABLES = ("ACCESS_TOKEN", "HF_TOKEN", "SHUNTER_DEFAULT_HF_TOKEN")
TOKEN_FIX = 'set HF_TOKEN, or key "token" of the Secret hf-token'


class HubPlace:
    def __init__(self, address: HubUri, kind: str) -> None:
        disable_progress_bars()
        tokens = (os.environ.get(name, "").strip() for name in _TOKEN_VARIABLES)
        self._token = next(filter(None, tokens), None) or get_token()
        self._api = HfApi(
            endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None,
            token=self._token or False,
        )
        self._address, self._kind = address, kind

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
            raise Offline(f"cannot reach {self._name}; unset HF_HUB_OFFLINE") from None
        except (httpx2.TransportError, errors.LocalEntryNotFoundError) as error:
            if ssl.SSLCertVerificationError.__name__ in repr(error) or "CERTIFICATE" in str(error):
                raise StepError(
                    f"the certificate of {self._api.endpoint} is not trusted; "
                    "set SSL_CERT_FILE to your CA bundle"
                ) from None
            raise Unreachable(
                f"cannot reach {self._api.endpoint} ({error}); "
                "check the network, HF_ENDPOINT and HTTPS_PROXY"
            ) from None
        except (RuntimeError, ConnectionError, TimeoutError) as error:
            # Large files travel by LFS or Xet, whose failures come wrapped like this.
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                raise self._refusal(error.__cause__) from None
            raise TransientError(f"a transfer with {self._name} broke off ({error})") from None

    def _refusal(self, error: errors.HfHubHTTPError) -> StepError:
        code = error.response.status_code
        access = "use a token that has access" if self._token else TOKEN_FIX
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
            return StepError(f"the Hub refused the token for {self._name}; {TOKEN_FIX} anew")
        return StepError(f"access to {self._name} was refused ({code}); check the name or {access}")
