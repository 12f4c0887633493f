"""A column that changes a row's meaning is either applied, or named in an error."""

import csv
import json
import re

import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, processors

from shunter.training.objectives import parse_settings
from shunter_steps.core.step import StepError
from shunter_steps.data.formats import parse_row
from shunter_steps.data.messages import Conversation, Message, ToolCall
from shunter_steps.data.preparation import report
from shunter_steps.data.readers import Row
from shunter_steps.data.store import TokenStore
from tests.steps.test_chat_templates import TOOL, TOOLS, real_template
from tests.steps.test_prepare import chat, prepared
from tests.support.tiny import save_rows, save_tokenizer, with_context

PAIR = {"question": "Tide?", "answer": "High."}
ASKED, ANSWERED = chat("Tide?", "High.")["messages"]


def parsed(row, *entries):
    return parse_row(Row("row 1", row), parse_settings(entries))[0]


def trained(row, *entries):
    return [message.content for message in parsed(row, *entries).messages if message.is_target]


def answering(**keys):
    return {"messages": [ASKED, ANSWERED | keys]}


def sharegpt(*turns):
    keys = ("from", "value", "weight")
    return {"conversations": [dict(zip(keys, turn, strict=False)) for turn in turns]}


@pytest.mark.parametrize(
    "mark",
    [
        *({key: False} for key in ("weight", "loss", "train", "training", "trainable")),
        *({"weight": zero} for zero in (0, "0,0", "0E-01", "FALSE")),
        {"loss_weight": 0.0},
        {"masked": True},
    ],
    ids=str,
)
def test_a_marked_answer_is_context(mark):
    row = chat("2 plus 2?", "5", "Again.", "4")
    row["messages"][1] |= mark
    assert trained(row) == ["4"]
    assert len(parsed(row).messages) == 4


def test_masks_reach_the_tokens_and_the_report(workspace):
    row = chat("a", "wrong", "b", "right", "c", "late")
    for index in (1, 5):
        row["messages"][index]["weight"] = 0
    rows = [row, answering(weight=0), PAIR | {"train": False}, PAIR | {"label": True, "id": 4}]
    save_rows(workspace.dataset / "a.jsonl", rows)
    assert re.findall("«(.*?)<", "".join(prepared(workspace))) == ["right", "High."]
    record = TokenStore(workspace.prepared).record
    assert record["rows_masked"] == record["rows_dropped"] == 2
    assert record["columns"]["unused"] == ["label", "id"]
    assert "assistant\n»wrong<|im_end|>\n«" in prepared(workspace, "dataset.train_on_input=true")[0]


READ = {
    "slim-orca": sharegpt(("system", "", None), ("human", "Tide?", 0.0), ("gpt", "High.", 1.0)),
    "value-parts": chat([{"type": "text", "value": "Tide?"}], [{"text": "High.", "index": None}]),
    "metadata": answering(id="a", timestamp=5, refusal=None, tool_calls=[]),
    "empty-columns": PAIR | {"images": [], "tools": "[]", "history": "", "rejected": None},
    "good-label": PAIR | {"label": True, "weight": 1},
    "chosen-as-messages": answering() | {"chosen": [ASKED, ANSWERED], "rejected": [ASKED]},
    "answer-within-prompt": {"prompt": chat("a", "b", "c")["messages"], "completion": [ANSWERED]},
}


@pytest.mark.parametrize("case", READ)
def test_layouts_that_are_read(case):
    assert trained(READ[case]) == ["High."]


def test_history_and_reasoning_beside_a_pair():
    row = PAIR | {"system": "Be brief.", "history": '[["Hello.", "Ahoy."]]', "reasoning": "Moon."}
    assert parsed(row).messages == [
        Message("system", "Be brief."),
        Message("user", "Hello."),
        Message("assistant", "Ahoy."),
        Message("user", "Tide?"),
        Message("assistant", "High.", "Moon."),
    ]


FUNCTION = {"name": "tide", "arguments": {"pier": 3}}
AS_TEXT = {"name": "tide", "arguments": '{"pier": 3}'}
LOOKING, RESULT = {"role": "assistant", "content": "Wait."}, {"role": "tool", "content": "2.1"}
TOOL_USE = {
    "openai": {
        "tools": TOOLS,
        "messages": [ASKED, LOOKING | {"tool_calls": [{"function": FUNCTION}]}, RESULT, ANSWERED],
    },
    "functions": {
        "functions": [TOOL],
        "messages": [
            *(ASKED, LOOKING | {"function_call": AS_TEXT}),
            *(RESULT | {"role": "function", "name": "tide"}, ANSWERED),
        ],
    },
    "sharegpt": sharegpt(
        *(("human", "Tide?"), ("gpt", "Wait."), ("function_call", json.dumps(AS_TEXT))),
        *(("observation", "2.1"), ("gpt", "High.")),
    )
    | {"tools": json.dumps([TOOL])},
}


