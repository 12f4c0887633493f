"""The variables that configure one store: keys, tokens, endpoint, proxy, CA and retries."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import certifi

from shunter_steps.core.step import StepError

DOWNLOAD_RETRIES, UPLOAD_RETRIES = "DOWNLOAD_RETRIES", "UPLOAD_RETRIES"
_DEFAULT_RETRIES = 5
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")


class Credentials(dict[str, str]):
    """A store's variables by name. One step may use several stores, each with its own."""

    @classmethod
    def from_environment(cls, prefix: str = "") -> "Credentials":
        """Copy the environment. A variable with `prefix` overrides the one without it."""
        own = {n.removeprefix(prefix): v for n, v in os.environ.items() if n.startswith(prefix)}
        return cls(os.environ | own)

    def __repr__(self) -> str:
        return "Credentials(...)"

    def first(self, *names: str) -> str | None:
        """Return the first value that is not blank, stripped: Secrets often end in a newline."""
        return next(filter(None, (self.get(name, "").strip() for name in names)), None)

    def is_true(self, name: str) -> bool:
        return (self.first(name) or "").lower() in ("1", "on", "true", "yes")

    def retries(self, variable: str) -> int:
        if not (text := self.first(variable) or str(_DEFAULT_RETRIES)).isdecimal():
            raise StepError(f"{variable} must be a whole number, such as {_DEFAULT_RETRIES}")
        return int(text)

    def proxy_variables(self) -> dict[str, str]:
        """Return `HTTPS_PROXY`, `no_proxy` and the like, with the lower-case names last."""
        return {name: self[name] for name in sorted(self) if name.lower().endswith("_proxy")}

    @contextmanager
    def ca_bundle(self) -> Iterator[str | None]:
        """Yield a file with the public and the private CAs, or None if no private CA is set.

        Each client reads a different variable, and drops the public CAs when that variable is set.
        """
        if not (named := {self[name]: name for name in _CA_VARIABLES if self.get(name)}):
            yield None
            return
        with tempfile.NamedTemporaryFile(suffix=".pem") as bundle:
            for path in [certifi.where(), *named]:
                if not Path(path).is_file():
                    raise StepError(f"{named[path]} names {path}, which is not a file; mount it")
                bundle.write(Path(path).read_bytes() + b"\n")
            bundle.flush()
            yield bundle.name
