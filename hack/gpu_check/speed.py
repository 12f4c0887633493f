"""The parts at real size, on random weights and tokens: speed, the peer's speed, and memory."""

import gc
import json
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch._dynamo.utils import counters
from transformers import AutoConfig, AutoModelForCausalLM

from hack.bench.training_limit import operations
from hack.gpu_check.context import Context, require
from hack.gpu_check.parts import PEER, ROWS, Check, NotRun, Result, Row
from hack.gpu_check.plain import PlainTrainer
from hack.gpu_check.watched import Enough, checked_run, run_watched
from shunter.training.catalogue import known_config
from shunter.training.engines import estimate_workload
from shunter.training.fit import gib
from shunter.training.objectives import FineTuningSettings
from shunter.training.settings import validated
from shunter.training.shape import Shape
from shunter.training.topology import Topology
from shunter_steps.core.step import is_out_of_memory
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.store import Example, count_tokens, finish_store, write_examples
from shunter_steps.trainer.engine import Run
from shunter_steps.trainer.loop import LoopEngine
from shunter_steps.trainer.objectives.base import Objective
from shunter_steps.trainer.objectives.next_token import SupervisedFineTuning

LORA = {"model.lora_rank": "16", "model.lora_attn_modules": "[q_proj,k_proj,v_proj,o_proj]"}
# The loop compiles only a run that is long enough to repay it. This is the start of such a run.
PLANNED_STEPS = 10_000
_STORED_STEPS = 64
_TIMED_STEPS, _TIMED_SECONDS, _TOY_SECONDS = 3, 6.0, 0.1
_LONGEST_TIMING = 15.0  # a slower card makes fewer steps
_MEMORY_LIMIT = 0.15
TOY_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
# Its tensors must outweigh the libraries, since a CPU's peak is that of the whole process.
_TOY_MEMORY_SIZES = {"num_hidden_layers": 6, "vocab_size": 512}
_TOY_DIVISOR = 64
_FROM_SUMMARY = (
    *("tokens_per_pass", "recomputed_layers", "compiled_graphs"),
    *("estimated_memory", "peak_memory"),
)


class _RandomBase(FineTuningSettings):
    """Fine-tuning of a model that is drawn on the device, so that no weights are on disk."""

    @property
    def from_scratch(self) -> bool:
        return True


@dataclass
class _Clock:
    """The wall time of the steps since the last one that warmed up or compiled."""

    least_seconds: float
    steps: list[tuple[int, float]] = field(default_factory=list)
    warm_up_seconds: float = 0.0
    _last: float = field(default_factory=time.perf_counter)

    @property
    def is_done(self) -> bool:
        seconds = sum(seconds for _, seconds in self.steps)
        return seconds >= (
            self.least_seconds if len(self.steps) >= _TIMED_STEPS else _LONGEST_TIMING
        )

    def end_step(self, tokens: int, *, is_warm_up: bool) -> None:
        now = time.perf_counter()
        self.steps.append((tokens, now - self._last))
        self._last = now
        if is_warm_up:
            self.warm_up_seconds += sum(seconds for _, seconds in self.steps)
            self.steps.clear()

    def figures(self) -> dict[str, Any]:
        tokens, seconds = zip(*self.steps, strict=True)
        return {
            "tokens_per_second": round(sum(tokens) / sum(seconds), 1),
            "warm_up_seconds": round(self.warm_up_seconds, 1),
            "step_seconds": [round(each, 4) for each in seconds],
        }


def shunter(context: Context) -> Result:
    """The speed of the loop with default settings, with all that it does between steps."""
    objective = _job(context, ROWS[context.name], LORA, TOY_SIZES)
    result, batch = timed_run(context, objective), objective.batch(1)
    first = json.loads(objective.workspace.metrics.read_text().partition("\n")[0])
    flops = operations(objective.shape, batch, objective.settings.lora_rank, unadapted=())
    result.figures |= {
        "first_step": {key: first[key] for key in ("loss", "grad_norm")},
        "token_flops": round(flops / count_tokens(batch)),
    }
    return result


def timed_run(context: Context, objective: Objective) -> Result:
    run, clock, graphs = _fitting_run(context, objective), _clock(context), 0

    def before_step(step: int) -> None:
        nonlocal graphs
        graphs, earlier = counters["stats"]["unique_graphs"], graphs
        tokens = count_tokens(objective.batch(step - 1)) if step > 1 else 0
        clock.end_step(tokens, is_warm_up=step <= 2 or graphs > earlier)
        if clock.is_done:
            raise Enough

    engine = run_watched(run, context.world, before_step)
    summary = engine.summary()
    figures = clock.figures() | {key: summary[key] for key in _FROM_SUMMARY}
    if context.profiles:
        with torch.profiler.profile() as profiler:
            LoopEngine.train_step(engine, 1, objective.batch(1), lr=0.0)
        order = "self_device_time_total" if context.on_gpu else "self_cpu_time_total"
        table = profiler.key_averages().table(order, row_limit=60, max_name_column_width=100)
        (context.profiles / f"profile-{context.name}.txt").write_text(table)
    # The estimate for shared prompts is an upper bound, as it counts each sequence whole.
    checks = (
        [_memory_check(summary)] if context.on_gpu and objective.settings.predicts_tokens else []
    )
    if compiler := engine.model.runner.compiler:
        checks.append(Check.of_graphs(summary["compiled_graphs"] if compiler.works else 0))
    return Result.of(checks, figures)


