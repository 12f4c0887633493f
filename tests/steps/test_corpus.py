import gzip
import json
import logging
import random

import pyarrow.feather
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from shunter.training.objectives import parse_settings
from shunter_steps.core.cache import cache_use
from shunter_steps.core.step import StepError
from shunter_steps.data import store as corpus_store
from shunter_steps.data.store import CorpusStore
from shunter_steps.prepare.__main__ import prepare
from tests.steps.test_row_meaning import with_bos
from tests.support.s3 import BUCKET
from tests.support.tiny import save_model, save_rows, without_weights
from tests.support.web import COMMIT, Hub, OneObject, private_ca, serving

TEXTS = ["One document.\n\nWith two paragraphs.", "007", "And ½ more"]
ROWS = [{"id": n, "Text": text} for n, text in enumerate([TEXTS[0], "", *TEXTS[1:]])]
WHOLE = "".join(f"{text}<|im_end|>" for text in TEXTS)


@pytest.fixture
def stream(workspace, monkeypatch, caplog):
    without_weights(workspace.model)
    caplog.set_level(logging.INFO)

    def stream(uri, *entries, **env):
        """Returns the corpus as text."""
        caplog.clear()
        for name, value in {"STORAGE_URI": uri, **env}.items():
            monkeypatch.setenv(f"SHUNTER_CORPUS_{name}", value)
        prepare(workspace, parse_settings(["pretrain=true", "tokenizer.max_seq_len=2", *entries]))
        store = CorpusStore(workspace.prepared, 1)
        store = CorpusStore(workspace.prepared, len(store))
        return AutoTokenizer.from_pretrained(workspace.tokenizer).decode(store[0].tokens.tolist())

    return stream


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.csv", "a.parquet", "a.arrow"])
def test_each_format_across_small_shards(stream, tmp_path, monkeypatch, name):
    monkeypatch.setattr(corpus_store, "TOKENS_PER_SHARD", 7)
    path, table = tmp_path / name, pyarrow.Table.from_pylist(ROWS)
    {
        "a.jsonl": lambda: save_rows(path, ROWS),
        "a.json.gz": lambda: path.write_bytes(gzip.compress(json.dumps(ROWS).encode())),
        "a.csv": lambda: path.write_text(
            "\ufeffText\r\n" + "".join(f'"{t}"\r\n\r\n' for t in TEXTS)
        ),
        "a.parquet": lambda: pyarrow.parquet.write_table(table, path),
        "a.arrow": lambda: pyarrow.feather.write_feather(table, path),
    }[name]()
    assert stream(f"file://{path}") == WHOLE


def test_a_text_file_is_one_document(stream, tmp_path, monkeypatch):
    monkeypatch.setattr("shunter_steps.data.corpus._PIECE_CHARACTERS", 3)
    (directory := tmp_path / "texts").mkdir()
    for number, text in enumerate(TEXTS):
        (directory / f"{number}.txt").write_text(text)
    assert stream(f"file://{directory}") == WHOLE
    assert stream(f"file://{directory}", "dataset.data_files=1.*") == "007<|im_end|>"
    assert (
        stream(f"file://{directory}", "max_steps=2", "global_batch_size=2", "dataset.held_out=1")
        == WHOLE[:10]
    )


def test_globs_keep_their_order_and_stay_in_their_directory(stream, tmp_path):
    for name in ("a", "b", "val/c"):
        save_rows(tmp_path / f"texts/{name}.jsonl", [{"text": name[-1]}])
    for patterns, expected in (("b.*,*.jsonl", "ba"), ("**/*.jsonl", "abc")):
        text = stream(f"file://{tmp_path}/texts", f"dataset.data_files={patterns}")
        assert text.replace("<|im_end|>", "") == expected


def test_a_directory_of_a_large_repository(stream):
    files = {f"data/{n}.json": b"" for n in range(1000)} | {
        "sample/a.json": json.dumps(ROWS).encode()
    }
    with serving(Hub({"main": files}).handler()) as endpoint:
        for path in ("sample", "sample/a.json"):
            assert stream(f"hf://org/name/{path}", HF_ENDPOINT=endpoint) == WHOLE


