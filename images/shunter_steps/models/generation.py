"""Generation by the model that is being trained, in any parallel layout: greedy, or sampled."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional

from shunter.training.memory import Workload
from shunter_steps.models.kernels import holding_casts
from shunter_steps.models.kv_cache import KVCache
from shunter_steps.models.pipeline import exchange
from shunter_steps.models.sampling import Request
from shunter_steps.models.world import World
from shunter_steps.telemetry.heartbeat import heartbeat

Tensor = torch.Tensor


@dataclass(frozen=True)
class TrainerSampler:
    """The `Sampler` that runs the trained model itself, on each replica's own requests."""

    model: Any
    dtype: torch.dtype
    world: World
    workload: Workload

    def sample(
        self,
        requests: Sequence[Request],
        limit: int,
        temperature: float,
        stop_tokens: Collection[int],
    ) -> list[list[int]]:
        completions: list[list[int]] = []
        with evaluating(self.model), self._with_whole_weights():
            for batch in _batches(requests, limit, self.workload.cached_tokens):
                prompts, draws = [each.prompt for each in batch], _Draws(batch, temperature)
                completions += generate(
                    self.model, prompts, limit, stop_tokens, self.dtype, self.world, draws
                )
            while _is_any_sampling(False, self.world):  # their tokens need this rank's experts
                cache = KVCache([1], [1], 1, self.world.device)
                _logits(self.model, cache.positions, cache, self.dtype, self.world)
                heartbeat.beat()
        return completions

    @contextmanager
    def _with_whole_weights(self) -> Iterator[None]:
        """Gather the weights once. Replicas then share only experts, and each ends when it can."""
        if self.world.shards == 1:
            with holding_casts(self.model, self.dtype):
                yield
            return
        root, *layers = (
            module for module in self.model.modules() if isinstance(module, FSDPModule)
        )
        root._get_fsdp_state()._lazy_init()  # as a first forward pass would, before any gathering
        for module in (root, *layers):
            module.unshard()
        for layer in layers:
            layer.set_reshard_after_forward(False)
        yield
        for layer in layers:
            layer.set_reshard_after_forward(not self.workload.execution.keeps_weights)


def _is_any_sampling(is_sampling: bool, world: World) -> bool:
    """Agree on one more pass, among the ranks that share experts."""
    if world.expert == 1:
        return is_sampling
    count = torch.tensor(int(is_sampling), device=world.device)
    dist.all_reduce(count, group=world.expert_mesh.get_group("expert"))
    return bool(count)


def _batches(requests: Sequence[Request], limit: int, tokens: int) -> Iterator[list[Request]]:
    """Batches whose KV cache has at most `tokens` tokens. A prompt's requests stay together."""
    batch: list[Request] = []
    for _, same in groupby(requests, lambda request: request.prompt):
        group = list(same)
        longest = max(len(request.prompt) for request in (*batch, *group)) + limit
        if batch and (len(batch) + len(group)) * longest > tokens:
            yield batch
            batch = []
        batch += group
    if batch:
        yield batch


class _Draws:
    """Samples each sequence's tokens from its own seed, by the Gumbel-max trick.

    Rounding then changes a token only in a near tie, where a cumulative sum would shift every rare
    token's interval. Drawing a block and then a token in it needs 2 √V random numbers, and not V.
    """

    def __init__(self, requests: Sequence[Request], temperature: float) -> None:
        # NumPy keeps RandomState's streams the same in every release.
        self._streams = [np.random.RandomState(request.seed) for request in requests]
        self._temperature = temperature

    def tokens(self, logits: Tensor, sequences: list[int]) -> Tensor:
        width = math.isqrt(logits.shape[1] - 1) + 1
        padded = functional.pad(logits.float(), (0, width**2 - logits.shape[1]), value=-math.inf)
        blocks = padded.div_(self._temperature).unflatten(1, (width, width))
        drawn = np.stack([self._streams[index].gumbel(size=(2, width)) for index in sequences])
        noise = torch.from_numpy(drawn).to(blocks)
        chosen = (blocks.logsumexp(2) + noise[:, 0]).argmax(1)
        within = blocks[torch.arange(len(blocks), device=blocks.device), chosen]
        tokens: Tensor = chosen * width + (within + noise[:, 1]).argmax(1)
        return tokens


@torch.no_grad()
def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    limit: int,
    stop_tokens: Collection[int],
    dtype: torch.dtype,
    world: World,
    draws: _Draws | None = None,
) -> list[list[int]]:
    """Continue each prompt up to a stop token, or by `limit` tokens. Neighbours share a prefill.

    Without `draws` it is greedy, and all ranks pass the same prompts.
    """
    distinct, copies = zip(*((p, len(list(same))) for p, same in groupby(prompts)), strict=True)
    cache = KVCache(list(map(len, distinct)), list(copies), limit, world.device)
    tokens = torch.tensor([token for prompt in distinct for token in prompt], device=world.device)
    answers: list[list[int]] = [[] for _ in prompts]
    running = list(range(len(prompts)))
    for step in range(limit):
        if draws:
            _is_any_sampling(True, world)
        chosen = torch.empty(len(running), dtype=torch.int64, device=world.device)
        if (logits := _logits(model, tokens, cache, dtype, world)) is not None:
            logits = logits if step else logits.repeat_interleave(chosen.new_tensor(copies), 0)
            chosen = draws.tokens(logits, running) if draws else logits.argmax(1)
        if not draws and world.size > 1:  # replicas may round differently, and must stop together
            dist.broadcast(chosen, world.size - 1)
        elif world.pipeline > 1:
            last = world.peer_in(world.pipeline - 1)
            dist.broadcast(chosen, last, world.mesh.get_group("pipeline"))
        for index, token in zip(running, chosen.tolist(), strict=True):
            answers[index].append(token)
        if not (rows := _compacted([answers[index][-1] not in stop_tokens for index in running])):
            break
        cache.advance(rows)
        tokens, running = chosen[rows], [running[row] for row in rows]
        heartbeat.beat()
    return answers


def _compacted(is_running: list[bool]) -> list[int]:
    """The rows that go on. The last ones fill the gaps, so that few move in the cache."""
    count = sum(is_running)
    spare = (row for row in range(count, len(is_running)) if is_running[row])
    return [row if is_running[row] else next(spare) for row in range(count)]


def _logits(
    model: Any, tokens: Tensor, cache: KVCache, dtype: torch.dtype, world: World
) -> Tensor | None:
    """The logits of each sequence's next token. None before the last pipeline stage."""
    inputs: dict[str, Any] = {"input_ids": tokens[None]}
    if world.stage:
        hidden = tokens.new_empty(1, len(tokens), model.config.hidden_size, dtype=dtype)
        inputs = {"inputs_embeds": exchange(world, world.stage - 1, None, hidden)}
    output: Tensor = model(
        **inputs,
        position_ids=cache.positions[None],
        kv_cache=cache,
        logits_to_keep=cache.last_tokens if world.is_last_stage else 0,
        use_cache=False,
    ).logits
    if not world.is_last_stage:
        return exchange(world, world.stage + 1, output, None)
    if world.tensor == 1:
        return output[0]
    shards = [torch.empty_like(output[0]) for _ in range(world.tensor)]
    dist.all_gather(shards, output[0].contiguous(), world.mesh.get_group("tensor"))
    return torch.cat(shards, 1)


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Run passes without gradients or dropout."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # only a backward pass does so for all
