"""A decoder's sizes, as its config.json gives them."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from shunter.api.base import parse
from shunter.training.families import FAMILIES, ModelFamily, with_defaults
from shunter.training.settings import Positive

_Count = Annotated[int, Field(ge=0, le=2**31 - 1)]
Sizes = dict[str, tuple[int, int]]
"""Matrices by name, as (outputs, inputs)."""


class Matrix(NamedTuple):
    """A matrix of the decoder's layers, and how often the model has it."""

    name: str
    rows: int
    columns: int
    layers: int
    experts: int = 0
    """The number of copies in a layer, if it is an expert's."""

    @property
    def copies(self) -> int:
        return self.layers * (self.experts or 1)

    @property
    def size(self) -> int:
        return self.rows * self.columns


class Shape(BaseModel):
    """A model's family and sizes."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    model_type: str
    layers: Positive = Field(alias="num_hidden_layers")
    hidden: Positive = Field(alias="hidden_size")
    heads: Positive = Field(alias="num_attention_heads")
    given_kv_heads: Positive | None = Field(None, alias="num_key_value_heads")
    given_head_size: Positive | None = Field(None, alias="head_dim")
    intermediate: Positive = Field(
        validation_alias=AliasChoices("intermediate_size", "moe_intermediate_size")
    )
    vocabulary: Positive = Field(alias="vocab_size")
    positions: Positive = Field(alias="max_position_embeddings")
    given_tied: bool | None = Field(None, alias="tie_word_embeddings")

    num_experts: _Count | None = Field(
        None, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: _Count | None = None
    moe_intermediate_size: _Count | None = None
    shared_expert_intermediate_size: _Count | None = None
    decoder_sparse_step: Positive = 1
    mlp_only_layers: tuple[int, ...] | None = None

    layer_types: tuple[str, ...] | None = None
    full_attention_interval: Positive = 1
    linear_num_key_heads: _Count = 0
    linear_num_value_heads: _Count = 0
    linear_key_head_dim: _Count = 0
    linear_value_head_dim: _Count = 0

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Shape":
        return parse(cls, with_defaults(config), "the model's config.json")

    @property
    def family(self) -> ModelFamily:
        return FAMILIES[self.model_type]

    @property
    def kv_heads(self) -> int:
        return self.given_kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.given_head_size or self.hidden // self.heads

    @property
    def queries(self) -> int:
        return self.heads * self.head_size

    @property
    def keys(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def tied(self) -> bool:
        return bool(self.given_tied)

    @property
    def experts(self) -> int:
        """The experts of a layer, or 0 for a dense model."""
        return (self.num_experts or 0) if self.family.experts else 0

    @property
    def experts_per_token(self) -> int:
        return (self.num_experts_per_tok or 0) if self.experts else 0

    @property
    def expert_intermediate(self) -> int:
        return self.moe_intermediate_size or self.intermediate

    @property
    def expert_layers(self) -> int:
        sparse = range(self.decoder_sparse_step - 1, self.layers, self.decoder_sparse_step)
        dense = sum(layer in sparse for layer in set(self.mlp_only_layers or ()))
        return len(sparse) - dense if self.experts else 0

    @property
    def attention_layers(self) -> int:
        """The layers with softmax attention. The others have linear attention."""
        if not self.family.linear_attention:
            return self.layers
        if self.layer_types:
            return self.layers - self.layer_types.count("linear_attention")
        return self.layers // self.full_attention_interval

    @property
    def linear_keys(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def linear_values(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def projections(self) -> Sizes:
        """The matrices of a Llama's layer with these sizes."""
        return self._attention | self._mlp(self.intermediate)

    @cached_property
    def matrices(self) -> list[Matrix]:
        """The matrices of all layers, as the family's modules hold them."""
        return [
            Matrix(name, *size, layers, experts)
            for sizes, layers, experts in self._parts()
            for name, size in sizes.items()
            if layers and all(size)
        ]

    @property
    def layer_parameters(self) -> int:
        """The parameters of a layer, on average."""
        return sum(matrix.size * matrix.copies for matrix in self.matrices) // self.layers

    @property
    def expert_parameters(self) -> int:
        """Of those, the experts'."""
        return sum(m.size * m.copies for m in self.matrices if m.experts) // self.layers

    @property
    def embedding_parameters(self) -> int:
        """The parameters of the embeddings and the output layer."""
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        """The parameter count, without norms and biases, which are under a thousandth of it."""
        return self.layers * self.layer_parameters + self.embedding_parameters

    @property
    def active_layer_parameters(self) -> int:
        """The parameters of a layer that one token passes through."""
        return sum(matrix.size * self.uses(matrix) for matrix in self.matrices) // self.layers

    @property
    def active_parameters(self) -> int:
        return self.layers * self.active_layer_parameters + self.embedding_parameters

    def uses(self, matrix: Matrix) -> int:
        """How many of a matrix's copies one token passes through."""
        return matrix.layers * (self.experts_per_token if matrix.experts else 1)

    @property
    def _attention(self) -> Sizes:
        return {
            "q_proj": (self.queries * (1 + self.family.linear_attention), self.hidden),
            "k_proj": (self.keys, self.hidden),
            "v_proj": (self.keys, self.hidden),
            "o_proj": (self.hidden, self.queries),
        }

    def _mlp(self, size: int, fused: bool = False) -> Sizes:
        widening = {"gate_up_proj": 2 * size} if fused else {"gate_proj": size, "up_proj": size}
        sizes = {name: (rows, self.hidden) for name, rows in widening.items()}
        return sizes | {"down_proj": (self.hidden, size)}

    def _parts(self) -> Iterator[tuple[Sizes, int, int]]:
        """Each kind of module's matrices, with its numbers of layers and of experts."""
        hidden, attention, sparse = self.hidden, self._attention, self.expert_layers
        if is_fused := "qkv_proj" in self.family.lora_targets:
            fused = (self.queries + 2 * self.keys, hidden)
            attention = {"qkv_proj": fused, "o_proj": attention["o_proj"]}
        yield attention, self.attention_layers, 0
        linear_attention = {
            "in_proj_qkv": (2 * self.linear_keys + self.linear_values, hidden),
            "in_proj_z": (self.linear_values, hidden),
            **dict.fromkeys(("in_proj_a", "in_proj_b"), (self.linear_num_value_heads, hidden)),
            "out_proj": (hidden, self.linear_values),
        }
        yield linear_attention, self.layers - self.attention_layers, 0
        yield self._mlp(self.intermediate, is_fused), self.layers - sparse, 0
        yield self._mlp(self.expert_intermediate, fused=True), sparse, self.experts
        yield {"router": (self.experts, hidden)}, sparse, 0
        if shared := self.shared_expert_intermediate_size:
            yield self._mlp(shared) | {"shared_expert_gate": (1, hidden)}, sparse, 0
