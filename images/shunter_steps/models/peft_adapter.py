"""A LoRA or DoRA adapter in peft's format: how it is read, merged, and stacked on another."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.nn import functional

from shunter.training.families import check_family, is_tied
from shunter.training.model_files import text_name
from shunter_steps.core.step import StepError
from shunter_steps.models.base_weights import BaseWeights
from shunter_steps.models.model_directory import stored_config
from shunter_steps.models.rounding import MIN_KEPT, kept_share
from shunter_steps.storage.model_source import read_adapter_config

Tensors = dict[str, torch.Tensor]
ADAPTER_FILE, PEFT_PREFIX = "adapter_model.safetensors", "base_model.model."
# Each changes what the same tensors mean.
_UNSUPPORTED_KEYS = (
    *("alpha_pattern", "fan_in_fan_out", "layer_replication"),
    *("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config"),
)
_ROLES = {
    ".lora_A.weight": "down",
    ".lora_B.weight": "up",
    ".lora_magnitude_vector": "magnitude",
    ".lora_magnitude_vector.weight": "magnitude",
    ".token_adapter.trainable_tokens_delta": "rows",
    ".base_layer.weight": "whole",
    ".weight": "whole",
}
_FIX = "merge it with peft's merge_and_unload, and give that model's URI"

_CARRIED_KEYS = ("modules_to_save", "trainable_token_indices")
_MULTIMODAL = "model.language_model."
_OWN_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)\.lora_([AB])\.weight")
_PEFTS_EXPERTS = re.compile(r"(.+\.experts)(\.base_layer)?\.lora_([AB])\.weight")


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter's adapter_config.json, and its tensors by their names in Shunter's model."""

    config: Mapping[str, Any]
    tensors: Tensors

    @classmethod
    def read(cls, directory: Path) -> "PeftAdapter":
        config = read_adapter_config(directory)
        keys = [key for key in _UNSUPPORTED_KEYS if config.get(key)]
        keys += ["peft_type"] * (config.get("peft_type") != "LORA")
        # PiSSA and the like subtract their first values from the base weights.
        if config.get("init_lora_weights", True) not in (
            True,
            False,
            "gaussian",
            "eva",
            "orthogonal",
        ):
            keys.append("init_lora_weights")
        if keys:
            raise StepError(f"the adapter is not a plain LoRA or DoRA, by its {keys[0]}; {_FIX}")
        try:
            tensors = load_file(directory / ADAPTER_FILE)
        except (OSError, SafetensorError) as error:
            fix = "save the adapter again, as safetensors"
            raise StepError(f"{ADAPTER_FILE} cannot be read ({error}); {fix}") from None
        if not tensors:
            raise StepError("the adapter has no tensors; save it again")
        named = {text_name(name.removeprefix(PEFT_PREFIX)): t for name, t in tensors.items()}
        return cls(config, dict(_from_peft(named, config)))

    def for_peft(self, is_multimodal: bool) -> tuple[dict[str, Any], Tensors]:
        """The config and the tensors as peft stores them, for the whole base model."""
        config, prefix = dict(self.config), _MULTIMODAL if is_multimodal else "model."
        experts = {found[2] for found in map(_OWN_EXPERTS.fullmatch, self.tensors) if found}
        if experts:  # to peft they are parameters, and no modules
            config["target_parameters"] = [f"mlp.experts.{name}" for name in sorted(experts)]
        if experts or is_multimodal:  # a short name would also match the vision tower
            plain = (
                m for m, parts in self.modules.items() if "up" in parts and ".experts." not in m
            )
            config["target_modules"] = sorted(re.sub(r"^model\.", prefix, name) for name in plain)
        tensors = {}
        for name, tensor in self.tensors.items():
            if found := _OWN_EXPERTS.fullmatch(name):
                block, projection, factor = found.groups()
                inner = ".base_layer" * (projection == "gate_up_proj" and len(experts) > 1)
                if factor == "B":  # from (experts x outputs, rank) to (outputs, rank x experts)
                    count = len(self.tensors[name.replace("_B.", "_A.")]) // tensor.shape[1]
                    tensor = tensor.unflatten(0, (count, -1)).permute(1, 2, 0).flatten(1)
                name = f"{block}{inner}.lora_{factor}.weight"
            tensors[PEFT_PREFIX + re.sub(r"^model\.", prefix, name)] = tensor.contiguous()
        return config, tensors

    @cached_property
    def modules(self) -> dict[str, Tensors]:
        """The tensors by their module and their role."""
        modules: dict[str, Tensors] = {}
        for name, tensor in self.tensors.items():
            if not (suffix := next(filter(name.endswith, _ROLES), None)):
                raise StepError(f"the adapter's {name} is not a LoRA or DoRA weight; {_FIX}")
            modules.setdefault(name.removesuffix(suffix), {})[_ROLES[suffix]] = tensor
        return modules

    def merged(self, module: str, base: torch.Tensor) -> torch.Tensor:
        """A module's weight with the adapter's change, in fp32."""
        parts = self.modules[module]
        try:
            weight = parts.get("whole", base).to(torch.float32, copy=True).view(base.shape)
            if "rows" in parts:
                tokens, layer = self.config["trainable_token_indices"], module.rpartition(".")[2]
                weight[tokens[layer] if isinstance(tokens, dict) else tokens] = parts[
                    "rows"
                ].float()
            if parts.keys() & {"up", "down"}:
                up, down = _factors(parts)
                weight.view(len(up), -1, down.shape[2]).baddbmm_(
                    up, down, alpha=self._scale(module)
                )
            if "magnitude" in parts:
                weight *= (parts["magnitude"].float() / weight.norm(dim=1))[:, None]
        except (RuntimeError, LookupError, TypeError):
            problem = (
                f"the adapter's {module} does not fit its base model's, of shape {[*base.shape]}"
            )
            raise StepError(f"{problem}; check the base model, or {_FIX}") from None
        return weight

    def merged_into(self, base: Path) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield a model's tensors, merged. They keep their dtype unless that loses the change."""
        check_family(config := stored_config(base))
        weights, changed = BaseWeights(base), {}
        for module, parts in self.modules.items():
            # A checkpoint of the model without its head lacks the first part of each name.
            names = [f"{module}.weight", f"{module.partition('.')[2]}.weight"]
            name = next((name for name in names if name in weights.shapes), None)
            if is_tied(config) and module.endswith(("lm_head", "embed_tokens")):
                # peft gives new rows to both tied layers, and anything else to one of them.
                if parts.keys() != {"rows"}:
                    raise StepError(f"the adapter changes {module}, which is tied; {_FIX}")
            elif not name:
                raise StepError(f"the adapter changes {module}, which its base model lacks; {_FIX}")
            changed[name] = module
        for name in weights.shapes:
            before = after = weights.read(name)
            if name in changed:
                after = self.merged(changed[name], before)
                if kept_share([(before, after)], before.dtype) >= MIN_KEPT:
                    after = after.to(before.dtype)
            yield from weights.layout.published(name, after).items()
        yield from weights.others()

    def on_top_of(self, first: "PeftAdapter") -> "PeftAdapter | None":
        """One adapter with both changes, at the sum of their ranks. None if peft has none."""
        both = (first, self)
        shared = first.modules.keys() & self.modules.keys()
        if any(each.config.get("use_dora") for each in both) or any(
            each.modules[module].keys() != {"up", "down"} for each in both for module in shared
        ):
            return None
        if any(all(each.config.get(key) for each in both) for key in _CARRIED_KEYS):
            return None
        ups: dict[str, list[torch.Tensor]] = {}
        downs: dict[str, list[torch.Tensor]] = {}
        for each in both:
            for module, parts in each.modules.items():
                if "up" in parts:
                    up, down = _factors(parts)
                    ups.setdefault(module, []).append(up * each._scale(module))
                    downs.setdefault(module, []).append(down)
        ranks = {module: sum(down.shape[1] for down in own) for module, own in downs.items()}
        rank, tensors = max(ranks.values()), first.tensors | self.tensors
        for module, own in ranks.items():  # servers want one rank for all modules
            down = functional.pad(torch.cat(downs[module], 1), (0, 0, 0, rank - own))
            up = functional.pad(torch.cat(ups[module], 2), (0, rank - own))
            tensors[f"{module}.lora_A.weight"] = down.flatten(0, 1)
            tensors[f"{module}.lora_B.weight"] = up.flatten(0, 1)
        carried = {k: each.config[k] for each in both for k in _CARRIED_KEYS if each.config.get(k)}
        # By their whole names, as the first adapter may be in only some of the layers.
        config = {"r": rank, "lora_alpha": rank, "target_modules": sorted(downs)}
        return PeftAdapter({**self.config, **config, **carried}, tensors)

    def _scale(self, module: str) -> float:
        rank = self.modules[module]["up"].shape[1]
        return float(self.config["lora_alpha"]) / (
            math.sqrt(rank) if self.config.get("use_rslora") else rank
        )


