"""How published checkpoints name and shape a model's tensors, where Shunter's model differs.

They may hold a vision tower beside the text model. And Shunter stacks the experts of each
projection into one matrix, which they store one by one, in three dimensions, or in MXFP4.
"""

import math
import re
from collections.abc import Callable, Mapping

import torch

from shunter.training.model_files import text_name
from shunter.training.shape import Shape

Tensor = torch.Tensor
Shapes = Mapping[str, tuple[int, ...]]
_MIXTRAL_BLOCK, _BLOCK = ".block_sparse_moe.", ".mlp."
_SEPARATE = re.compile(r"(.+\.experts)\.(\d+)\.((?:gate|up|down)_proj|w[123])\.weight")
_FUSED = re.compile(r"(.+\.experts\.(?:gate_up|down)_proj)(_bias|_blocks|_scales)?")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL_PARTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Layout:
    """The map between a checkpoint's tensors and the parameters of Shunter's text model."""

    def __init__(self, stored: Shapes) -> None:
        self._stored = stored
        is_multimodal = any(text_name(name) != name for name in stored)
        self.others = [
            name
            for name in stored
            if name.startswith("mtp.")  # a draft layer for serving, which transformers ignores
            or (is_multimodal and text_name(name) == name and not name.startswith("lm_head."))
        ]
        """The stored tensors that are not trained, such as a vision tower's."""
        others, parts = set(self.others), dict[str, list[tuple[int, str]]]()
        for name in stored:
            if name not in others:
                own, expert = _own_name(name)
                parts.setdefault(own, []).append((expert, name))
        # By name, an expert's gate comes before its up projection, and blocks before their scales.
        self._sources = {own: [name for _, name in sorted(found)] for own, found in parts.items()}
        self._is_transposed = any(name.endswith(".down_proj_bias") for name in stored)
        self.shapes = {name: self._shape(name) for name in self._sources}

    @classmethod
    def for_new_model(cls, shapes: Shapes, shape: Shape) -> "Layout":
        """The layout of the family's published checkpoints, for these parameters."""
        is_mixtral, stored = shape.family.experts == "mixtral", {}
        for name, size in shapes.items():
            name = name.replace(_BLOCK, _MIXTRAL_BLOCK) if is_mixtral else name
            block, is_expert, rest = name.partition(".experts.")
            if not is_expert:
                stored[name] = size
                continue
            parts = (_MIXTRAL_PARTS if is_mixtral else _PARTS)[rest.removesuffix(".weight")]
            names = [f"{block}.experts.{n}.{p}.weight" for n in range(shape.experts) for p in parts]
            stored |= dict.fromkeys(names, (size[0] // len(names), size[1]))
        return cls(stored)

    def read(self, name: str, rows: slice, read: Callable[[str, slice], Tensor]) -> Tensor:
        """Some rows of a parameter. `read` gives a slice of a stored tensor."""
        sources, shape = self._sources[name], self.shapes[name]
        if self._stored[sources[0]] == shape:
            return read(sources[0], rows)
        is_fused = bool(_FUSED.fullmatch(sources[0]))
        count = self._stored[sources[0]][0] if is_fused else len(sources)
        (start, stop, _), height = rows.indices(shape[0]), shape[0] // count
        first = min(start // height, count - 1)
        blocks = [
            self._expert(sources, index, read) if is_fused else read(sources[index], slice(None))
            for index in range(first, max(first + 1, -(-stop // height)))
        ]
        return torch.cat(blocks)[start - first * height : stop - first * height]

    def published(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """A whole parameter as the checkpoint would store it, without quantization."""
        sources = self._sources.get(name, [name])
        if not _FUSED.fullmatch(sources[0]):
            parts = tensor.chunk(len(sources)) if len(sources) > 1 else [tensor]
            return dict(zip(sources, parts, strict=True))
        experts = tensor.unflatten(0, (self._stored[sources[0]][0], -1))
        experts = experts.mT.contiguous() if self._is_transposed and tensor.ndim == 2 else experts
        return {sources[0].removesuffix("_blocks"): experts}

    def _shape(self, name: str) -> tuple[int, ...]:
        sources = self._sources[name]
        stored = self._stored[sources[0]]
        if _SEPARATE.fullmatch(sources[0]):
            return (sum(self._stored[source][0] for source in sources), *stored[1:])
        if not _FUSED.fullmatch(sources[0]) or len(stored) < 2:
            return stored
        experts, rows, *columns = stored
        if sources[0].endswith("_blocks"):
            columns = [2 * math.prod(columns)]
        elif self._is_transposed and columns:
            rows, columns = columns[0], [rows]
        return (experts * rows, *columns)

    def _expert(
        self, sources: list[str], index: int, read: Callable[[str, slice], Tensor]
    ) -> Tensor:
        found, *scales = (read(source, slice(index, index + 1))[0] for source in sources)
        if scales:
            return _from_mxfp4(found, scales[0])
        return found.T if self._is_transposed and found.ndim == 2 else found


def _own_name(stored: str) -> tuple[str, int]:
    """The parameter that a stored tensor belongs to, and its expert's number if it has one."""
    name = text_name(stored).replace(_MIXTRAL_BLOCK, _BLOCK)
    if found := _SEPARATE.fullmatch(name):
        projection = "down_proj" if found[3] in ("down_proj", "w2") else "gate_up_proj"
        return f"{found[1]}.{projection}.weight", int(found[2])
    if found := _FUSED.fullmatch(name):
        return f"{found[1]}.{'bias' if found[2] == '_bias' else 'weight'}", 0
    return name, 0


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Each byte has two values, the first in its low half. 32 share a power of two."""
    values = torch.tensor([*_FP4, *(-value for value in _FP4)])
    codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(2).int()
    return torch.ldexp(values[codes], scales[..., None].int() - 127).flatten(1).bfloat16()
