"""A private CA, named in any of the usual variables, counts for every client."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import certifi

from shunter_steps.core.step import StepError
from shunter_steps.storage.environment import environment_with

_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")


@contextmanager
def shared_ca_bundle() -> Iterator[None]:
    """Each client reads another variable, and drops the public CAs when it finds one set."""
    named = {os.environ[name]: name for name in _VARIABLES if os.environ.get(name)}
    if not named:
        yield
        return
    with tempfile.NamedTemporaryFile(suffix=".pem") as bundle:
        for path in [certifi.where(), *named]:
            if not Path(path).is_file():
                raise StepError(f"{named[path]} names {path}, which is not a file; mount it")
            bundle.write(Path(path).read_bytes() + b"\n")
        bundle.flush()
        with environment_with(dict.fromkeys(_VARIABLES, bundle.name)):
            yield
