"""`prepare` may talk to two stores, whose settings have the same names but for a prefix."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from shunter_steps.storage.certificates import shared_ca_bundle

_KEPT = ("HOME", "USER")


@contextmanager
def settings_under(prefix: str) -> Iterator[None]:
    before = dict(os.environ)
    own = {
        name.removeprefix(prefix): text for name, text in before.items() if name.startswith(prefix)
    }
    os.environ.update({name: value for name, value in own.items() if name not in _KEPT})
    try:
        with shared_ca_bundle():
            yield
    finally:
        os.environ.clear()
        os.environ.update(before)
