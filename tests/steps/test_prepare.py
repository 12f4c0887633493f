import json
import re

import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from shunter.api.settings import parse_settings
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.step import StepError
from shunter_steps.token_store import TokenStore
from shunter_steps.workspace import write_record
from tests.support.tiny import save_rows, save_tokenizer

ROWS = [
    {"instruction": "Add.", "input": "1 and ½", "output": "1.50"},
    {"instruction": "Greet.", "input": "", "output": "Hi"},
]
EXPECTED = [
    "<|im_start|>user\nAdd.\n\n1 and ½<|im_end|>\n<|im_start|>assistant\n«1.50<|im_end|>\n»",
    "<|im_start|>user\nGreet.<|im_end|>\n<|im_start|>assistant\n«Hi<|im_end|>\n»",
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def prepared(workspace, *settings):
    """Each example as text, with the trained parts between « and »."""
    prepare(workspace, parse_settings(settings))
    store, tokenizer = (
        TokenStore(workspace.prepared),
        AutoTokenizer.from_pretrained(workspace.tokenizer),
    )
    texts = []
    for example in (store[index] for index in range(len(store))):
        marked, trained = [], False
        for token, is_target in zip(
            [*example.tokens, None], [*example.is_target, False], strict=True
        ):
            if is_target != trained:
                marked += tokenizer.encode("«" if (trained := is_target) else "»")
            marked += [] if token is None else [token]
        texts.append(tokenizer.decode(marked))
    return texts


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


SAVED = {
    "lines": ("a.jsonl", LINES),
    "array": ("a.json", json.dumps(ROWS, indent=2)),
    "lines-named-json": ("a.JSON", LINES),
    "array-named-jsonl": ("a.jsonl", json.dumps(ROWS)),
    "wrapped": ("a.json", json.dumps({"version": 1, "data": ROWS})),
    "windows": ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n")),
    "blank-rows": (
        "a.jsonl",
        "\n" + LINES.replace("\n", '\n\n{"instruction": " ", "output": null}\n'),
    ),
    "capitals": (
        "a.jsonl",
        LINES.replace('"instruction"', '"Instruction "').replace("output", "OUTPUT"),
    ),
    "numbers": ("a.jsonl", LINES.replace('"1.50"', "1.50").replace('""', "NaN")),
    "messages": (
        "a.json",
        json.dumps([chat("Add.\n\n1 and ½", "1.50"), chat("Greet.", [{"text": "Hi"}])]),
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_data_as_people_save_it_gives_the_same_tokens(workspace, form):
    name, content = SAVED[form]
    (workspace.dataset / name).write_bytes(content.encode())
    assert prepared(workspace) == EXPECTED


def test_a_hub_layout_in_parquet(workspace):
    (workspace.dataset / "data").mkdir()
    for split, rows in (("train", [*ROWS, ROWS[0] | {"output": ""}]), ("test", ROWS[:1])):
        path = workspace.dataset / f"data/{split}-00000-of-00001.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    write_record(workspace.dataset / ".shunter-download.json", {"repository": "org/name"})
    assert prepared(workspace) == EXPECTED
    assert TokenStore(workspace.prepared).counts["rows_dropped"] == 1
    assert prepared(workspace, "dataset.split=test") == EXPECTED[:1]
    assert prepared(workspace, f"dataset.data_files={workspace.dataset}/*/test*") == EXPECTED[:1]


def test_every_answer_of_a_conversation_is_trained(workspace):
    save_rows(workspace.dataset / "a.jsonl", [chat("same", "same", "b", "c", "unanswered")])
    assert re.findall("«(.*?)<", prepared(workspace)[0]) == ["same", "c"]


def test_a_template_that_rewrites_earlier_turns(workspace):
    thinking = "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
    template = "{% for m in messages %}[{{ m.role }}]" + thinking + "{{ m.content }}.{% endfor %}"
    save_tokenizer(
        workspace.model, template + "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    save_rows(workspace.dataset / "a.jsonl", [chat("a", "b", "c", "d")])
    assert prepared(workspace) == ["[user]a.[assistant]«b.»[user]c.[assistant]«<think></think>d.»"]


def test_a_base_model_gets_a_plain_template(workspace):
    (workspace.model / "chat_template.jinja").unlink()
    save_rows(workspace.dataset / "a.jsonl", [{"Q": "a", "A": "b"}])
    settings = ["dataset.column_map={input: q, output: a}", "dataset.new_system_prompt=s"]
    assert prepared(workspace, *settings) == [
        "### System:\ns\n\n### User:\na\n\n### Assistant:\n«b<|im_end|>»"
    ]


def test_truncation_is_counted(workspace):
    save_rows(workspace.dataset / "a.jsonl", ROWS)
    assert prepared(workspace, "tokenizer.max_seq_len=26")[0].endswith("«H»")
    counts = TokenStore(workspace.prepared).counts
    assert [counts[key] for key in ("rows", "examples", "rows_dropped", "rows_truncated")] == [
        2,
        1,
        1,
        1,
    ]
    with pytest.raises(StepError, match=r"no row has an answer within tokenizer.max_seq_len=5"):
        prepared(workspace, "tokenizer.max_seq_len=5")


BAD = {
    "empty": ("", "the dataset is empty"),
    "empty-array": ("[]", "the dataset is empty"),
    "no-answer": (LINES + '\n{"instruction": "a", "output": " "}', "a.jsonl line 4 has no answer"),
    "no-assistant": (json.dumps([ROWS[0], chat("a")]), "a.jsonl row 2 has no answer"),
    "no-question": ('{"instruction": "", "output": "a"}', "has no question"),
    "columns": ('{"q": "a", "r": "b"}', "has the columns q, r"),
    "role": ('{"messages": [{"role": "bot"}]}', 'message 1: "role" must be one of'),
    "history": ('{"instruction": "a", "output": "b", "history": [["c", "d"]]}', "not supported"),
    "no-content": ('{"messages": [{"role": "user", "text": "a"}]}', "has no question"),
    "nested": ('{"instruction": "a", "output": {"b": 1}}', '"output" must be text'),
    "syntax": (LINES + '{"instruction": "a",}', "a.jsonl line 3 is not valid JSON"),
    "not-a-row": ("[1]", "must be an object"),
    "deep": ("[" * 100_000, "nested too deeply"),
    "surrogate": ('{"instruction": "a", "output": "\\ud83d"}', "half of a"),
    "latin-1": (LINES.encode("latin-1"), "save it as UTF-8"),
    "long": (json.dumps(chat("a" * 2_000_000, "b")), "characters long"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_data_names_the_row_and_the_fix(workspace, case):
    content, expected = BAD[case]
    (workspace.dataset / "a.jsonl").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    with pytest.raises(StepError, match=re.escape(expected)):
        prepared(workspace)
    assert not (workspace.prepared / "dataset.json").exists()


@pytest.mark.parametrize(
    ("change", "setting", "expected"),
    [
        ({"model_type": "mamba"}, "epochs=1", "mamba models are not supported"),
        ({"intermediate_size": 64}, "epochs=1", "config.json implies"),
        ({"num_hidden_layers": 3}, "epochs=1", "weights lack model.layers.2"),
        ({}, "model.apply_lora_to_output=true", "tied to its embeddings"),
    ],
)
def test_a_model_that_cannot_train_is_refused_here(workspace, change, setting, expected):
    save_rows(workspace.dataset / "a.jsonl", ROWS)
    config = workspace.model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StepError, match=expected):
        prepared(workspace, setting)


def test_a_template_that_drops_the_system_message_and_ends_the_text(workspace):
    turns = (
        "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}.{% endfor %}"
    )
    ending = "{{ '[assistant]' if add_generation_prompt else eos_token }}"
    save_tokenizer(workspace.model, turns + ending)
    save_rows(workspace.dataset / "a.jsonl", [chat("yes or no", "yes", "c", "d") | {"system": "s"}])
    assert prepared(workspace) == [
        "[user]s\n\nyes or no.[assistant]«yes.»[user]c.[assistant]«d.<|im_end|>»"
    ]


def test_a_template_that_drops_reasoning(workspace):
    save_tokenizer(
        workspace.model, "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    )
    save_rows(workspace.dataset / "a.jsonl", [chat("a", "<think>b</think>c")])
    with pytest.raises(StepError, match="drops part of the answer"):
        prepared(workspace)


def test_a_mapped_column_is_read_once_and_wins(workspace):
    row = {"instruction": "Greet.", "response": "Hi", "tags": [], **chat("x", "y")}
    (workspace.dataset / "a.json").write_text(json.dumps(row))
    assert (
        prepared(workspace, "dataset.column_map={input: instruction, output: response}")
        == EXPECTED[1:]
    )