def peer(context: Context) -> Result:
    """The speed of plain transformers with peft, in the largest passes that fit."""
    require("peft")
    row = ROWS[context.name.removesuffix(PEER)]
    objective, device = _job(context, row, LORA, TOY_SIZES), context.world.device
    _fitting_run(context, objective)
    config = AutoConfig.from_pretrained(objective.workspace.model)
    # cuDNN's attention builds a graph for each new shape, which would be unfair to the peer.
    torch.backends.cuda.enable_cudnn_sdp(not row.lengths_vary)
    with device:
        dtype = torch.bfloat16 if context.on_gpu else torch.float32
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    longest = int(objective.examples.store.lengths().max())
    sizes = [size for n in range(4) if (size := 16_384 >> n) >= longest]
    plain = PlainTrainer(model, objective.settings, context.world)
    first: dict[str, float] = {}
    for tokens, recomputes in [*((size, False) for size in sizes), (sizes[-1], True)]:
        if recomputes:
            model.activation_checkpointing_enable()
        try:
            figures = _time_peer(plain, objective, tokens, _clock(context), first)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        else:
            layers = config.num_hidden_layers * recomputes
            return Result(
                figures=figures | {"tokens_per_pass": tokens, "recomputed_layers": layers}
            )
        gc.collect()  # here, since the exception held the activations
        torch.cuda.empty_cache()
    raise NotRun("plain transformers does not fit this GPU, even with activation checkpointing")


def _time_peer(
    plain: PlainTrainer, objective: Objective, tokens: int, clock: _Clock, first: dict[str, float]
) -> dict[str, Any]:
    """Time the peer. `first` keeps the metrics of the first step that ever fitted."""
    step = 0
    while not clock.is_done:
        batch = objective.batch(step := step + 1)
        metrics = plain.step(
            batch, objective.settings.learning_rate_at(step, PLANNED_STEPS), tokens
        )
        first |= {} if first else metrics
        clock.end_step(count_tokens(batch), is_warm_up=step == 1)
    return clock.figures() | {"first_step": first}


def memory(context: Context) -> Result:
    """The estimate of a full fine-tuning's memory, against its real peak."""
    entries = {"compile": "false"}
    row = ROWS["qwen3-0.6b"] if context.on_gpu else replace(ROWS["qwen3-0.6b"], examples=1)
    objective = _job(context, row, entries, _TOY_MEMORY_SIZES)

    def before_step(step: int) -> None:
        if step > 2:  # the second is the first with the optimizer's state
            raise Enough

    summary = run_watched(_fitting_run(context, objective), context.world, before_step).summary()
    return Result.of([_memory_check(summary)], {key: summary[key] for key in _FROM_SUMMARY})


def _memory_check(summary: dict[str, Any]) -> Check:
    estimate, peak = summary["estimated_memory"], summary["peak_memory"]
    name = f"memory, relative error of {gib(estimate)} estimated against a peak of {gib(peak)}"
    return Check(name, abs(estimate / peak - 1), _MEMORY_LIMIT)


def _clock(context: Context) -> _Clock:
    return _Clock(_TIMED_SECONDS if context.on_gpu else _TOY_SECONDS)


def _job(context: Context, row: Row, entries: dict[str, str], toy: dict[str, int]) -> Objective:
    """Write a row's config.json and random examples, as if `prepare` had run."""
    config = known_config(row.model)
    assert config
    if not context.on_gpu:
        torch.set_num_threads(1)
        length, count = max(8, row.length // _TOY_DIVISOR), min(16, row.examples)
        config, row = config | toy, replace(row, length=length, examples=count)
    (workspace := Workspace(context.directory / "job")).model.mkdir(parents=True)
    (workspace.model / "config.json").write_text(json.dumps(config))
    draw, spread = np.random.RandomState(0), row.length * 3 // 4 if row.lengths_vary else 0
    lengths = row.length + draw.randint(-spread, spread + 1, _STORED_STEPS * row.examples)
    examples = (
        Example(draw.randint(config["vocab_size"], size=n, dtype=np.uint32), np.arange(n) > 0)
        for n in lengths
    )
    counts = write_examples(workspace.prepared, examples)
    rows = {"rows": len(lengths), "rows_dropped": 0, "rows_truncated": 0}
    finish_store(workspace.prepared, counts | rows)
    entries = entries | {"max_steps": str(PLANNED_STEPS), "global_batch_size": str(row.examples)}
    if not row.lengths_vary:
        entries["tokenizer.max_seq_len"] = str(row.length)
    settings = validated(_RandomBase, entries, "the row's settings")
    return SupervisedFineTuning(workspace, settings, Shape.of(config))


def _fitting_run(context: Context, objective: Objective) -> Run:
    if context.on_gpu:
        need = estimate_workload(objective.shape, objective.settings, Topology(on_gpus=True)).device
        size = torch.cuda.get_device_properties(context.world.device).total_memory
        if need > size:
            raise NotRun(f"it needs {gib(need)}, and this GPU has {gib(size)}")
    return checked_run(objective.workspace, objective.settings, context.world)[0]