@pytest.mark.parametrize("spelling", TOOL_USE)
def test_each_spelling_of_tool_use_is_one_conversation(spelling):
    call = ToolCall("tide", {"pier": 3}, "call00001")
    assert parsed(TOOL_USE[spelling]) == Conversation(
        [
            Message("user", "Tide?"),
            Message("assistant", "Wait.", calls=(call,)),
            Message("tool", "2.1", name="tide", call_id=call.id),
            Message("assistant", "High."),
        ],
        TOOLS,
    )


def test_results_are_put_in_the_order_of_their_calls():
    calls = [{"id": name, "function": FUNCTION} for name in "abc"]
    results = [{"role": "tool", "tool_call_id": name, "content": {"of": name}} for name in "cab"]
    row = {"messages": [ASKED, {"role": "assistant", "tool_calls": calls}, *results, ANSWERED]}
    contents = [message.content for message in parsed(row).messages[2:5]]
    assert contents == [f'{{"of": "{name}"}}' for name in "abc"]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_arguments_keep_their_types_and_gain_no_nulls(workspace, ending):
    save_tokenizer(workspace.model, real_template("qwen2_5"))
    arguments = [{"pier": 3}, {"depth": 1.5, "code": "007"}]
    rows = [answering(function_call=FUNCTION | {"arguments": each}) for each in arguments]
    path = workspace.dataset / f"a.{ending}"
    if ending == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif ending == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["messages"], *([json.dumps(r["messages"])] for r in rows)])
    else:
        save_rows(path, rows)
    calls = re.findall("«High.\n<tool_call>\n(.*)", "".join(prepared(workspace)))
    assert [json.loads(call)["arguments"] for call in calls] == arguments


def test_the_padding_that_datasets_writes_into_json_is_dropped():
    def row(properties, arguments):
        tool = TOOL | {"parameters": {"type": "object", "properties": properties}}
        call = {"name": "tide", "arguments": arguments}
        return answering(function_call=call) | {"tools": [tool]}

    pier = {"type": "integer", "default": None}
    clean = parsed(row({"pier": pier}, {"pier": None}))
    padded = row({"pier": pier | {"enum": None}, "city": None}, {"pier": None, "city": None})
    assert parsed(padded) == clean
    assert clean.messages[1].calls[0].arguments == {"pier": None}
    assert clean.tools[0]["function"]["parameters"]["properties"] == {"pier": pier}


def test_results_that_have_their_tags_get_no_second_pair(workspace):
    save_tokenizer(workspace.model, real_template("qwen2_5"))
    with_context(workspace.model, 2048)
    tagged = "<tool_response>\n2.1\n</tool_response>\n" * 2
    results = [[RESULT, RESULT], [RESULT | {"content": tagged}]]
    rows = [{"messages": [ASKED, LOOKING, *each, ANSWERED]} for each in results]
    save_rows(workspace.dataset / "a.jsonl", rows)
    bare, with_tags = prepared(workspace)
    assert with_tags == bare


def test_the_report_shows_each_feature_though_the_first_row_is_plain(workspace):
    save_tokenizer(workspace.model, real_template("qwen3"))
    with_context(workspace.model, 8192)
    masked = chat("a", "wrong", "b", "right")
    masked["messages"][1]["weight"] = 0
    thoughts = chat("a", "<think>One.</think>1", "b", "<think>Two.</think>2")
    wordy = chat("Tide? " * 300, "High.", "Wind? " * 300, "None.") | {"tools": TOOLS}
    save_rows(workspace.dataset / "a.jsonl", [PAIR, thoughts, wordy, TOOL_USE["openai"], masked])
    prepared(workspace, "tokenizer.max_seq_len=8192")

    printed = report(TokenStore(workspace.prepared).record)
    headings = [line for line in printed.splitlines() if not line.startswith("  | ")]
    assert headings[-6:] == [
        "A split row gives several examples, such as:",
        "And then:",
        "With tool definitions: 2 row(s), such as:",
        "With tool calls: 1 row(s), such as:",
        "With reasoning: 1 row(s), as above",
        "With an answer that is context only: 1 row(s), such as:",
    ]
    parts = " ".join(re.findall("«(.*?)»", printed, re.DOTALL))
    assert re.search(r"One\..*Two\..*High\..*None\..*\"pier\": 3.*right", parts, re.DOTALL)
    assert "wrong" not in parts
    assert "wrong" in printed
    assert printed.count("Wind?") < 100


