"""The jobs that are rehearsed, and the files that their trainers read."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shunter.api.base import parse
from shunter.api.names import API_VERSION
from shunter.api.trainjob import TrainJob
from shunter.cli.plan import estimate, known_model
from shunter.planning.plan import Plan, preview
from shunter.training.catalogue import shipped_names, shipped_runtime
from shunter.training.memory import Workload
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.store import Example, finish_store, write_examples, write_shards
from shunter_steps.models.architecture import empty_model

_LORA = (
    *("model.lora_rank=16", "model.lora_attn_modules=[q_proj,k_proj,v_proj,o_proj]"),
    "max_steps=1000",
)
_STEPS = 1000
"""The length of a fine-tuning run, from which the loop decides whether to compile."""


@dataclass(frozen=True)
class Case:
    """A TrainJob on a shipped runtime, with the lengths of its examples."""

    name: str
    runtime: str
    args: tuple[str, ...] = ()
    gpus: int | None = None
    """None for the runtime's own."""
    lengths: range | None = None
    """Of examples that are half prompt. If None, all have the maximum length and no prompt."""

    @property
    def workload(self) -> Workload:
        """The job's workload, as `shunter plan` sees it."""
        found = estimate(self._plan, None, None)
        assert found
        return found.workload

    @property
    def _plan(self) -> Plan:
        trainer: dict[str, object] = {"args": list(self.args)}
        if self.gpus:
            trainer |= {
                "numNodes": 1,
                "resourcesPerNode": {"limits": {"nvidia.com/gpu": self.gpus}},
            }
        job = {
            "apiVersion": API_VERSION,
            "kind": "TrainJob",
            "metadata": {"name": "rehearsal"},
            "spec": {"runtimeRef": {"name": self.runtime}, "trainer": trainer},
        }
        runtime = shipped_runtime(self.runtime)
        assert runtime
        return preview(parse(TrainJob, job), runtime)

    def write(self, workspace: Workspace) -> None:
        """Write what the initializers and `prepare` would, with random tokens and no weights."""
        workload = self.workload
        _write_model(workspace.model, known_model(self._plan) or {}, workload)
        workspace.prepared.mkdir()
        if workload.settings.reads_corpus:
            tokens = _tokens(workload.settings.global_batch_size * workload.length, workload)
            counts = write_shards(workspace.prepared, [tokens]) | {"documents": 1}
        else:
            counts = write_examples(workspace.prepared, self._examples(workload))
            counts |= {"rows": counts["examples"], "rows_dropped": 0, "rows_truncated": 0}
        finish_store(workspace.prepared, counts)

    def _examples(self, workload: Workload) -> Iterator[Example]:
        lengths = self.lengths or [workload.length]
        for index in range(workload.settings.global_batch_size):
            length = lengths[index * len(lengths) // workload.settings.global_batch_size]
            prompt = length // 2 if self.lengths else 1
            yield Example(_tokens(length, workload, index), np.arange(length) >= prompt)


def _tokens(count: int, workload: Workload, seed: int = 0) -> np.typing.NDArray[np.uint32]:
    return np.random.RandomState(seed).randint(workload.shape.vocabulary, None, count, np.uint32)


def _write_model(directory: Path, config: Mapping[str, Any], workload: Workload) -> None:
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    if not workload.settings.from_scratch:
        # Each tensor is a view of one number, so the file is small.
        zero, parameters = (
            torch.zeros((), dtype=torch.bfloat16),
            empty_model(directory).named_parameters(),
        )
        weights = {name: zero.expand(parameter.shape) for name, parameter in parameters}
        torch.save(weights, directory / "pytorch_model.bin")


def _runtime_cases() -> Iterator[Case]:
    for name in shipped_names():
        if name.startswith("finetune-"):
            yield Case(name, name, (f"max_steps={_STEPS}",))
        elif name.startswith(("pretrain-", "benchmark-")):
            yield Case(name, name)


def _lora_case(
    name: str, runtime: str, *args: str, gpus: int = 1, lengths: range | None = None
) -> Case:
    return Case(name, runtime, (*_LORA, *args), gpus=gpus, lengths=lengths)


CASES = {
    case.name: case
    for case in (
        _lora_case(
            "lora-llama3.1-8b-short",
            "finetune-llama3.1-8b",
            "global_batch_size=128",
            lengths=range(50, 151),
        ),
        _lora_case("lora-llama3.1-8b-4096", "finetune-llama3.1-8b", "tokenizer.max_seq_len=4096"),
        _lora_case("lora-qwen3-0.6b-2048", "finetune-qwen3-0.6b"),
        _lora_case("lora-qwen3-30b-a3b", "finetune-qwen3-30b-a3b", "parallel.expert=1", gpus=2),
        Case(
            "llama3.1-8b-128k",
            "pretrain-llama3.1-8b",
            ("tokenizer.max_seq_len=131072", "parallel.context=8", "global_batch_size=2"),
        ),
        *_runtime_cases(),
    )
}
