"""Writes the model card, a README.md that says how the model was trained."""

import json
import textwrap
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

import yaml

from shunter.api.redaction import redact_text
from shunter.protocol.evaluation import Evaluation

_METHODS = {
    "pretrain": "All weights were trained to predict plain text.",
    "full": "All weights were trained.",
    "lora": "A LoRA adapter was trained.",
    "dora": "A DoRA adapter was trained.",
    "qlora": "A LoRA adapter was trained on the base model's weights rounded to 4 bits (NF4).",
    "qdora": "A DoRA adapter was trained on the base model's weights rounded to 4 bits (NF4).",
}
_OBJECTIVES = {
    "dpo": " It learnt from preference pairs, by direct preference optimization (DPO).",
    "kto": " It learnt from answers labelled good or bad, by Kahneman-Tversky optimization (KTO).",
    "grpo": " It learnt from rewards, by group relative policy optimization (GRPO).",
}
_SUMMARY_LABELS = {
    "engine": "Engine",
    "dtype": "Precision",
    "device": "Device",
    "processes": "Processes",
    "examples": "Examples",
    "steps": "Steps",
    "first_loss": "Loss at the first step",
    "final_loss": "Loss at the last step",
    "held_out_loss_before": "Held-out loss before",
    "held_out_loss": "Held-out loss after",
}


def model_card(summary: Mapping[str, Any], *, is_adapter: bool) -> str:
    model, dataset = summary["model"], summary["dataset"]
    pretrained = summary["method"] == "pretrain"
    from_scratch = pretrained and summary["settings"].get("model.init") != "checkpoint"
    kind = "pre-trained" if pretrained else "fine-tuned"
    front_matter = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "base_model": None if from_scratch else _repository(model),
        "datasets": [dataset["repository"]] if "repository" in dataset else None,
        "tags": ["shunter", summary["method"], *({summary.get("objective")} & _OBJECTIVES.keys())],
    }
    merged = "adapter" in summary and not is_adapter
    into = "those rounded weights" if summary["method"].startswith("q") else "the base model"
    rows = {
        "Architecture" if from_scratch else "Base model": _source(model),
        "Data": _source(dataset),
    } | {label: _format(summary[key]) for key, label in _SUMMARY_LABELS.items() if key in summary}
    history, evaluation = summary.get("settings_history"), summary.get("evaluation")
    if evaluation:
        rows = {label: value for label, value in rows.items() if not label.startswith("Held-out")}
    paragraphs = [
        f"---\n{yaml.safe_dump({key: value for key, value in front_matter.items() if value})}---",
        f"# A {kind} {'adapter' if is_adapter else 'model'}",
        f"Made with Shunter {summary['shunter_version']}. {_METHODS[summary['method']]}"
        + _OBJECTIVES.get(summary.get("objective", ""), "")
        + (f" Here it is merged into {into}." if merged else ""),
        _table(rows),
        *(_report(Evaluation.model_validate(evaluation)) if evaluation else []),
        "The settings of the last job:" if history else "The settings:",
        textwrap.indent(json.dumps(summary["settings"], indent=2), "    "),
    ]
    if history:
        paragraphs += ["This run continued an earlier one. What differed:", _history_table(history)]
    usage = "" if pretrained else "Prompt it through its tokenizer's chat template. "
    paragraphs.append(f"{usage}The licences of the model and the data that it came from apply.")
    return redact_text("\n\n".join(paragraphs)) + "\n"


def _report(evaluation: Evaluation) -> list[str]:
    header, *rows = (f"| {' | '.join(row)} |" for row in evaluation.table())
    # Indented, the texts are code, and not Markdown.
    answers = textwrap.indent("\n".join(evaluation.answer_lines()).rstrip(), "    ")
    table = "\n".join([header, "|---|---|---|", *rows])
    return [table, "Greedy answers to held-out prompts:", answers] if answers else [table]


def _format(value: object) -> object:
    """Format a value. The summary has null for a loss that is not finite."""
    return f"{value:.4f}" if isinstance(value, float) else "not finite" if value is None else value


def _table(rows: Mapping[str, object]) -> str:
    return "\n".join(["| | |", "|---|---|", *(f"| {k} | {value} |" for k, value in rows.items())])


def _history_table(history: list[dict[str, Any]]) -> str:
    def listed(settings: Mapping[str, object] | None) -> str:
        pairs = (f"{key}={value}" for key, value in (settings or {}).items())
        return "not recorded" if settings is None else ", ".join(pairs)

    return _table(
        {"Steps {first_step}-{last_step}".format_map(s): listed(s["settings"]) for s in history}
    )


def _repository(origin: Mapping[str, Any]) -> str | None:
    """Return the nearest model on the Hub that this one is, or descends from."""
    earlier = origin.get("trained_from")
    return origin.get("repository") or (_repository(earlier) if earlier else None)


def _source(origin: Mapping[str, Any]) -> str:
    """Name a model or dataset without its bucket or directory, since a card may be published."""
    if "repository" in origin:
        return f"`{origin['repository']}` at `{origin.get('revision') or 'main'}`"
    if "adapter" in origin:
        return f"{_source(origin['trained_from'])}, with the adapter {_source(origin['adapter'])}"
    name = f"`{quote(PurePosixPath(origin.get('address', 'unknown')).name, safe=' ')}`"
    earlier = origin.get("trained_from")
    return name + (f", trained from {_source(earlier)}" if earlier else "")
