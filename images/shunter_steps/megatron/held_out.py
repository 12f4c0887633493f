"""Computes the held-out loss with Megatron's own `evaluate`."""

from collections.abc import Iterable, Iterator
from typing import Any

from megatron.bridge.data.samplers import build_pretraining_data_loader
from megatron.bridge.training.eval import evaluate
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.train import force_param_sync

from shunter_steps.data.store import Examples
from shunter_steps.megatron.config import override
from shunter_steps.megatron.data import Samples
from shunter_steps.models.world import World
from shunter_steps.telemetry.heartbeat import heartbeat


def held_out_batches(config: Any, examples: Examples, world: World) -> Iterator[Any]:
    """This rank's micro-batches. Sets `config` to evaluate exactly those."""
    size = config.train.micro_batch_size
    samples = Samples.in_one_batch(examples, size * world.replicas)
    override(
        config.validation,
        eval_iters=1,
        eval_global_batch_size=len(samples),
        eval_micro_batch_size=size,
    )
    loader = build_pretraining_data_loader(
        samples,
        consumed_samples=0,
        dataloader_type="single",
        micro_batch_size=size,
        num_workers=0,
        data_sharding=False,
        pin_memory=config.dataset.pin_memory,
        data_parallel_rank=world.replica,
        data_parallel_size=world.replicas,
    )
    return _beating(loader)


def held_out_losses(context: Any, examples: Examples, world: World) -> dict[str, Any]:
    """Megatron's losses by name. Only the last stage gets any."""
    config = context.state.cfg
    # After an update, each replica holds only its own share of the new weights.
    force_param_sync(context.model, optimizer=context.optimizer)
    losses: dict[str, Any] = evaluate(
        state=context.state,
        forward_step_func=forward_step,
        data_iterator=held_out_batches(config, examples, world),
        model=context.model,
        process_non_loss_data_func=None,
        config=config.model,
    )[0]
    return losses


def _beating(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        heartbeat.beat()
        yield batch
