"""Outages pass, so try again after growing pauses."""

import os
from collections.abc import Callable
from typing import TypeVar

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
)

from shunter_steps.core.step import StepError, log

T = TypeVar("T")
DOWNLOAD_RETRIES = "DOWNLOAD_RETRIES"
_DEFAULT_RETRIES = 5


class TransientError(StepError):
    """Trying again may help."""


class Unreachable(TransientError):
    """No server answered."""


class Offline(StepError):
    """The user has ruled out the network."""


def with_retries(attempt: Callable[[], T], variable: str) -> T:
    """`variable` may hold the number of retries."""

    def announce(state: RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        log.warning("%s. Trying again in %.0f s", error, state.upcoming_sleep)

    retrying = Retrying(
        retry=retry_if_exception_type(TransientError),
        stop=stop_after_attempt(1 + int(os.environ.get(variable, _DEFAULT_RETRIES))),
        wait=wait_exponential(max=60),
        before_sleep=announce,
        reraise=True,
    )
    return retrying(attempt)
