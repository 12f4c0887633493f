"""Computes a run's throughput and MFU, for summary.json."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shunter.training.memory import Workload

# Peak dense bf16 TFLOPS, by part of the device's name. The first match wins.
_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
_TFLOPS |= {"B200": 2250, "A100": 312, "A10G": 70, "L40S": 362, "L4": 121}
_WARM_UP_SHARE, _MAX_WARM_UP_STEPS = 0.2, 10


def speed_figures(
    steps: Sequence[Mapping[str, Any]], workload: Workload, peak_tflops: float | None
) -> dict[str, Any]:
    """Return throughput and MFU from lines of metrics.jsonl, skipping the warm-up steps."""
    if not steps or "tokens" not in steps[0]:  # torchtune reports no token count
        return {}
    skipped = min(int(np.ceil(len(steps) * _WARM_UP_SHARE)), _MAX_WARM_UP_STEPS, len(steps) - 1)
    seconds = [step["seconds"] for step in steps[skipped:]]
    tokens = sum(step["tokens"] for step in steps[skipped:])
    throughput = tokens / sum(seconds)
    per_device = throughput / workload.topology.processes
    length = tokens / sum(step["examples"] for step in steps[skipped:])
    tflops = per_device * _flops_per_token(workload, length) / 1e12
    peak = workload.settings.device_tflops or peak_tflops or _gpu_peak_tflops(workload)
    return {
        "tokens_per_second": round(throughput, 1),
        "tokens_per_second_per_device": round(per_device, 1),
        "mfu": tflops / peak if peak and not workload.settings.uses_lora else None,
        "step_seconds": {f"p{n}": round(float(np.percentile(seconds, n)), 4) for n in (50, 90, 99)},
    }


def _flops_per_token(workload: Workload, length: float) -> float:
    """Count FLOPs as the PaLM paper does, ignoring recomputation and the causal mask."""
    shape = workload.shape
    weights = shape.layers * shape.layer_parameters + shape.vocabulary * shape.hidden
    return 6 * weights + 12 * shape.layers * shape.heads * shape.head_size * length


def _gpu_peak_tflops(workload: Workload) -> float | None:
    import torch  # takes seconds, and the rest of this module does not need it

    on_cuda = workload.topology.on_gpus and torch.cuda.is_available()
    name = torch.cuda.get_device_name() if on_cuda else ""
    peak = next((value for part, value in _TFLOPS.items() if re.search(rf"\b{part}\b", name)), None)
    return peak and peak * (2 if workload.settings.dtype == "fp8" else 1)