REFUSED = {
    "label": (PAIR | {"label": False}, "objective=kto"),
    "label-in-a-table": (answering() | {"Label": "FALSE"}, "objective=kto"),
    "label-of-a-text": ({"text": "a", "label": False}, "objective=kto"),
    "preference": ({"prompt": "a", "chosen": "b", "rejected": "c"}, "objective=dpo"),
    "preference-in-sharegpt": (
        sharegpt(("human", "a")) | {"chosen": ANSWERED, "rejected": ANSWERED},
        "objective=dpo",
    ),
    "images": (answering() | {"images": ["boat.png"]}, "ignore_fields=images"),
    "image-part": (chat([{"type": "image", "text": None}, {"text": "a"}], "b"), "fields=image"),
    "untyped-part": (chat([{"image_url": "x", "text": "a"}], "b"), "ignore_fields=image_url"),
    "part-weight": (chat("a", [{"text": "b", "train": False}]), "ignore_fields=train"),
    "unknown-key": (answering(learn=False), "ignore_fields=learn"),
    "fraction": (answering(weight=0.5), "ignore_fields=weight"),
    "row-weight": (PAIR | {"weight": 3}, "ignore_fields=weight"),
    "choices": (PAIR | {"choices": ["High.", "Low."]}, "ignore_fields=choices"),
    "context": (answering() | {"context": "A table."}, "ignore_fields=context"),
    "second-system": (
        {"system": "One.", "messages": [{"role": "system", "content": "Two."}, ASKED, ANSWERED]},
        "ignore_fields=system",
    ),
    "trained-prompt": ({"messages": [ASKED | {"weight": 1}, ANSWERED]}, "train_on_input=true"),
    "arguments": (answering(function_call={"name": "a", "arguments": "{b"}), '"arguments"'),
    "history": (PAIR | {"history": ["a"]}, '"history"'),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_honoured_is_refused_with_a_fix_that_works(case):
    row, named = REFUSED[case]
    with pytest.raises(StepError, match=named) as refusal:
        parsed(row)
    if fix := re.search(r"dataset\.(ignore_fields|train_on_input)=\w+", str(refusal.value)):
        assert parsed(row, fix[0])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Tide?", "chosen": "High."},
        {"prompt": "Tide?", "chosen": [ASKED, ANSWERED]},
        {"prompt": [ASKED], "chosen": [ANSWERED]},
        sharegpt(("human", "Tide?")) | {"chosen": {"from": "gpt", "value": "High."}},
    ],
)
def test_the_refusal_of_a_preference_says_how_to_train_on_the_chosen_answer(row):
    with pytest.raises(StepError, match="objective=dpo") as refusal:
        parsed(row := row | {"rejected": "Low."})
    fix = str(refusal.value).rpartition(" alone, ")[2]
    assert parsed(row, fix) == parsed(PAIR)


def with_bos(model):
    """Make the tokenizer open each text with <|im_start|>."""
    tokenizer = save_tokenizer(model, "{{ bos_token }}" + real_template("phi3"))
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.save_pretrained(model)
    core = Tokenizer.from_file(str(model / "tokenizer.json"))
    special = [("<|im_start|>", tokenizer.bos_token_id)]
    core.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=special)
    core.save(str(model / "tokenizer.json"))


def test_text_that_has_bos_or_eos_gets_no_second(workspace):
    with_bos(workspace.model)
    texts = ["a", "<|im_start|>a", "a<|im_end|>", "<|im_start|>a<|im_end|>"]
    turns = [chat("a", "b"), chat("<|im_start|>a", "b<|im_end|>\n")]
    save_rows(workspace.dataset / "a.jsonl", [*({"text": text} for text in texts), *turns])
    *plain, bare, framed = prepared(workspace)
    assert plain == ["<|im_start|>«a<|im_end|>»"] * 4
    assert framed == bare


def test_a_question_that_is_formatted_already_is_refused(workspace):
    question = "<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n"
    save_rows(workspace.dataset / "a.jsonl", [PAIR | {"question": question}])
    with pytest.raises(StepError, match="already formatted"):
        prepared(workspace)
