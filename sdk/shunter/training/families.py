"""The model families that Shunter trains, by the `model_type` of their config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from shunter.api.errors import InvalidInput

Config = Mapping[str, Any]
"""A model's config.json."""
ParallelStyle = Literal["colwise", "rowwise", "per_head"]
"""Sharded by outputs, sharded by inputs, or replicated but applied to each rank's own heads."""

MODEL_FIELD = "spec.initializer.model"
_LLAMA_PLAN: Mapping[str, ParallelStyle] = {
    **dict.fromkeys(("embed_tokens", "lm_head"), "colwise"),
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), "colwise"),
    **dict.fromkeys(("o_proj", "down_proj"), "rowwise"),
}
_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
_EXPERTS = ("gate_up_proj", "down_proj")
_LINEAR_ATTENTION = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
_IN_EXPERTS = dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
_IN_LINEAR_ATTENTION = dict.fromkeys(_ATTENTION, "in_proj_qkv") | {"o_proj": "out_proj"}
_QWEN3_5 = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# A multimodal config.json states these beside `text_config`, and they count there.
_OUTER_KEYS = (
    *("tie_word_embeddings", "quantization_config"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)


@dataclass(frozen=True)
class ModelFamily:
    """What Shunter must know about a model family. The defaults describe a Llama."""

    architecture: str
    """transformers' class."""
    config_defaults: Config = field(default_factory=dict)
    """transformers' values for keys that config.json omits, where they differ from Llama's."""
    parallel_plan: Mapping[str, ParallelStyle] | None = None
    """How tensor parallelism shards each module. None also bars pipelines and random weights."""
    lora_targets: tuple[str, ...] = (*_ATTENTION, *_MLP, "lm_head")
    """The matrices that can take an adapter."""
    lora_aliases: Mapping[str, str] = field(default_factory=dict)
    """For a Llama's matrix, the one that does its job in the experts or in linear attention."""
    qk_norm: bool = False
    """True if attention normalizes its queries and keys."""
    swiglu: bool = True
    """True if the MLP is SwiGLU, with separate gate and up projections."""
    strict_rope_keys: bool = False
    """True if transformers refuses unknown keys in the RoPE's parameters."""
    context_parallel: bool = False
    experts: Literal["separate", "mixtral", "transposed"] | None = None
    """How the published checkpoints store a mixture's experts. None for a dense model."""
    linear_attention: bool = False
    """True if most layers have Gated DeltaNet, and the others gate their attention."""
    norms: int = 2
    """A layer's norms of the hidden states."""
    multimodal_type: str | None = None
    """The `model_type` of the checkpoints that hold this text model beside a vision tower."""

    @property
    def compiles(self) -> bool:
        """False if a layer's tensors have sizes that depend on its input's values."""
        return not (self.experts or self.linear_attention)

    def adapted_for(self, name: str) -> list[str]:
        """The matrices that a LoRA target's name stands for."""
        own = [each for each in (name, self.lora_aliases.get(name)) if each in self.lora_targets]
        return list(filter(None, own)) or [name]


# Packed examples share a sequence, and only our attention function keeps them apart.
# tests/steps/test_families.py checks that a listed family mixes tokens nowhere else.
FAMILIES = {
    "gemma": ModelFamily(
        "GemmaForCausalLM",
        {"num_key_value_heads": 16, "head_dim": 256, "tie_word_embeddings": True},
        swiglu=False,
    ),
    "gemma3_text": ModelFamily(
        "Gemma3ForCausalLM",
        {
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "vocab_size": 262_208,
            "max_position_embeddings": 131_072,
            "tie_word_embeddings": True,
        },
        qk_norm=True,
        swiglu=False,
        norms=4,
        multimodal_type="gemma3",
    ),
    "gpt_oss": ModelFamily(
        "GptOssForCausalLM",
        {"num_key_value_heads": 8, "head_dim": 64, "num_experts": 128, "num_experts_per_tok": 4},
        lora_targets=(*_ATTENTION, *_EXPERTS, "lm_head"),
        lora_aliases=_IN_EXPERTS,
        swiglu=False,
        experts="transposed",
    ),
    "granite": ModelFamily("GraniteForCausalLM"),
    "llama": ModelFamily("LlamaForCausalLM", parallel_plan=_LLAMA_PLAN, context_parallel=True),
    "mistral": ModelFamily("MistralForCausalLM", {"num_key_value_heads": 8}),
    "mixtral": ModelFamily(
        "MixtralForCausalLM",
        {"num_key_value_heads": 8, "num_experts": 8, "num_experts_per_tok": 2},
        parallel_plan={},
        lora_targets=(*_ATTENTION, *_EXPERTS, "lm_head"),
        lora_aliases=_IN_EXPERTS,
        experts="mixtral",
    ),
    "olmo2": ModelFamily("Olmo2ForCausalLM", qk_norm=True, strict_rope_keys=True),
    "phi3": ModelFamily(
        "Phi3ForCausalLM",
        lora_targets=("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"),
        swiglu=False,
        strict_rope_keys=True,
    ),
    "qwen2": ModelFamily(
        "Qwen2ForCausalLM", {"num_key_value_heads": 32}, _LLAMA_PLAN, context_parallel=True
    ),
    "qwen3": ModelFamily(
        "Qwen3ForCausalLM",
        {"num_key_value_heads": 32, "head_dim": 128},
        {**_LLAMA_PLAN, "q_norm": "per_head", "k_norm": "per_head"},
        qk_norm=True,
        context_parallel=True,
    ),
    "qwen3_5_moe_text": ModelFamily(
        "Qwen3_5MoeForCausalLM",
        {
            **_QWEN3_5,
            "num_key_value_heads": 2,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
        lora_targets=(
            *(*_ATTENTION, *_LINEAR_ATTENTION, *_MLP),
            *("gate_up_proj", "shared_expert_gate", "lm_head"),
        ),
        lora_aliases=_IN_EXPERTS | _IN_LINEAR_ATTENTION,
        qk_norm=True,
        experts="separate",
        linear_attention=True,
        multimodal_type="qwen3_5_moe",
    ),
    "qwen3_5_text": ModelFamily(
        "Qwen3_5ForCausalLM",
        {**_QWEN3_5, "num_key_value_heads": 4},
        lora_targets=(*_ATTENTION, *_LINEAR_ATTENTION, *_MLP, "lm_head"),
        lora_aliases=_IN_LINEAR_ATTENTION,
        qk_norm=True,
        linear_attention=True,
        multimodal_type="qwen3_5",
    ),
    "qwen3_moe": ModelFamily(
        "Qwen3MoeForCausalLM",
        {
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
        parallel_plan={},
        lora_targets=(*_ATTENTION, *_MLP, "gate_up_proj", "lm_head"),
        lora_aliases=_IN_EXPERTS,
        qk_norm=True,
        experts="separate",
    ),
    "smollm3": ModelFamily(
        "SmolLM3ForCausalLM", {"num_key_value_heads": 4, "tie_word_embeddings": True}
    ),
}


_TEXT_MODELS = {f.multimodal_type: name for name, f in FAMILIES.items() if f.multimodal_type}


def check_family(config: Config) -> None:
    """Refuse a model whose family is not listed, or whose weights cannot be unpacked."""
    config = text_config(config)
    if not isinstance(family := config.get("model_type"), str):
        raise InvalidInput(MODEL_FIELD, "its config.json has no model_type; use the model's own")
    if family not in FAMILIES:
        problem = f"{family[:80]} models are not supported"
        raise InvalidInput(MODEL_FIELD, f"{problem}; use one of {', '.join(FAMILIES)}")
    if config.get("use_bidirectional_attention"):
        problem = "it attends in both directions, as an embedding model does"
        raise InvalidInput(MODEL_FIELD, f"{problem}; use a language model")
    if config.get("quantization_config") and not is_mxfp4(config):
        fix = "use the original weights, which mostly have the same name without an ending"
        raise InvalidInput(MODEL_FIELD, f"the weights are quantized; {fix} such as -FP8 or -AWQ")


def is_mxfp4(config: Config) -> bool:
    """True for gpt-oss as it is published, whose experts Shunter unpacks."""
    match config:
        case {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}:
            return True
    return False


def is_multimodal(config: Config) -> bool:
    return str(config.get("model_type")) in _TEXT_MODELS


def text_config(config: Config) -> Config:
    """The config of the text model, which a multimodal model nests in its own."""
    if not is_multimodal(config):
        return config
    if not isinstance(inner := config.get("text_config"), Mapping):
        raise InvalidInput(MODEL_FIELD, "its config.json has no text_config; use the model's own")
    outer = {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
    return {**inner, **outer, "model_type": _TEXT_MODELS[config["model_type"]]}


def with_defaults(config: Config) -> dict[str, Any]:
    """The text model's config, with the keys that it omits."""
    config = text_config(config)
    family = FAMILIES.get(str(config.get("model_type")))
    return {**(family.config_defaults if family else {}), **config}


def is_tied(config: Config) -> bool:
    """True if the config says that the output layer shares the embeddings' weights."""
    return bool(with_defaults(config).get("tie_word_embeddings"))


def rope_of(config: Config) -> dict[str, Any]:
    """The RoPE's parameters, which transformers 5 keeps together and earlier releases apart."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        problem = "the RoPE in its config.json is not a mapping"
        raise InvalidInput(MODEL_FIELD, f"{problem}; use the model's own")
    kind = given.get("rope_type") or given.get("type") or "default"
    return {"rope_theta": config.get("rope_theta", 10_000), **given, "rope_type": kind}


def has_common_rope(config: Config) -> bool:
    """True for plain RoPE and Llama 3's. torchtune and Megatron read only the latter's `factor`."""
    rope = rope_of(config)
    assumed = {
        "rope_type": "llama3",
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    }
    is_llamas = config["model_type"] == "llama" and assumed.items() <= rope.items()
    return is_llamas or rope["rope_type"] == "default"
