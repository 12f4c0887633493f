"""A dense decoder's sizes, as its config.json gives them."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from shunter.api.model import parse
from shunter.api.settings import Positive

# Where transformers gives a family another value than Llama for a key that config.json leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": {"num_key_value_heads": 16, "head_dim": 256, "tie_word_embeddings": True},
    "mistral": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "smollm3": {"num_key_value_heads": 4, "tie_word_embeddings": True},
}


def is_tied(config: Mapping[str, Any]) -> bool:
    """True if the config says that the output layer is the embeddings."""
    return bool(_with_defaults(config).get("tie_word_embeddings"))


def _with_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**_DEFAULTS.get(str(config.get("model_type")), {}), **config}


class Shape(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    family: str = Field(alias="model_type")
    layers: Positive = Field(alias="num_hidden_layers")
    hidden: Positive = Field(alias="hidden_size")
    heads: Positive = Field(alias="num_attention_heads")
    given_kv_heads: Positive | None = Field(None, alias="num_key_value_heads")
    given_head_size: Positive | None = Field(None, alias="head_dim")
    intermediate: Positive = Field(alias="intermediate_size")
    vocabulary: Positive = Field(alias="vocab_size")
    positions: Positive = Field(alias="max_position_embeddings")
    given_tied: bool | None = Field(None, alias="tie_word_embeddings")

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Shape":
        return parse(cls, _with_defaults(config), "the model's config.json")

    @property
    def kv_heads(self) -> int:
        return self.given_kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.given_head_size or self.hidden // self.heads

    @property
    def tied(self) -> bool:
        return bool(self.given_tied)

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The matrices of one layer, as (outputs, inputs)."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "q_proj": (queries, self.hidden),
            "k_proj": (keys, self.hidden),
            "v_proj": (keys, self.hidden),
            "o_proj": (self.hidden, queries),
            "gate_proj": (self.intermediate, self.hidden),
            "up_proj": (self.intermediate, self.hidden),
            "down_proj": (self.hidden, self.intermediate),
        }

    @property
    def layer_parameters(self) -> int:
        return sum(rows * columns for rows, columns in self.projections.values())

    @property
    def embedding_parameters(self) -> int:
        """With those of the output layer."""
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        """Less the norms and biases, which are under a thousandth."""
        return self.layers * self.layer_parameters + self.embedding_parameters
