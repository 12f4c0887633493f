"""The layouts of preference pairs, labelled answers and prompts. The rows are model-written."""

import csv
import json
import logging

import pytest
from transformers import AutoTokenizer

from shunter.training.objectives import parse_settings
from shunter_steps.core.step import StepError
from shunter_steps.data.store import open_examples
from shunter_steps.data.tokenize import marked_text
from shunter_steps.prepare.__main__ import prepare
from tests.support.post_training import PAIRS, assistant, user
from tests.support.tiny import save_rows

GRPO = ["objective=grpo", "grpo.rewards=[length]", "grpo.max_completion_length=8"]
GRPO += ["grpo.check_rewards=false"]
PROMPT = "<|im_start|>user\nHi?<|im_end|>\n<|im_start|>assistant\n"
GOOD, BAD = (f"{PROMPT}«{text}<|im_end|>\n»" for text in ("Yes.", "No."))
HI, YES, NO = user("Hi?"), assistant("Yes."), assistant("No.")
HUMAN = {"from": "human", "value": "Hi?"}


@pytest.fixture
def read(workspace):
    def read(rows, *entries):
        """Each stored sequence as text, with its fields."""
        if rows:
            save_rows(workspace.dataset / "rows.jsonl", rows)
        prepare(workspace, settings := parse_settings(entries))
        store = open_examples(workspace.prepared, settings)
        tokenizer = AutoTokenizer.from_pretrained(workspace.tokenizer)
        sequences = [each for index in range(len(store)) for each in store.sequences(index)]
        read.fields = [json.loads(each.fields or "null") for each in sequences]
        return [marked_text(tokenizer, each) for each in sequences]

    return read


def test_every_layout_of_a_pair_gives_the_same_sequences(read):
    gpt = [{"from": "gpt", "value": text} for text in ("Yes.", "No.")]
    rows = [
        {"prompt": "Hi?", "chosen": "Yes.", "rejected": "No."},
        {"Question": "Hi?", "system": "", "Chosen ": "Yes.", "REJECTED": "No.", "score": 3},
        {"prompt": [HI], "chosen": [YES], "rejected": [NO]},
        {"prompt": "Hi?", "chosen": YES, "rejected": NO},
        {"chosen": [HI, YES], "rejected": [HI, NO]},
        {"prompt": "Hi?", "chosen": [HI, YES], "rejected": [HI, NO], "messages": [HI, YES]},
        {"conversations": [HUMAN], "chosen": gpt[0], "rejected": gpt[1]},
        {"input": "Hi?", "chosen_response": "Yes.", "rejected_response": "No."},
        {
            "input": {"messages": [HI], "tools": [], "parallel_tool_calls": True},
            "preferred_output": [YES],
            "non_preferred_output": [NO],
        },
    ]
    assert read(rows, "objective=dpo") == [GOOD, BAD] * len(rows)
    for row in rows[:5] + rows[6:]:
        if "messages" not in row:
            with pytest.raises(StepError, match="set objective=dpo"):
                read([row])


def test_a_spreadsheet_with_a_title_and_columns_of_its_own(read, workspace):
    with (workspace.dataset / "pairs.csv").open("w", encoding="utf-8-sig") as file:
        rows = [["Our ratings"], ["Ask", "Good", "Bad"], [], ["Hi?", "Yes.", json.dumps([NO])]]
        csv.writer(file, delimiter=";").writerows(rows)
    columns = "dataset.column_map={instruction: ask, chosen: good, rejected: bad}"
    assert read(None, "objective=dpo", columns) == [GOOD, BAD]


def test_earlier_answers_are_context(read):
    before = [user("One"), assistant("Two")]
    rows = [{"chosen": [*before, HI, YES], "rejected": [*before, HI, NO]}]
    rows += [
        {"history": [["One", "Two"]], "instruction": "Hi?", "chosen": "Yes.", "rejected": "No."}
    ]
    context = "<|im_start|>user\nOne<|im_end|>\n<|im_start|>assistant\nTwo<|im_end|>\n"
    assert read(rows, "objective=dpo") == [context + GOOD, context + BAD] * 2


