"""Completes the bare `tune run` that Kubeflow's SDK sends, for Kubeflow's torchtune runtimes."""

from collections.abc import Sequence

from shunter.api.errors import InvalidInput, Unsupported
from shunter.api.names import MASTER_PORT
from shunter.planning.draft import StepDraft
from shunter.planning.resources import gpu_count

TUNE_RUN = ["tune", "run"]
_MODELS = ("llama3_2/1B", "llama3_2/3B", "llama3_3/70B", "qwen2_5/1.5B")
_KEPT = ("output_dir=", "tokenizer.path=", "tokenizer.merges_file=", "checkpointer.checkpoint_dir=")


def split_config_word(command: Sequence[str]) -> list[str]:
    """Early runtimes have `--config NAME` as one word, which `tune` does not understand."""
    return [
        part
        for word in command
        for part in (word.split(maxsplit=1) if word.startswith("--config ") else [word])
    ]


def tune_command(
    step: StepDraft, runtime_name: str, args: Sequence[str], processes: str, master: str
) -> list[str]:
    model, method = _model(runtime_name), _method(args)
    nodes, gpus = step.pods_per_job, gpu_count(step.main)
    single = nodes == 1 and (processes == "1" or gpus == 1)
    _refuse_impossible(model, method, args, nodes, single)
    family = "full" if method == "full" else "lora"
    recipe = f"{family}_finetune_{'single_device' if single else 'distributed'}"
    shape = "_single_device" if single else "_multinode" if nodes > 1 else ""
    endpoint = [] if single else [f"--rdzv_endpoint={master}:{MASTER_PORT}"]
    kept = [word for word in step.main.get("command", []) if word.startswith(_KEPT)]
    return [*TUNE_RUN, *endpoint, recipe, "--config", f"{model}_{method}{shape}", *kept]


def _model(runtime_name: str) -> str:
    parts = runtime_name.split("-")
    model = f"{parts[1].replace('.', '_')}/{parts[2].upper()}" if len(parts) == 3 else ""
    if model not in _MODELS:
        raise Unsupported(
            "spec.runtimeRef.name",
            f"`tune run` takes its model from this name, and knows {', '.join(_MODELS)}; "
            "name the runtime like torchtune-llama3.2-1b",
        )
    return model


def _method(args: Sequence[str]) -> str:
    lowered = [arg.lower() for arg in args]
    if "model.quantize_base=true" in lowered and "model.use_dora=true" not in lowered:
        return "qlora"
    return "lora" if any("model.lora_attn_modules" in arg for arg in args) else "full"


def _refuse_impossible(
    model: str, method: str, args: Sequence[str], nodes: int, single: bool
) -> None:
    field = "spec.trainer.args"
    if fixed := next((arg.partition("=")[0] for arg in args if arg.startswith(_KEPT)), None):
        raise InvalidInput(field, f"{fixed} belongs to the runtime; remove it")
    if nodes > 1 and (model, method) != ("llama3_3/70B", "full"):
        problem = f"torchtune has no multi-node {method} recipe for {model}"
        raise Unsupported("spec.trainer.numNodes", f"{problem}; use 1")
    if method == "qlora" and model.startswith("qwen"):
        raise Unsupported(field, f"torchtune has no QLoRA for {model}; remove model.quantize_base")
    if method == "qlora" and model.startswith("llama3_2") and not single:
        raise Unsupported(field, f"QLoRA on {model} runs on one device; ask for one GPU")
