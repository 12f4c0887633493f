"""What a run needs of memory and disk, by counting the tensors that are alive at its peaks."""

from dataclasses import dataclass
from functools import cached_property

from shunter.api.layout import Engine, Layout
from shunter.api.settings import Settings
from shunter.api.shape import Shape
from shunter.api.tune_settings import CHUNKED_LOSS, TuneSettings

GIB = 2**30
DEFAULT_MAX_LENGTH = 2048
_FP32 = 4
_NF4 = 0.5 + _FP32 / 64  # with a scale for each block of 64
_STORED = 2  # models are published in bf16
# Before any tensor is made: Python with its libraries, and on a GPU the context and NCCL.
_PROCESS, _PROCESS_WITH_CUDA, _CUDA_CONTEXT = 0.45 * GIB, 3 * GIB, 0.75 * GIB
# Of what a pass frees on a CPU, about this much stays in the heap. Measured on SmolLM2-135M.
_HEAP_HOLES = 0.2 * GIB


def max_length(settings: Settings, shape: Shape) -> int:
    return min(settings.max_seq_len or DEFAULT_MAX_LENGTH, shape.positions)


def dtype_of(settings: Settings, accelerated: bool) -> str:
    return settings.dtype or ("bf16" if accelerated else "fp32")


def has_chunked_loss(settings: Settings) -> bool:
    """In Shunter's loop, for which it takes an output layer that is one whole matrix."""
    return settings.tensor == 1 and not settings.apply_lora_to_output


