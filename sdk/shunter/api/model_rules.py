"""Whether a job can train a model, as far as config.json tells. `plan` and `prepare` both ask."""

from collections.abc import Mapping
from typing import Any

from shunter.api.errors import InvalidInput
from shunter.api.layout import Engine, Layout
from shunter.api.parallelism import check_engine
from shunter.api.settings import Settings
from shunter.api.shape import Shape
from shunter.api.tune_settings import TuneSettings

# By model_type, with transformers' class. Examples share a sequence, and only our attention
# function keeps them apart. A family is listed once a test shows that it mixes tokens nowhere else.
FAMILIES = {
    "gemma": "GemmaForCausalLM",
    "granite": "GraniteForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "olmo2": "Olmo2ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}
# The vendor's layers have no biases, and a checkpoint holds no random state for dropout.
NOT_ON_TRAINIUM = ("attention_bias", "mlp_bias", "attention_dropout", "quantization_config")

_MODEL, _ARGS = "spec.initializer.model", "spec.trainer.args"
_FUSED_IN_PHI3 = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}
_NF4_UNIT = 64 * 256  # torchao quantizes the scales of its blocks in blocks too
# Of Llama 3's scaled RoPE, torchtune and Megatron take only `factor`, and assume these.
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}

Config = Mapping[str, Any]


def check_family(config: Config) -> None:
    """Refuses a model that Shunter can neither train nor count, such as a mixture of experts."""
    if not isinstance(family := config.get("model_type"), str):
        raise InvalidInput(_MODEL, "its config.json has no model_type; use the model's own")
    if family not in FAMILIES:
        problem = f"{family[:80]} models are not supported"
        raise InvalidInput(_MODEL, f"{problem}; use one of {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise InvalidInput(_MODEL, "the model's weights are quantized; use the original weights")


def check_config(config: Config, settings: Settings, layout: Layout) -> Shape:
    """Returns the model's shape, if the layout's engine can train it with these settings."""
    check_family(config)
    check_engine(settings, layout.engine, shape := Shape.of(config))
    if settings.tensor > 1 and (config.get("attention_bias") or config.get("mlp_bias")):
        problem = "parallel.tensor cannot cut an output projection with a bias; set it to 1"
        raise InvalidInput(_ARGS, problem)
    if settings.uses_lora:
        _check_lora(settings, shape)
    if isinstance(settings, TuneSettings):
        _check_for_torchtune(config, settings, layout.processes)
    if layout.engine is Engine.MEGATRON and (lost := lost_in_megatron(config)):
        problem = f"Megatron-Bridge would not follow {', '.join(lost)} in the model's config.json"
        raise InvalidInput(_MODEL, f"{problem}; use the pretrain runtime")
    if layout.engine is Engine.TRAINIUM and (key := next(filter(config.get, NOT_ON_TRAINIUM), "")):
        problem = f"the Trainium engine cannot train a model with {key}"
        raise InvalidInput(_MODEL, f"{problem}; use another model")
    return shape


def rope_of(config: Config) -> dict[str, Any]:
    """The RoPE's parameters, which transformers 5 keeps together and earlier releases apart."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        raise InvalidInput(_MODEL, "the RoPE in its config.json is no mapping; use the model's own")
    kind = given.get("rope_type") or given.get("type") or "default"
    return {"rope_theta": config.get("rope_theta", 10_000), **given, "rope_type": kind}


def lost_in_megatron(config: Config) -> list[str]:
    lost = [key for key in ("attention_bias", "mlp_bias", "use_sliding_window") if config.get(key)]
    return lost if _has_common_rope(config) else [*lost, "the RoPE scaling"]


def _has_common_rope(config: Config) -> bool:
    rope = rope_of(config)
    is_llamas = config["model_type"] == "llama" and _LLAMA3_ROPE.items() <= rope.items()
    return is_llamas or rope["rope_type"] == "default"


def _check_lora(settings: Settings, shape: Shape) -> None:
    if shape.family == "phi3" and (missing := _FUSED_IN_PHI3 & {*settings.lora_modules}):
        raise InvalidInput(
            _ARGS,
            f"phi3 models have no {', '.join(sorted(missing))}; change "
            "model.lora_attn_modules or model.apply_lora_to_mlp, or train without LoRA",
        )
    if settings.apply_lora_to_output and shape.tied:
        raise InvalidInput(
            _ARGS,
            "model.apply_lora_to_output needs an output layer of its own, but this model's is "
            "tied to its embeddings; remove the setting",
        )


def _check_for_torchtune(config: Config, settings: TuneSettings, processes: int) -> None:
    shape, fix = Shape.of(config), "use a finetune runtime"
    lacks = {
        f"{shape.family} models": shape.family not in ("llama", "qwen2"),
        "this head_dim": shape.head_size * shape.heads != shape.hidden,
        "biases in a Llama": config.get("attention_bias") or config.get("mlp_bias"),
        "this hidden_act": config.get("hidden_act", "silu") != "silu",
        "a sliding window": config.get("use_sliding_window"),
        "this RoPE scaling": not _has_common_rope(config),
    }
    if lacking := next((what for what, applies in lacks.items() if applies), None):
        raise InvalidInput(_MODEL, f"the torchtune runtimes do not support {lacking}; {fix}")
    unit = _NF4_UNIT * processes
    for name, (rows, columns) in shape.projections.items() if settings.quantize_base else ():
        if rows * columns % unit:
            raise InvalidInput(
                _ARGS,
                f"model.quantize_base: on {processes} process(es) torchtune needs a multiple of "
                f"{unit:,} weights in each matrix, and {name} is {rows} x {columns}; "
                f"remove the setting, or {fix}",
            )
