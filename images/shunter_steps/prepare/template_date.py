"""Recovers the date that the chat template printed into a resumed checkpoint's prompts.

The checkpoint records only a digest of its tokens, and the job that resumes it must tokenize with
the same date. So each recent date is substituted into the tokens until the digest matches.
"""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shunter_steps.checkpoint.fingerprint import data_digest
from shunter_steps.checkpoint.restore import checkpoint_to_resume
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.chat_template import TEMPLATE_DATE, ChatTemplate
from shunter_steps.data.custom_template import CustomTemplate
from shunter_steps.data.store import Example, TokenStore
from shunter_steps.data.tokenize import load_tokenizer

_DAYS_TRIED = 730


def date_of_resumed_run(workspace: Workspace, template: CustomTemplate) -> date | None:
    """Return the resumed run's date, if its tokens differ from this job's only by the date."""
    store = TokenStore(workspace.prepared)
    if not (store.record.get("prints_date") and (start := checkpoint_to_resume())):
        return None
    if (digest := start.fingerprint["data.digest"]) == data_digest(store):
        return None
    tokenizer = load_tokenizer(workspace.model, template)

    def sample_tokens(day: date) -> NDArray[np.uint32]:
        text = ChatTemplate(tokenizer, day).sample
        return np.array(tokenizer.encode(text, add_special_tokens=False), np.uint32)

    own, tomorrow = sample_tokens(TEMPLATE_DATE), date.today() + timedelta(1)  # for any time zone
    for day in (tomorrow - timedelta(days) for days in range(_DAYS_TRIED)):
        if len(other := sample_tokens(day)) == len(own) and (other != own).any():
            end = np.flatnonzero(other != own)[-1] + 1
            if data_digest(_Redated(workspace.prepared, own[:end], other[:end])) == digest:
                return day
    return None


class _Redated(TokenStore):
    """A store whose examples begin with `other` in place of `own`."""

    def __init__(self, directory: Path, own: NDArray[np.uint32], other: NDArray[np.uint32]) -> None:
        super().__init__(directory)
        self._own, self._other = own, other

    def __getitem__(self, index: int) -> Example:
        example, length = super().__getitem__(index), len(self._own)
        if not np.array_equal(example.tokens[:length], self._own):
            return example
        return Example(np.concatenate([self._other, example.tokens[length:]]), example.is_target)
