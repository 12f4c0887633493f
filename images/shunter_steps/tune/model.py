"""torchtune's own models, sized by the download's config.json and not by the config's name."""

from functools import partial
from typing import Any

import torch
from torchtune.models import llama3_1, llama3_2, qwen2
from torchtune.modules.common_utils import reparametrize_as_dtype_state_dict_post_hook
from torchtune.modules.peft import DoRALinear

from shunter.training.families import rope_of
from shunter.training.shape import Shape
from shunter_steps.core.workspace import Workspace
from shunter_steps.models.model_directory import stored_config


def from_download(**given: Any) -> Any:
    config = stored_config(Workspace.from_environment().model)
    shape, rope = Shape.of(config), rope_of(config)
    sizes = {
        "vocab_size": shape.vocabulary,
        "num_layers": shape.layers,
        "num_heads": shape.heads,
        "num_kv_heads": shape.kv_heads,
        "embed_dim": shape.hidden,
        "intermediate_dim": shape.intermediate,
        "max_seq_len": shape.positions,
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_base": rope["rope_theta"],
    }
    if shape.model_type == "qwen2":
        builders = qwen2.qwen2, qwen2.lora_qwen2
        sizes["tie_word_embeddings"] = shape.tied
    else:
        tied = llama3_2.llama3_2, llama3_2.lora_llama3_2
        builders = tied if shape.tied else (llama3_1.llama3_1, llama3_1.lora_llama3_1)
        sizes["scale_factor"] = rope.get("factor", 1)
    model = builders["lora_rank" in given](**sizes | given)

    if given.get("quantize_base"):
        # Its own hook rounds the unpacked weights to bf16, whatever the run's dtype.
        model._state_dict_hooks.clear()
        hook = partial(reparametrize_as_dtype_state_dict_post_hook, dtype=torch.get_default_dtype())
        model._register_state_dict_hook(hook)
    for module in model.modules():
        if isinstance(module, DoRALinear) and module.bias is not None:
            module.__class__ = _DoRAWithPlainBias
    return model


class _DoRAWithPlainBias(DoRALinear):  # type: ignore[misc]
    """In training torchtune scales the bias too, but neither its merge nor peft does."""

    def forward(self, inputs: torch.Tensor) -> Any:
        bias = self._parameters["bias"]
        self._parameters["bias"] = torch.zeros_like(bias)
        try:
            return super().forward(inputs) + bias
        finally:
            self._parameters["bias"] = bias
