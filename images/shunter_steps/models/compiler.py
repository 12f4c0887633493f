"""`torch.compile` for a run: whole graphs for all lengths, and a cache for the next attempt."""

import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch

from shunter_steps.core.step import StepError, is_out_of_memory, log

Function = TypeVar("Function", bound=Callable[..., Any])
CPU_BACKEND = "aot_eager"  # Inductor would need a C++ compiler, and gains little on a CPU
_MOST_GRAPHS = 64  # PyTorch's 8 are too few for a model with several kinds of layer
_MOST_WORKERS = 4


class Compiler:
    """Compiles a model's layers and its loss. On a CPU it only traces them."""

    def __init__(self, device: torch.device, is_required: bool) -> None:
        from torch._dynamo.utils import counters  # takes a second
        from torch._functorch import config as autograd_config
        from torch._inductor import config as inductor_config

        torch.compiler.reset()
        torch._dynamo.config.recompile_limit = _MOST_GRAPHS
        torch._dynamo.config.skip_fsdp_guards = False  # or unlike layers could share a graph
        autograd_config.force_non_lazy_backward_lowering = True  # so that only `forward` can fail
        # This fusion of a norm's two gradients compiles the layer anew at three token counts.
        inductor_config.triton.mix_order_reduction = False
        # Each is a process, and every rank would start one for each core of the machine.
        inductor_config.compile_threads = min(inductor_config.compile_threads or 1, _MOST_WORKERS)
        self.works, self._is_required = True, is_required
        self._backend = "inductor" if device.type == "cuda" else CPU_BACKEND
        self._functions: dict[Callable[..., Any], Any] = {}
        self._counters, self._earlier_graphs = counters, counters["stats"]["unique_graphs"]
        self._cache: Path | None = None
        self._saved_graphs = 0

    @property
    def graphs(self) -> int:
        return self._counters["stats"]["unique_graphs"] - self._earlier_graphs

    def compiled(self, function: Function) -> Function:
        if function not in self._functions:
            self._functions[function] = torch.compile(
                function, backend=self._backend, fullgraph=True
            )
        found: Function = self._functions[function]
        return found

    @contextmanager
    def falling_back(self) -> Iterator[None]:
        """If compilation fails, leave the block and stop compiling. Nothing has run by then."""
        errors = torch._dynamo.exc
        try:
            yield
        except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
            if is_out_of_memory(error):  # the compiler will work beside a smaller pass
                raise
            # PyTorch 2.11 leaves a failed checkpoint's hooks active for as long as its frame lives.
            traceback.clear_frames(error.__traceback__)
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            if self._is_required:
                log.error("%s", error)
                raise StepError(f"torch.compile failed ({cause}); remove compile=true") from error
            log.warning("Warning: torch.compile failed, so training will be slower: %s", cause)
            self.works = False

    def load_cache(self, directory: Path) -> None:
        """Reuse what earlier attempts compiled. PyTorch ignores entries for another set-up."""
        self._cache, files = directory, sorted(directory.glob("*.bin"))
        if list(filter(None, (torch.compiler.load_cache_artifacts(f.read_bytes()) for f in files))):
            log.info("Loaded the compiler's cache")

    def save_cache(self) -> None:
        """Write the cache if it has grown. Training does not depend on that."""
        if not self._cache or self._saved_graphs == self.graphs:
            return
        self._saved_graphs = self.graphs
        if saved := torch.compiler.save_cache_artifacts():
            # Each save keeps its file, as PyTorch loads from one only what was new in it.
            content, keys = saved[0], sorted(chain(*saved[1].artifacts.values()))
            draft = self._cache / f"{zlib.crc32(repr(keys).encode()):08x}.partial"
            with suppress(OSError):
                self._cache.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(content)
                draft.replace(draft.with_suffix(".bin"))


def varying(tensor: torch.Tensor, dimension: int = 0) -> torch.Tensor:
    """Mark a size as dynamic, so that the first graph already serves all its values."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor
