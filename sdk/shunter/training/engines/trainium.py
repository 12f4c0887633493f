"""The rules of the Trainium engine."""

from collections.abc import Iterator

from shunter.training.engines.base import EngineSpec
from shunter.training.families import Config
from shunter.training.memory import ShardedOptimizerWorkload, max_length
from shunter.training.settings import Settings
from shunter.training.shape import Shape

# The vendor's layers have no biases, and a checkpoint holds no random state for dropout.
_UNSUPPORTED = ("attention_bias", "mlp_bias", "attention_dropout")


class TrainiumSpec(EngineSpec):
    """Pre-training of Llama models on AWS Trainium."""

    name = "trainium"
    module = "shunter_steps.trainium"
    requirements = ("torch_xla", "neuronx_distributed")
    objectives = ("pretrain",)
    memory_model = ShardedOptimizerWorkload

    def setting_problems(self, settings: Settings, shape: Shape | None) -> Iterator[str]:
        if settings.dtype == "fp8":
            yield "dtype=fp8 is not available on Trainium; use bf16 or fp32"
        if settings.pipeline > 1:
            yield "parallel.pipeline is not available on Trainium; use parallel.tensor instead"
        if settings.compile:
            yield "compile=true is not for Trainium, which compiles every graph anyway; remove it"
        tensor = settings.tensor
        length = max_length(settings, shape) if shape else settings.max_seq_len
        if length and length % tensor:
            problem = f"parallel.tensor={tensor} does not divide a sequence of {length} tokens"
            yield f"{problem}; set tokenizer.max_seq_len={max(tensor, length // tensor * tensor)}"

    def model_problems(self, config: Config) -> Iterator[str]:
        if (family := config["model_type"]) != "llama":
            problem = f"the Trainium engine trains llama models, and this is {family}"
            yield f"{problem}; use a Llama, or your own script on trainium-distributed"
        for key in filter(config.get, _UNSUPPORTED):
            yield f"the Trainium engine cannot train a model with {key}; use another model"
