import gzip
import io
import json
import re
from dataclasses import replace

import pyarrow.feather
import pyarrow.parquet
import pytest
from transformers import PreTrainedTokenizerFast

from shunter.api.errors import InvalidInput
from shunter.training.objectives import parse_settings
from shunter.training.shape import Shape
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import write_record
from shunter_steps.data.chat_template import Rendered
from shunter_steps.data.preparation import EncodedRow, Preparation
from shunter_steps.data.readers import lines_of, rows_of
from shunter_steps.data.store import TokenStore
from shunter_steps.data.tokenize import marked_text
from shunter_steps.prepare.__main__ import prepare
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


def preparation_of(workspace, *entries):
    shape = Shape.of(json.loads((workspace.model / "config.json").read_bytes()))
    return Preparation(workspace.dataset, workspace.model, shape, parse_settings(entries))


def stored_texts(workspace):
    """Return each stored example as text, with the trained parts between « and »."""
    store, file = TokenStore(workspace.prepared), str(workspace.tokenizer / "tokenizer.json")
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=file)
    return [marked_text(tokenizer, store[index]) for index in range(len(store))]


def prepared(workspace, *entries):
    """Tokenize the dataset, without the rest of the prepare step."""
    preparation_of(workspace, *entries).write(workspace.prepared)
    return stored_texts(workspace)


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


def as_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def pairs(question, answer, **rest):
    texts = (("Add.\n\n1 and ½", "1.50"), ("Greet.", "Hi"))
    return as_lines(*({question: asked, answer: said, **rest} for asked, said in texts))


def shared(question, answer):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return {"id": "a", "conversations": turns}


def halves(question, answer):
    prompt, completion = chat(question, answer)["messages"]
    return {"prompt": [prompt], "completion": [completion]}


