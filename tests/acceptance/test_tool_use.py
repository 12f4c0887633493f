"""The tool-use example, from its data to Ollama, on real weights."""

import json
import shutil

import pytest

from tests.support.commands import BIN, ROOT, run, shunter
from tests.support.ollama import ollama_server
from tests.support.real_model import MODEL, run_job

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]


def calls_in_ollama(gguf, rows, home):
    """The share of the rows for which Ollama parses the right call from the model's answer."""
    with ollama_server(home) as ollama:
        ollama.create_from("tuned", gguf / "Modelfile")
        replies = [ollama.chat("tuned", row["messages"][:1], tools=row["tools"]) for row in rows]

    def calls(message):
        made = (call["function"] for call in message.get("tool_calls", []))
        return [(function["name"], function["arguments"]) for function in made]

    pairs = zip(replies, rows, strict=True)
    return sum(calls(reply["message"]) == calls(row["messages"][1]) for reply, row in pairs) / len(
        rows
    )


def test_the_tuned_model_makes_the_calls_that_its_base_cannot(tmp_path):
    example = shutil.copytree(ROOT / "examples/tool-use", tmp_path / "example")
    run(BIN / "python", example / "make_data.py", check=True)
    results, held_out = run_job(example / "trainjob.yaml")[0], example / "data/test.jsonl"
    template = f"tokenizer.chat_template=file://{example}/chat_template.jinja"
    arguments = [f"hf://{MODEL}", results, template, "--data", held_out, "--max-tokens", 48]
    base, tuned = json.loads(shunter("eval", *arguments, "-o", "json", check=True).stdout)["models"]
    rows = list(map(json.loads, held_out.read_text().splitlines()))
    served = calls_in_ollama(results / "gguf", rows, tmp_path / "ollama")
    print(f"\n{base}\n{tuned}\nRight calls in Ollama: {served:.0%}")
    assert base["right_calls"] < 0.1
    assert min(tuned["right_calls"], served) > 0.8
