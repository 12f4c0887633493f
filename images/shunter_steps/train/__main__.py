"""torchrun -m shunter_steps.train [key=value ...]"""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from shunter.api.settings import Settings, parse_settings
from shunter_steps.download_folder import download_record
from shunter_steps.step import ProgressLog, log, run_step
from shunter_steps.token_store import TokenStore
from shunter_steps.train.data_order import DataOrder
from shunter_steps.train.loop import StepMetrics, train_steps
from shunter_steps.train.model import load_model, lora_config
from shunter_steps.train.world import World, joined_world
from shunter_steps.trained_weights import clear_trained, finish_trained, save_shards
from shunter_steps.workspace import Workspace


def train(workspace: Workspace, settings: Settings, world: World) -> None:
    store = TokenStore(workspace.prepared)
    order = DataOrder(len(store), settings)
    dtype = settings.dtype or ("bf16" if world.device.type == "cuda" else "fp32")
    compute_dtype = torch.bfloat16 if dtype == "bf16" else torch.float32
    model = load_model(workspace.model, settings, compute_dtype, world)
    summary: dict[str, Any] = {
        "method": "lora" if settings.uses_lora else "full",
        "dtype": dtype,
        "device": world.device.type,
        "processes": world.size,
        "parameters": sum(p.numel() for p in model.parameters()),
        "trained_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
    }
    heading = (
        "training {trained_parameters:,} of {parameters:,} parameters ({method}, {dtype}, {device})"
    )
    log.info("Rank %d of %d: %s", world.rank, world.size, heading.format_map(summary))

    steps = train_steps(model, store, order, world)
    if world.rank == 0:
        clear_trained(workspace.trained)
        summary |= _recorded(steps, order.steps, workspace)
    else:
        for _ in steps:
            pass
    world.barrier()
    save_shards(workspace.trained, model)
    if world.rank == 0:
        if settings.uses_lora:
            _save_adapter_config(workspace, settings)
        given = settings.model_dump(by_alias=True, exclude_unset=True)
        finish_trained(workspace.trained, {**store.counts, **summary, "settings": given})


def _recorded(steps: Iterator[StepMetrics], total: int, workspace: Workspace) -> dict[str, Any]:
    """Run the steps, writing each to metrics.jsonl as it ends. Returns their totals."""
    progress = ProgressLog(total, "steps")
    progress.report(0)
    totals: dict[str, Any] = {"steps": total, "examples_seen": 0, "tokens_seen": 0, "seconds": 0.0}
    with workspace.metrics.open("w", buffering=1) as file:
        for step in steps:
            file.write(json.dumps(asdict(step)) + "\n")
            progress.report(
                step.step, f"loss {step.loss:.4f}, {step.tokens_per_second:.0f} tokens/s"
            )
            totals.setdefault("first_loss", step.loss)
            totals["final_loss"] = step.loss
            totals["examples_seen"] += step.examples
            totals["tokens_seen"] += step.tokens
            totals["seconds"] = round(totals["seconds"] + step.seconds, 4)
    return totals


def _save_adapter_config(workspace: Workspace, settings: Settings) -> None:
    config = lora_config(settings)
    origin = download_record(workspace.model)
    config.base_model_name_or_path = origin.get("repository") or origin.get(
        "address", str(workspace.model)
    ).removeprefix("file://")
    config.revision = origin.get("revision")
    config.inference_mode = True
    config.save_pretrained(workspace.trained)


def main(workspace: Workspace) -> None:
    settings = parse_settings(sys.argv[1:])
    with joined_world() as world:
        train(workspace, settings, world)


if __name__ == "__main__":
    workspace = Workspace.from_environment()
    run_step(lambda: main(workspace), workspace.log_file(f"rank-{os.environ.get('RANK', 0)}"))
