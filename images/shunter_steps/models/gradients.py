"""What is left to do with the gradients once FSDP has averaged them over the replicas."""

from typing import Any

import torch
import torch.distributed as dist

from shunter.training.model_files import EMBEDDINGS, HEAD
from shunter_steps.models.parts import is_a_copy, local
from shunter_steps.models.pipeline import exchange
from shunter_steps.models.tensor_parallel import sees_only_own_heads
from shunter_steps.models.world import World


def finish_gradients(model: Any, limit: float, world: World) -> float:
    """Completes and clips them. Returns the whole model's norm before clipping."""
    gradients = {name: local(p.grad) for name, p in model.named_parameters() if p.grad is not None}
    if world.tensor > 1:
        for name in filter(sees_only_own_heads, gradients):
            dist.all_reduce(gradients[name], group=world.mesh.get_group("tensor"))
    if world.pipeline > 1 and model.config.tie_word_embeddings:
        for name in gradients.keys() & {EMBEDDINGS, HEAD}:
            other_end = world.pipeline - 1 - world.stage
            exchange(world, other_end, gradients[name], theirs := torch.empty_like(gradients[name]))
            gradients[name] += theirs
    own = [gradient for name, gradient in gradients.items() if not is_a_copy(name, model, world)]
    norm: float = world.total(torch.nn.utils.get_total_norm(own).double().square()) ** 0.5
    if 0 < limit < norm + 1e-6:
        torch._foreach_mul_(list(gradients.values()), limit / (norm + 1e-6))
    return norm
