"""A small Llama and a corpus, the engine's command for them, and the same run in transformers."""

import json
import sys
from dataclasses import dataclass

import numpy as np
import torch
from transformers import LlamaForCausalLM

from shunter.training.objectives import parse_settings
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.sampler import DataOrder
from shunter_steps.data.store import finish_store, write_shards
from tests.support.commands import BIN, free_ports, run
from tests.support.tiny import save_model

LAUNCHER = [sys.executable, "-m", "shunter_steps.trainium.launch"]
ON_CPU = ["-m", "tests.vendors.trainium.on_cpu"]
VOCABULARY, LENGTH, TRAINED, HELD_OUT = 64, 16, 25, 5
# An epoch's last batch has one example, and one rank's micro-batches have 2 rows.
SETTINGS = [
    "pretrain=true",
    "model.init=checkpoint",
    "global_batch_size=6",
    "batch_size=2",
    f"tokenizer.max_seq_len={LENGTH}",
    f"dataset.held_out={HELD_OUT}",
    "optimizer.lr=3e-3",
    "optimizer.weight_decay=0.1",
    "lr_scheduler.num_warmup_steps=2",
]
_TOKENS = np.random.RandomState(0).zipf(1.5, (TRAINED + HELD_OUT, LENGTH)) % VOCABULARY
_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ROPE |= {"original_max_position_embeddings": 64}


def prepared(root, **changes):
    """As `prepare` leaves it. The engine gets config.json as transformers 5 writes it."""
    workspace = Workspace(root)
    shape = {"vocab_size": VOCABULARY, "eos_token_id": 1, "initializer_range": 0.1}
    shape |= {"tie_word_embeddings": False, "rope_theta": 500.0, "rope_scaling": _ROPE} | changes
    for directory in (workspace.model, root / "plain"):
        save_model(directory, **shape)
    config = json.loads((workspace.model / "config.json").read_text())
    rope = config.pop("rope_scaling") | {"rope_theta": config.pop("rope_theta")}
    (workspace.model / "config.json").write_text(json.dumps(config | {"rope_parameters": rope}))
    workspace.prepared.mkdir()
    counts = write_shards(workspace.prepared, [_TOKENS.ravel()])
    finish_store(workspace.prepared, counts | {"documents": 1})
    return workspace


def command(*settings, ranks=1):
    where = ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    return [str(BIN / "torchrun"), *where, f"--nproc-per-node={ranks}", *ON_CPU, *settings]


def train(workspace, *settings, ranks=1, check=True):
    variables = {"SHUNTER_WORKSPACE": workspace.root}
    return run(*command(*settings, ranks=ranks), env=variables, check=check)


@dataclass
class Plain:
    model: LlamaForCausalLM
    held_out_loss_before: float
    lines: list[dict]


def plain_run(workspace, *entries):
    """One process, whole batches, transformers' loss and torch's AdamW."""
    settings = parse_settings(entries)
    order, tokens = DataOrder(TRAINED, settings), torch.from_numpy(_TOKENS)
    model = LlamaForCausalLM.from_pretrained(workspace.root / "plain")
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, settings.weight_decay), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))

    def loss_of(batch):
        return model(batch, labels=batch).loss

    plain = Plain(model, loss_of(tokens[TRAINED:]).item(), [])
    for step in range(1, order.steps + 1):
        (loss := loss_of(tokens[order.batch(step)])).backward()
        limit = settings.clip_grad_norm or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        for group in optimizer.param_groups:
            group["lr"] = settings.learning_rate_at(step, order.steps)
        optimizer.step()
        optimizer.zero_grad()
        figures = {"loss": loss, "grad_norm": norm, "held_out_loss": loss_of(tokens[TRAINED:])}
        plain.lines.append({name: value.item() for name, value in figures.items()})
    return plain
