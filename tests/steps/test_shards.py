import json
import os

import pytest

from shunter.training.objectives import parse_settings
from shunter_steps.core.step import StepError
from shunter_steps.data import store as corpus_store
from shunter_steps.data.store import CorpusStore
from shunter_steps.prepare.__main__ import prepare


@pytest.fixture
def pretrain(workspace, monkeypatch):
    def pretrain(corpus, *entries):
        monkeypatch.setenv("SHUNTER_CORPUS_STORAGE_URI", f"file://{corpus}")
        prepare(workspace, parse_settings(["pretrain=true", "tokenizer.max_seq_len=2", *entries]))
        store = CorpusStore(workspace.prepared, 2)
        return [store[index].tokens.tolist() for index in range(len(store))]

    return pretrain


@pytest.fixture
def shards(pretrain, workspace, tmp_path, monkeypatch):
    """An earlier job's `prepared` directory, and the sequences in it."""
    monkeypatch.setattr(corpus_store, "TOKENS_PER_SHARD", 7)
    (tmp_path / "text.txt").write_text("Text for a few shards.")
    sequences = pretrain(tmp_path / "text.txt")
    return workspace.prepared.rename(tmp_path / "shards"), sequences


@pytest.mark.parametrize("in_place", [True, False])
def test_shards_are_used_as_they_are(shards, pretrain, workspace, monkeypatch, in_place):
    directory, sequences = shards
    before = (directory / "dataset.json").read_text()
    monkeypatch.setenv("SHUNTER_CORPUS_SHUNTER_IN_PLACE", str(in_place).lower())
    assert pretrain(directory) == sequences
    assert (workspace.prepared / "shard-00002.u32").is_symlink() == in_place
    assert pretrain(directory, "dataset.max_tokens=8") == sequences[:4]
    assert (directory / "dataset.json").read_text() == before


def test_shards_that_are_cut_short_or_of_another_tokenizer(shards, pretrain):
    directory, _ = shards
    os.truncate(directory / "shard-00001.u32", 8)
    with pytest.raises(StepError, match=r"shard-00001\.u32 is missing or truncated"):
        pretrain(directory)
    tokenizer = json.loads((path := directory / "tokenizer/tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(StepError, match="tokenizer other than"):
        pretrain(directory)