@pytest.mark.parametrize(
    ("row", "entries", "prompt"),
    [
        ({"chosen": "A: Hi? B: Yes.", "rejected": "A: Hi? B: Yet"}, [], "A: Hi? B:"),
        (
            {"prompt": "Hi?", "chosen": " Yes.", "rejected": " Yet"},
            ["dataset.plain_text=true"],
            "Hi?",
        ),
        ({"prompt": PROMPT, "chosen": " Yes.<|im_end|>", "rejected": " Yet"}, [], PROMPT),
    ],
)
def test_text_that_takes_no_template(read, row, entries, prompt):
    expected = [f"{prompt}« {text}<|im_end|>»" for text in ("Yes.", "Yet")]
    assert read([row], "objective=dpo", *entries) == expected


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Hi?", "completion": "Yes.", "label": True}, "objective=kto"),
        ({"prompt": "Hi?", "chosen": "Yes.", "rejected": " "}, 'fill in "rejected"'),
        ({"chosen": [HI, YES], "rejected": [user("Ho?"), NO]}, "different prompts"),
        ({"chosen": "Yes.", "rejected": "No."}, "no text for a prompt"),
        ({"chosen": [YES], "rejected": [NO]}, "starts with an answer"),
        ({"prompt": "Hi?", "chosen": "Yes.", "rejected": "No.", "images": ["a"]}, "only text"),
    ],
)
def test_a_bad_pair_is_named(read, row, expected):
    with pytest.raises(StepError, match=f"rows.jsonl row 1.*{expected}"):
        read([row], "objective=dpo")


def test_a_pair_is_dropped_held_out_and_counted_whole(read, workspace, caplog):
    caplog.set_level(logging.INFO)
    long = {"chosen": [HI, YES], "rejected": [HI, {**NO, "content": "x" * 90}]}
    rows = [*PAIRS, {"prompt": "Hi" * 50, "chosen": "a", "rejected": "b"}, long]
    entries = ["objective=dpo", "tokenizer.max_seq_len=80", "dataset.held_out=3"]
    assert len(read(rows, *entries)) == 18
    assert "Rows: 10 read, 1 dropped, 1 truncated" in caplog.text
    assert "Training: 6 row(s), as 6 pair(s)" in caplog.text
    settings = parse_settings(entries)
    (batch,) = open_examples(workspace.prepared, settings).split(settings)[1].batched(8)
    assert [each.starts_row for each in batch] == [True, False] * 3


def test_labelled_rows(read):
    rows = [
        {"prompt": "Hi?", "completion": "Yes.", "label": True},
        {"prompt": [HI], "completion": [NO], "label": "FALSE"},
        {"messages": [HI, YES], "kto_tag": 1},
        {"instruction": "Hi?", "output": "No.", "label": -1},
        {"prompt": "Hi?", "chosen": "Yes.", "rejected": "No."},
    ]
    assert read(rows, "objective=kto") == [GOOD, BAD] * 3
    assert read.fields == [True, False] * 3
    with pytest.raises(StepError, match='"label" is 3'):
        read([rows[0] | {"label": 3}], "objective=kto")
    with pytest.raises(StepError, match='no training row has "label": false'):
        read(rows[:1], "objective=kto")
    with pytest.raises(StepError, match="set objective=kto"):
        read(rows[1:2])


def test_prompts_keep_their_columns_for_the_rewards(read):
    rows = [
        {"prompt": "Hi?", "Answer": 1.5, "choices": ["a"], "input": "for a test", "label": False},
        {"problem": "Hi?", "solution": "Yes."},
        {"prompt": [HI]},
        {"conversations": [HUMAN, {"from": "gpt", "value": "Yes."}]},
        {"prompt": "Hi" * 250},
    ]
    assert read(rows, *GRPO) == [PROMPT] * 4
    assert [each["prompt"] for each in read.fields] == ["Hi?", "Hi?", [HI], [HI]]
    assert [each["answer"] for each in read.fields] == ["1.5", "Yes.", None, "Yes."]
    assert [each["columns"] for each in read.fields] == rows[:4]
    with pytest.raises(StepError, match=r"no row has its prompt within.*max_completion_length=8"):
        read(rows[4:], *GRPO)