CSV = "instruction,input,output\nAdd.,1 and ½,1.50\nGreet.,,Hi\n"
SAVED = {
    "csv": ("a.csv", CSV),
    "csv-excel": ("a.CSV", "\ufeffsep=;\r\n" + CSV.replace(",", ";").replace("\n", ";;\r\n")),
    "csv-title": ("a.csv", "Question list, 2026\n\n" + CSV.replace("\n", "\n,,\n\n")),
    "csv-capitals": (
        "a.csv",
        CSV.replace("instruction,input,output", '"Instruction", INPUT,Output'),
    ),
    "csv-index": ("a.csv", ",instruction,input,output\n0,Add.,1 and ½,1.50\n1,Greet.,,Hi"),
    "csv-header-again": ("a.csv", CSV.replace("Greet.", "instruction,input,output\nGreet.")),
    "csv-cell-of-lines": ("a.csv", 'question,answer\r\n"Add.\r\n\r\n1 and ½",1.50\r\nGreet.,Hi'),
    "csv-spaced": (
        "a.csv",
        '"instruction", "input", "output"\n"Add.", "1 and ½", "1.50"\nGreet., , Hi',
    ),
    "csv-joined": ("a.csv", CSV.replace("Greet.", "\ufeffinstruction,input,output\nGreet.")),
    "csv-joined-quoted": (
        "a.csv",
        CSV.replace("Greet.", '\ufeff"instruction",input,output\nGreet.'),
    ),
    "wrapped-lines": ("a.json", '{"data": [\n' + ",\n".join(LINES.splitlines()) + "\n]}"),
    "tsv": ("a.tsv", CSV.replace(",", "\t")),
    "gzip": ("a.jsonl.gz", gzip.compress(LINES.encode())),
    "prompt-completion": ("a.jsonl", pairs("prompt", "completion")),
    "question-answer": ("a.jsonl", pairs("Question", "Answer", text="not this")),
    "sharegpt": ("a.json", json.dumps([shared("Add.\n\n1 and ½", "1.50"), shared("Greet.", "Hi")])),
    "two-halves": ("a.jsonl", as_lines(halves("Add.\n\n1 and ½", "1.50"), halves("Greet.", "Hi"))),
    "mixed": (
        "a.jsonl",
        as_lines(ROWS[0] | {"messages": None}, chat("Greet.", "Hi") | {"output": None}),
    ),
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
    save(workspace.dataset / name, content)
    assert prepared(workspace) == EXPECTED


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_text_that_looks_like_another_type_stays_text(workspace, ending):
    answers = ["NA", "null", "007", "1e3", "True", "2026-01-02", "N/A"]
    rows, path = (
        [{"question": "q", "answer": a} for a in answers],
        workspace.dataset / f"a.{ending}",
    )
    if ending == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        save(
            path,
            as_lines(*rows) if ending == "jsonl" else "\nq,".join(["question,answer", *answers]),
        )
    assert re.findall("«(.*?)<", "".join(prepared(workspace))) == answers


@pytest.mark.parametrize("writer", ["datasets", "feather"])
def test_arrow(workspace, writer):
    if writer == "datasets":
        import datasets

        splits = {"train": ROWS, "test": ROWS[:1]}
        tables = {split: datasets.Dataset.from_list(rows) for split, rows in splits.items()}
        datasets.DatasetDict(tables).save_to_disk(workspace.dataset)
    else:
        pyarrow.feather.write_feather(
            pyarrow.Table.from_pylist(ROWS), workspace.dataset / "[a].arrow"
        )
    assert prepared(workspace) == EXPECTED


def test_a_line_inside_a_cell_is_no_header(workspace):
    save(workspace.dataset / "a.csv", 'id,text\n1,first\n2,"so:\nquestion,answer\na,b"\n')
    assert len(prepared(workspace)) == 2
    assert TokenStore(workspace.prepared).record["columns"] == {"used": ["text"], "unused": ["id"]}


def test_a_missing_value_in_parquet_is_blank(workspace):
    table = pyarrow.Table.from_pylist([ROWS[1] | {"input": float("nan")}])
    pyarrow.parquet.write_table(table, workspace.dataset / "a.parquet")
    assert prepared(workspace) == EXPECTED[1:]


def test_plain_text_is_trained_on_whole(workspace):
    save(workspace.dataset / "a.txt", "\ufeffOne line\r\n\r\n007\r\n")
    assert prepared(workspace) == ["O«ne line<|im_end|>»", "0«07<|im_end|>»"]


@pytest.mark.parametrize(
    ("part", "expected"), [("[:3]", "012"), ("[80%:]", "89"), ("[-1:]", "9"), ("[2:-60%]", "23")]
)
def test_a_part_of_a_split(workspace, part, expected):
    save_rows(workspace.dataset / "a.jsonl", [{"prompt": "q", "completion": n} for n in range(10)])
    assert (
        "".join(re.findall("«(.)", "".join(prepared(workspace, f"dataset.split=train{part}"))))
        == expected
    )


def test_a_held_out_split_share_or_count(workspace):
    save_rows(workspace.dataset / "train.jsonl", ROWS * 5)
    save_rows(workspace.dataset / "test.jsonl", [chat("held", "out")])
    for wanted, sizes in (("test", [10, 1]), ("0.2", [8, 2]), ("3", [7, 3])):
        texts = prepared(workspace, entry := f"dataset.held_out={wanted}")
        parts = TokenStore(workspace.prepared).split(parse_settings([entry]))
        assert list(map(len, parts)) == sizes
        assert sorted([*parts[0].indexes, *parts[1].indexes]) == list(range(len(texts)))
        assert ("held" in texts[parts[1].indexes[-1]]) == (wanted == "test")
    for wanted, expected in (
        ("10", "leave some on each side"),
        ("dev", 'named for "dev"'),
        ("train", "trained on too"),
    ):
        with pytest.raises(StepError, match=expected):
            prepare(workspace, parse_settings([f"dataset.held_out={wanted}"]))


@pytest.mark.parametrize("options", [{}, {"indent": 1}, {"ensure_ascii": False}], ids=str)
def test_an_array_reads_the_same_through_any_window(monkeypatch, options):
    rows = [{}, {'"],': 'a\\"\n\0½🌊' * 3, "": None}, {"a": [True, False], "b": {"c": " "}}] * 2
    text, settings = json.dumps(rows, **options), parse_settings([])
    for size in range(1, len(text)):
        monkeypatch.setattr("shunter_steps.data.readers._CHUNK", size)
        read = rows_of(io.BytesIO(text.encode()), "a", "json", settings)
        assert [row.value for row in read] == rows, size


def test_numbers_in_an_array_stay_as_written():
    stream = io.BytesIO(b"[[1.50, 1e3, -0, 0.0000001, NaN]]")
    (row,) = rows_of(stream, "a", "json", parse_settings([]))
    assert row.value == ["1.50", "1e3", "-0", "0.0000001", None]


def test_an_encoder_decides_what_a_row_becomes(workspace):
    def encode_group(row, template, settings):
        prompt, *answers = row.value.values()
        texts = [Rendered(prompt + answer, [(len(prompt), 9)]) for answer in answers]
        return EncodedRow([Rendered(prompt, []), *texts], dict.fromkeys(row.value, True))

    save_rows(workspace.dataset / "a.jsonl", [{"prompt": "Up?", "chosen": "Y", "rejected": "N"}])
    replace(preparation_of(workspace), encoder=encode_group).write(workspace.prepared)
    assert stored_texts(workspace) == ["Up?", "Up?«Y»", "Up?«N»"]
    assert TokenStore(workspace.prepared).record["columns"]["unused"] == []


def test_objectives_do_not_share_cached_tokens(workspace):
    save_rows(workspace.dataset / "a.jsonl")
    assert preparation_of(workspace).key() != preparation_of(workspace, "objective=pretrain").key()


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
    expected = {"rows": 2, "examples": 1, "rows_dropped": 1, "rows_truncated": 1}
    assert {key: counts[key] for key in expected} == expected
    with pytest.raises(StepError, match=r"no row has an answer within tokenizer.max_seq_len=5"):
        prepared(workspace, "tokenizer.max_seq_len=5")


BAD = {
    "empty": ("", "the dataset is empty"),
    "empty-array": ("[]", "the dataset is empty"),
    "no-answer": (LINES + '\n{"instruction": "a", "output": " "}', "a.jsonl line 4 has no answer"),
    "no-assistant": (json.dumps([ROWS[0], chat("a")]), "a.jsonl row 2 has no answer"),
    "no-question": ('{"instruction": "", "output": "a"}', "has no question"),
    "columns": ('{"q": "a", "r": "b"}', "has the columns q, r"),
    "two-answers": (pairs("prompt", "completion", response="b"), "could be completion or response"),
    "two-forms": (
        as_lines(ROWS[0] | chat("a", "b")),
        "has both messages and instruction with output",
    ),
    "text-and-answer": ('{"text": "a", "answer": "b"}', "has the columns text, answer"),
    "two-lists": (json.dumps({"train": ROWS, "test": ROWS}), "has rows under train, test"),
    "array-syntax": ('[\n{"instruction": "a", "output": "b"},\n]', "line 3 is not valid JSON"),
    "array-cut-off": (json.dumps(ROWS)[:-1], "is not valid JSON"),
    "array-long": ('[{"text": "' + "a" * 2**25, "starts a row of over 16 MiB"),
    "line-long": (LINES + "a" * 2**25, "line 3 is over 16 MiB long"),
    "extra-cell.csv": (CSV + "a,b,c, and d\n", "a.csv line 4 has 4 cells, but the header has 3"),
    "open-quote.csv": (CSV + 'a,"b,c\nd,e,f\n', "a.csv line 4 has a stray quote"),
    "columns.csv": ("Title\nq;r\na;b\n", "a.csv line 3 has the columns q, r"),
    "ditto.tsv": (
        'prompt\tanswer\na\t"\nb\tc\nd\t5"\n',
        "a.tsv line 2 has a quote",
    ),
    "damaged.csv.bz2": ("no", "decompressed"),
    "late-header.csv": ("\n" * 25 + "prompt,answer\na,b\n", "a.csv line 26 has 2 cells"),
    "twice.csv": ("prompt,answer,Answer\na,b,c", "names a column twice"),
    "utf-16.csv": (CSV.encode("utf-16"), "save it as UTF-8"),
    "cut.json.gz": (gzip.compress(LINES.encode())[:-9], "decompressed"),
    "damaged.parquet": ("PAR1", "is not a readable Parquet file"),
    "damaged.arrow": ("no arrow", "is not a readable Arrow file"),
    "book.xlsx": ("PK", "has no JSON, JSON Lines, CSV"),
    "role": ('{"messages": [{"role": "bot"}]}', 'message 1: "role" must be one of'),
    "no-content": ('{"messages": [{"role": "user", "text": "a"}]}', 'has "text"'),
    "nested": ('{"instruction": "a", "output": {"b": 1}}', '"output" must be text'),
    "syntax": (LINES + '{"instruction": "a",}', "a.jsonl line 3 is not valid JSON"),
    "not-a-row": ("[1]", "must be an object"),
    "deep": ("[" * 100_000, "nested too deeply"),
    "surrogate": ('{"instruction": "a", "output": "\\ud83d"}', "lone surrogate"),
    "utf-16-no-mark.txt": ("One line".encode("utf-16-le"), "save it as UTF-8"),
    "utf-16.txt": ("One line".encode("utf-16"), "save it as UTF-8"),
    "latin-1": (LINES.encode("latin-1"), "save it as UTF-8"),
    "long": (json.dumps(chat("a" * 2_000_000, "b")), "characters long"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_data_names_the_row_and_the_fix(workspace, case):
    content, expected = BAD[case]
    save(workspace.dataset / f"a.{case.partition('.')[2] or 'jsonl'}", content)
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
    with pytest.raises((StepError, InvalidInput), match=expected):
        prepare(workspace, parse_settings([setting]))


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
    assert prepared(workspace) == ["a«<think>\nb\n</think>\n\nc»"]


def test_a_template_that_drops_part_of_an_answer(workspace):
    save_tokenizer(workspace.model, "{% for m in messages %}{{ m.content[:20] }}{% endfor %}")
    save_rows(workspace.dataset / "a.jsonl", [chat("a", "b" * 30)])
    with pytest.raises(StepError, match="omits the text"):
        prepared(workspace)


def test_a_mapped_column_is_read_once_and_wins(workspace):
    row = {"instruction": "Greet.", "response": "Hi", "tags": [], **chat("x", "y")}
    (workspace.dataset / "a.json").write_text(json.dumps(row))
    assert (
        prepared(workspace, "dataset.column_map={input: instruction, output: response}")
        == EXPECTED[1:]
    )


def test_concatenated_files_lose_each_byte_order_mark():
    joined = io.StringIO("one\n\ufefftwo\n")
    assert list(lines_of(joined, "a.txt")) == ["one\n", "two\n"]