def _factors(parts: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """B and A in fp32, each with a first dimension for the experts, or else of size 1."""
    down = parts["down"].float().unflatten(0, (-1, parts["up"].shape[1]))
    return parts["up"].float().unflatten(0, (len(down), -1)), down


def _from_peft(tensors: Tensors, config: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """peft wraps the experts' module once for each projection, and does not name them."""
    targets = json.dumps([config.get("target_parameters"), config.get("target_modules")])
    for name, tensor in tensors.items():
        if found := _PEFTS_EXPERTS.fullmatch(name):
            block, is_inner, factor = found.groups()
            is_alone = f"{block}.base_layer.lora_A.weight" not in tensors
            is_first = is_inner or (is_alone and "gate_up_proj" in targets)
            name = f"{block}.{'gate_up_proj' if is_first else 'down_proj'}.lora_{factor}.weight"
            rank = config.get("r")
            size = tensor.shape[factor == "B"] if tensor.ndim == 2 else 0
            if (
                not isinstance(rank, int)
                or config.get("rank_pattern")
                or not 0 < rank == math.gcd(rank, size)
            ):
                raise StepError(f"the adapter's experts do not have its rank r; {_FIX}")
            if factor == "B":
                tensor = tensor.unflatten(1, (rank, -1)).permute(2, 0, 1).flatten(0, 1)
        yield name, tensor