def test_the_budget_bounds_what_is_fetched_from_the_hub(stream, tmp_path, monkeypatch):
    monkeypatch.setattr("shunter_steps.data.corpus._BATCH_CHARACTERS", 20_000)
    noise = random.Random(0)
    table = pyarrow.table({"text": [noise.randbytes(5000).hex() for _ in range(3000)]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=100)
    content = (tmp_path / "a.parquet").read_bytes()
    hub = Hub({"main": {"sample/0.parquet": content, "sample/1.parquet": content}}, token="needed")
    with serving(hub.handler()) as endpoint:
        access = {"HF_ENDPOINT": endpoint, "ACCESS_TOKEN": "needed"}
        assert (
            stream("hf://org/name/sample", "dataset.max_tokens=15k", **access)[:10_000]
            == table["text"][0].as_py()
        )
    assert set(hub.fetched) == {"0.parquet"}
    assert hub.bytes_sent < len(content) / 3


def test_the_same_inputs_do_no_work_twice(stream, s3, tmp_path, monkeypatch, caplog):
    uri = s3.put("corpus/a.jsonl", save_rows(tmp_path / "a.jsonl", ROWS).read_bytes())
    for name, value in s3.env.items():
        monkeypatch.setenv(f"SHUNTER_CREDENTIALS_{name}", value)

    def source_of_tokens(cache, *entries):
        monkeypatch.setenv("SHUNTER_CACHE", str(tmp_path / cache))
        text = stream(uri, f"dataset.cache=s3://{BUCKET}/{tmp_path.name}", *entries, **s3.env)
        assert text == (WHOLE[:5] if entries else WHOLE)
        assert cache_use.was_hit == ("Reading" not in caplog.text)
        return (
            "read" if "Reading" in caplog.text else "s3" if "cache at s3" in caplog.text else "pvc"
        )

    assert [source_of_tokens(cache) for cache in "aabb"] == ["read", "pvc", "s3", "pvc"]
    assert source_of_tokens("a", "dataset.max_tokens=5") == "read"
    s3.put("corpus/a.jsonl", json.dumps(ROWS).encode())
    assert source_of_tokens("a") == "read"


def test_a_corpus_behind_a_private_ca(stream, tmp_path):
    class Corpus(OneObject):
        body = json.dumps(ROWS).encode()

    bundle, tls = private_ca(tmp_path)
    with serving(Corpus, tls) as endpoint:
        settings = {"ENDPOINT": endpoint, "SSL_CERT_FILE": str(bundle), "DOWNLOAD_RETRIES": "0"}
        assert stream("s3://bucket/a.json", **settings) == WHOLE


def test_a_filled_cache_needs_no_network_if_the_commit_is_pinned(stream, tmp_path, monkeypatch):
    monkeypatch.setenv("SHUNTER_CACHE", str(tmp_path / "cache"))
    files = {"a.json": json.dumps(ROWS).encode(), "README.md": b"# Texts"}
    with serving(Hub({"main": files, COMMIT: files}).handler()) as endpoint:
        for uri in ("hf://org/name", f"hf://org/name@{COMMIT}"):
            assert stream(uri, HF_ENDPOINT=endpoint, DOWNLOAD_RETRIES="0") == WHOLE
    assert stream(f"hf://org/name@{COMMIT}") == WHOLE
    with pytest.raises(StepError, match="cannot reach"):
        stream("hf://org/name")


def test_a_document_that_has_bos_or_eos_gets_no_second(stream, workspace, tmp_path):
    with_bos(workspace.model)
    texts = ["a", "<|im_start|>a", "a<|im_end|>", "<|im_start|>a<|im_end|>"]
    path = save_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    assert stream(f"file://{path}") == texts[-1] * 4


def test_a_corpus_of_several_configurations_needs_a_choice(stream, tmp_path):
    for name in ("en", "de"):
        save_rows(tmp_path / f"texts/{name}/a.jsonl", [{"text": name}])
    configs = "[{config_name: en, data_dir: en}, {config_name: de, data_dir: de}]"
    (tmp_path / "texts/README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    with pytest.raises(StepError, match="configurations, en, de"):
        stream(f"file://{tmp_path}/texts")
    assert stream(f"file://{tmp_path}/texts", "dataset.data_dir=de") == "de<|im_end|>"


@pytest.mark.parametrize(
    ("rows", "entries", "expected"),
    [
        (None, [], "does not exist"),
        ([], [], "the corpus has no text"),
        ([{"body": "a"}], [], "dataset.column_map"),
        (ROWS, ["tokenizer.max_seq_len=500"], "less than one sequence"),
    ],
)
def test_missing_data_is_an_error(stream, tmp_path, rows, entries, expected):
    if rows is not None:
        save_rows(tmp_path / "a.jsonl", rows)
    with pytest.raises(StepError, match=expected):
        stream(f"file://{tmp_path}/a.jsonl", *entries)


def test_a_tokenizer_from_elsewhere_must_fit_the_vocabulary(
    stream, workspace, tiny_model, tmp_path
):
    uri = f"file://{save_rows(tmp_path / 'a.jsonl', ROWS)}"
    for path in workspace.model.glob("tokenizer*"):
        path.unlink()
    assert stream(uri, f"tokenizer.path=file://{tiny_model}") == WHOLE
    save_model(workspace.model, vocab_size=200, eos_token_id=1)
    with pytest.raises(StepError, match=r"has 258 tokens, but the model 200; .* to 384"):
        stream(uri)
