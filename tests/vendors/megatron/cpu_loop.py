"""Runs Megatron-Bridge's real `pretrain`, `train`, `train_step` and `forward_step` on a CPU.

PyTorch is left as it is. Each piece of Megatron that needs CUDA has a plain stand-in here: the
set-up, the optimizer, the schedule of micro-batches, the evaluation and the checkpoint's tensors.
"""

from pathlib import Path
from unittest.mock import create_autospec

import torch
import torch.distributed as dist
from megatron.bridge.data.loaders import build_train_valid_test_datasets
from megatron.bridge.data.samplers import build_pretraining_data_loader
from megatron.bridge.training import checkpointing, gpt_step, pretrain, train
from megatron.bridge.training.callbacks import CallbackContext
from megatron.bridge.training.initialize import init_rerun_state
from megatron.bridge.training.optim import _get_scheduler
from megatron.bridge.training.setup import (
    SetupOutput,
    _should_load_checkpoint,
    maybe_log_and_save_config,
)
from megatron.bridge.training.utils import checkpoint_utils
from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.timers import Timers

from shunter_steps.megatron import held_out
from tests.vendors.megatron.cpu_model import cpu_model


def stand_in():
    """For good, so call it in a process of its own."""
    pretrain.setup = _setup
    train.get_forward_backward_func = lambda **_: _forward_backward
    train.save_checkpoint_and_time = _save
    gpt_step.get_batch_from_iterator = lambda batches, **_: next(batches)  # less its `.cuda()`
    # These take only the arguments that the real ones take.
    held_out.evaluate = create_autospec(held_out.evaluate, side_effect=_evaluate)
    held_out.force_param_sync = create_autospec(held_out.force_param_sync)


class _Optimizer(torch.optim.AdamW):
    def __init__(self, model, config):
        self._trained, self._limit = list(model.parameters()), config.clip_grad
        groups = [
            {"params": [p for p in self._trained if (p.ndim > 1) == decays], "wd_mult": decays}
            for decays in (True, False)
        ]
        super().__init__(groups, betas=(config.adam_beta1, config.adam_beta2), eps=config.adam_eps)

    def step(self):
        norm = torch.nn.utils.clip_grad_norm_(self._trained, self._limit)
        super().step()
        return True, norm.item(), None


def _setup(state, datasets, **_):
    config, replicas = state.cfg, state.cfg.data_parallel_size
    maybe_log_and_save_config(config)
    config.ddp.overlap_param_gather = config.train.check_optimizer_step_success = False
    config.train.skip_sync_grad_norm_across_mp, config.train.manual_gc = True, False
    state._timers = Timers(log_level=-1, log_option="max")  # which times nothing
    sizes = config.train.global_batch_size, config.train.micro_batch_size, replicas
    init_num_microbatches_calculator(dist.get_rank(), None, *sizes, False)
    init_rerun_state(config.rerun_state_machine)
    torch.manual_seed(config.rng.seed)
    model, groups = cpu_model(config.model)
    model[0].zero_grad_buffer = lambda: None
    optimizer = _Optimizer(model[0], config.optimizer)
    scheduler = _get_scheduler(config.optimizer, config.scheduler, optimizer)
    manager = checkpointing.create_checkpoint_manager(config.checkpoint)
    if _should_load_checkpoint(config, manager):
        step, _ = checkpointing._resolve_checkpoint_iteration(config.checkpoint.load, None)
        directory = checkpoint_utils.get_checkpoint_name(config.checkpoint.load, step)
        state.train_state = checkpoint_utils.read_train_state(f"{directory}/train_state.pt")
        parts = model[0], optimizer, scheduler
        for part, saved in zip(parts, torch.load(f"{directory}/tensors.pt"), strict=True):
            part.load_state_dict(saved)
    loader = build_pretraining_data_loader(
        build_train_valid_test_datasets(config, datasets)[0],
        state.train_state.consumed_train_samples,
        config.dataset.dataloader_type,
        config.train.micro_batch_size,
        config.dataset.num_workers,
        config.dataset.data_sharding,
        data_parallel_rank=groups.dp.rank(),
        data_parallel_size=replicas,
    )
    state.train_state.do_train, batches = True, RerunDataIterator(iter(loader))
    return SetupOutput(state, model, optimizer, scheduler, batches, None, None, manager, groups)


def _forward_backward(forward_step_func, data_iterator, model, num_microbatches, **_):
    assert model[0].config.calculate_per_token_loss
    targets, reports = torch.zeros(()), []
    for _ in range(num_microbatches):
        output, loss_of = forward_step_func(data_iterator, model[0])
        loss, count, report = loss_of(output)
        loss.backward()
        targets += count
        reports.append(report)
    dist.all_reduce(targets)
    for parameter in model[0].parameters():
        dist.all_reduce(parameter.grad.div_(targets))
    return reports


@torch.no_grad()
def _evaluate(state, forward_step_func, data_iterator, model, **_):
    wanted, totals = state.cfg.validation, torch.zeros(2)
    at_once = wanted.eval_micro_batch_size * state.cfg.data_parallel_size
    for _ in range(wanted.eval_iters * wanted.eval_global_batch_size // at_once):
        output, loss_of = forward_step_func(state, data_iterator, model[0])
        totals += loss_of(output)[2]["lm loss"]
    dist.all_reduce(totals)
    return {"lm loss": totals[0] / totals[1]}, None, False


def _save(state, model, optimizer, scheduler, *_, callback_manager, **__):
    if dist.get_rank() == 0:
        root, progress = state.cfg.checkpoint.save, state.train_state
        (directory := Path(checkpoint_utils.get_checkpoint_name(root, progress.step))).mkdir()
        parts = model[0], optimizer, scheduler
        torch.save([part.state_dict() for part in parts], directory / "tensors.pt")
        for file in (directory / "train_state.pt", f"{root}/latest_train_state.pt"):
            torch.save(progress.state_dict(), file)
    dist.barrier()
    callback_manager.fire("on_checkpoint_save", CallbackContext(state, model, optimizer=optimizer))