def rows_per_loss_chunk(vocabulary: int, on_gpus: bool) -> int:
    """The most targets that have logits at a time."""
    return max(256, (2**28 if on_gpus else 2**24) // vocabulary)


@dataclass(frozen=True)
class Batch:
    """The largest forward pass of a run."""

    tokens: int
    targets: int
    longest: int


@dataclass(frozen=True)
class Workload:
    """Sizes are in bytes, and for one process unless they say otherwise."""

    shape: Shape
    settings: Settings
    layout: Layout
    batch: Batch | None = None
    """Without it, every example is taken to be as long as it may be, and all of it an answer."""

    @property
    def device(self) -> float:
        return self._peak(self.tokens, self.targets)

    @property
    def floor(self) -> float:
        """What even the shortest examples need."""
        return self._peak(0, 0)

    @property
    def host(self) -> float:
        """For one node."""
        layout, tune = self.layout, self._tune
        if not layout.accelerated:
            return self.device * layout.processes_per_node
        total: float = _PROCESS_WITH_CUDA * layout.processes_per_node
        if self._offloads:
            total += (self._weights + self._gradients + self._optimizer) / layout.nodes
        elif self._pages:
            total += self._optimizer / layout.nodes
        if tune and (layout.processes > 1 or self.settings.method not in ("lora", "dora")):
            # To save the result, the first process gathers the whole model.
            total += self.shape.parameters * self._width
        return total

    @property
    def disk(self) -> float:
        """The data comes on top."""
        download = 0 if self.settings.from_scratch else self.shape.parameters * _STORED
        return download + self.results + self.checkpoints

    @property
    def checkpoints(self) -> float:
        """Those that are kept, and one that is being written."""
        settings = self.settings
        if not settings.saves_checkpoints:
            return 0
        return (settings.keep_last_n_checkpoints + 1) * self.checkpoint

    @property
    def checkpoint(self) -> float:
        in_two_widths = self._trained * self._width if self.layout.engine is Engine.MEGATRON else 0
        return self._trained * self._trained_width + self._optimizer + in_two_widths

    @property
    def results(self) -> float:
        """What the trainer saves, and the exported model."""
        if self.settings.synthetic:
            return 0
        merged_by_torchtune = self.exported if self._tune and self.settings.quantize_base else 0
        return self._trained * self._trained_width + merged_by_torchtune + self.exported

    @property
    def exported(self) -> float:
        return 0 if self.settings.synthetic else self.shape.parameters * self._width

    @property
    def tokens(self) -> int:
        examples = self.settings.batch_size
        if not self._tune:
            examples = min(examples, self._examples_per_process)
        if self.batch:
            return min(self.batch.tokens, examples * min(self.batch.longest, self.length))
        return examples * self.length

    @property
    def targets(self) -> int:
        """The tokens that get logits. Shunter's loop computes none for a prompt."""
        return (
            min(self.batch.targets, self.tokens) if self.batch and not self._tune else self.tokens
        )

    @property
    def replicas(self) -> int:
        return max(1, self.layout.processes // self.settings.model_parts)

    @property
    def dtype(self) -> str:
        return dtype_of(self.settings, self.layout.accelerated)

    @property
    def length(self) -> int:
        return max_length(self.settings, self.shape)

    def _peak(self, tokens: int, targets: int) -> float:
        if self.layout.engine in (Engine.MEGATRON, Engine.TRAINIUM):
            return self._vendors_peak(tokens, targets)
        tune, processes = self._tune, self.layout.processes
        share = 0 if self._offloads else 1 / processes
        gradients = 0 if tune and tune.optimizer_in_bwd else self._gradients * share
        held = (self._weights + (0 if self._pages else self._optimizer)) * share + self._gathered
        at_the_loss = (
            (gradients if self._accumulates else 0)
            + self._kept_for_backward * tokens
            + max(self._loss(targets), self._recomputed * tokens)
        )
        # AdamW makes a temporary the size of the weights, unless it is fused.
        unfused = (
            tune
            and self.layout.on_gpus
            and not tune.fused
            and "torch.optim" in tune.optimizer_class
        )
        after_backward = gradients + max(self._last_gradient, gradients if unfused else 0)
        on_a_cpu = _PROCESS + min(at_the_loss, _HEAP_HOLES)
        overhead = _CUDA_CONTEXT if self.layout.on_gpus else on_a_cpu
        return overhead + held + max(at_the_loss, after_backward) + self._scratch

    def _vendors_peak(self, tokens: int, targets: int) -> float:
        """Each replica holds its part of the weights and of the fp32 gradients whole. Only the
        optimizer's state, with its fp32 copy of the weights, is spread over the replicas.
        """
        parameters, parts = self.shape.parameters, self.settings.model_parts
        held = parameters * (self._width + _FP32) / parts
        held += parameters * 3 * _FP32 / (parts * self.replicas)
        passing = max(self._logits * targets, self._recomputed * tokens)
        overhead = _CUDA_CONTEXT if self.layout.accelerated else _PROCESS
        return overhead + held + self._kept_for_backward * tokens + passing

    @cached_property
    def _tune(self) -> TuneSettings | None:
        return self.settings if isinstance(self.settings, TuneSettings) else None

    @property
    def _offloads(self) -> bool:
        """Only the distributed recipes read the setting."""
        wanted = bool(self._tune and self._tune.fsdp_cpu_offload)
        return wanted and self.layout.on_gpus and self.layout.processes > 1

    @property
    def _pages(self) -> bool:
        """A paged optimizer's state moves to the host when the device is full."""
        return bool(self._tune and "Paged" in self._tune.optimizer_class)

    @property
    def _width(self) -> int:
        return _FP32 if self.dtype == "fp32" else 2

    @property
    def _trained_width(self) -> int:
        return self._width if self._tune else _FP32

    @property
    def _examples_per_process(self) -> int:
        return -(-self.settings.global_batch_size // self.replicas)

    @property
    def _accumulates(self) -> bool:
        if self._tune:
            return self._tune.gradient_accumulation_steps > 1
        return self._examples_per_process > self.settings.batch_size

    @cached_property
    def _adapted(self) -> list[tuple[int, int]]:
        modules = self.settings.lora_modules if self.settings.uses_lora else []
        return [size for name, size in self.shape.projections.items() if name in modules]

    @property
    def _trained(self) -> int:
        if not self.settings.uses_lora:
            return self.shape.parameters
        return self.shape.layers * self.settings.lora_rank * sum(map(sum, self._adapted))

    @property
    def _layer_width(self) -> float:
        return _NF4 if self.settings.quantize_base else self._width

    @property
    def _weights(self) -> float:
        """Like the gradients and the optimizer's state, over all processes."""
        shape, trained = self.shape, self._trained * self._trained_width
        if not self.settings.uses_lora:
            return trained
        layers = shape.layers * shape.layer_parameters * self._layer_width
        return trained + layers + shape.embedding_parameters * self._width

    @property
    def _gradients(self) -> float:
        return self._trained * self._trained_width

    @property
    def _optimizer(self) -> float:
        """Two moments for each trained parameter."""
        name = self._tune.optimizer_class if self._tune else ""
        width = 1 if "8bit" in name else _FP32 if "bitsandbytes" in name else self._trained_width
        return 2 * self._trained * width

    @property
    def _is_sharded(self) -> bool:
        return self.replicas > 1 or self._trained_width != self._width

    @property
    def _gathered(self) -> float:
        """FSDP holds the embeddings whole, and one layer while the next arrives in a buffer."""
        layers = 3 * self.shape.layer_parameters * self._layer_width
        whole = layers + self.shape.embedding_parameters * self._width
        return whole / self.settings.tensor if self._is_sharded else 0

    @property
    def _last_gradient(self) -> float:
        """The embeddings' gradient comes last: whole, and once more to be summed or scattered."""
        if self.settings.uses_lora:
            return 0
        copies = self._width + (self._trained_width if self._is_sharded else 0)
        return self.shape.embedding_parameters * copies / self.settings.tensor

    @property
    def _scratch(self) -> float:
        """NF4 unpacks one matrix at a time. DoRA passes an identity matrix through its adapter."""
        shape, settings = self.shape, self.settings
        largest = shape.hidden * shape.intermediate
        identity = max((columns for _, columns in self._adapted), default=0) ** 2
        unpacked = largest if settings.quantize_base else 0
        return self._width * (unpacked + (identity + 2 * largest if settings.use_dora else 0))

    @property
    def _kept_for_backward(self) -> float:
        """Like the sizes below, for each token. A stage has its share of the layers, but as many
        micro-batches in flight as there are stages.
        """
        if self._tune and self._tune.enable_activation_offloading:
            return 0
        if self.settings.enable_activation_checkpointing:
            return self.shape.layers * self.shape.hidden * self._width
        return self.shape.layers * self._layer_activations

    @property
    def _recomputed(self) -> float:
        """One layer's activations again, and their gradients."""
        return 2 * self._layer_activations if self.settings.enable_activation_checkpointing else 0

    @property
    def _layer_activations(self) -> float:
        shape, settings, width = self.shape, self.settings, self._width
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        adapter = (
            sum(columns for _, columns in self._adapted) * width if settings.lora_dropout else 0
        )
        adapter *= 2  # dropout's result and its mask
        adapter += sum(rows for rows, _ in self._adapted) * 2 * width if settings.use_dora else 0
        if self.layout.engine is Engine.MEGATRON:
            # Its kernels are fused, so little is kept but the inputs of products and norms.
            attention = (queries + keys) * (3 if shape.family == "qwen3" else 2)
            return width * (
                4 * shape.hidden + (attention + 3 * shape.intermediate) / settings.tensor
            )
        if self._tune and self._tune.compile:
            # Only what enters or leaves a matrix product survives fusion.
            return adapter + width * (4 * shape.hidden + 4 * queries + 3 * shape.intermediate)
        # A norm keeps its input in fp32 and, if its scale is trained, its unscaled result.
        norm = _FP32 + (0 if settings.uses_lora else width)
        norms = 2 * shape.hidden * (norm + width)
        norms += (queries + keys) * norm if shape.family in ("qwen3", "olmo2") else 0
        # Query, key, value, the result and its reshaped copy. torchtune repeats keys per head.
        attention = 5 * queries if self._tune else 3 * queries + 2 * keys
        # The loop computes SwiGLU's activation again.
        is_lean = self.layout.engine is Engine.LOOP and shape.family not in ("gemma", "phi3")
        feed_forward = (3 if is_lean and not settings.compile else 4) * shape.intermediate
        return adapter + norms + width * (attention + feed_forward) / settings.tensor

    def _loss(self, targets: int) -> float:
        shape = self.shape
        if self.layout.engine is not Engine.LOOP or not has_chunked_loss(self.settings):
            return self._logits * targets
        rows = min(targets, rows_per_loss_chunk(shape.vocabulary, self.layout.on_gpus))
        # If the output layer is trained: the sum of its gradients, and one chunk's.
        trained = shape.hidden if targets and not self.settings.uses_lora else 0
        return shape.vocabulary * (self._width + _FP32) * (rows + trained)

    @property
    def _logits(self) -> float:
        tune, vocabulary = self._tune, self.shape.vocabulary / self.settings.tensor
        if self.layout.engine is Engine.MEGATRON:
            return vocabulary * (self._width + _FP32)  # its loss works in place
        if not tune or tune.loss_class != CHUNKED_LOSS:
            return vocabulary * 3 * _FP32  # log-probabilities, and two gradients
        if tune.compile:
            return vocabulary * 2 * self._width  # logits, and their gradient
        return vocabulary * (self._width + _FP32)
