"""Completes `tune run`: for the bare one that Kubeflow's SDK sends, and for Shunter's runtimes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shunter.api.errors import InvalidInput, Unsupported
from shunter.api.names import DATASET_PATH, MASTER_PORT, TUNE_COMPONENTS
from shunter.planning.tune_configs import CONFIGS, MODELS, config_for
from shunter.planning.tune_overrides import (
    FIELD,
    canonical,
    check_keys,
    checked,
    in_torchtunes_terms,
)
from shunter.training.settings import split_entries
from shunter.training.topology import Topology

TUNE_RUN = ["tune", "run"]
WORKER = "shunter-tune-worker"
_ON_A_CPU = {
    "device": "cpu",
    "dtype": "fp32",
    "optimizer._component_": "torch.optim.AdamW",  # the paged ones need CUDA
    "compile": "False",
    "fsdp_cpu_offload": "False",
}
_PATHS = ("output_dir", "tokenizer.path", "tokenizer.merges_file", "checkpointer.checkpoint_dir")
_CONFIG = re.compile(r"(\w+/[\d.]+B)_\w+")


@dataclass(frozen=True)
class TuneRun:
    command: list[str]
    args: list[str]
    settings: list[str] | None = None
    """All that `prepare` needs to know, the config's own defaults included."""


def split_config_word(command: Sequence[str]) -> list[str]:
    """Early runtimes have `--config NAME` as one word, which `tune` does not understand."""
    return [
        part
        for word in command
        for part in (word.split(maxsplit=1) if word.startswith("--config ") else [word])
    ]


def reads_prepared_data(command: Sequence[str]) -> bool:
    """Whether this is the command of one of Shunter's torchtune runtimes."""
    ours = f"dataset._component_={TUNE_COMPONENTS}."
    return command[:2] == TUNE_RUN and any(word.startswith(ours) for word in command)


def _as_words(values: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


@dataclass(frozen=True)
class TuneLaunch:
    runtime_name: str
    command: Sequence[str]
    """The runtime's."""
    args: Sequence[str]
    topology: Topology
    single: bool
    master: str

    def on_shunters_runtime(self) -> TuneRun:
        fixed: dict[str, str] = {}
        preferred: dict[str, str] = {}
        for key, value in _entries(self.command).items():
            owned = key in _PATHS or key.startswith(("dataset.", "checkpointer."))
            (fixed if owned or TUNE_COMPONENTS in value else preferred)[key] = value
        asked = canonical(split_entries(self.args, FIELD))
        check_keys(asked)
        given = canonical(preferred) | asked
        method = checked(given).method
        config = self._config(method)
        if not self.topology.on_gpus:
            fixed |= _ON_A_CPU
        if method != "full":
            # Only torchtune knows its 4-bit weights. Otherwise the exporter merges, on a CPU.
            fixed["save_adapter_weights_only"] = str(not method.startswith("q"))
        defaults = CONFIGS.get(config, {}) | ({} if self.topology.on_gpus else _ON_A_CPU)
        processes = 1 if self.single else self.topology.processes
        overrides = in_torchtunes_terms(given, defaults, processes)
        data = {key: value for key, value in given.items() if key.startswith("dataset")}
        # Only PyTorch's own optimizers take the config's `fused`.
        foreign = not given.get("optimizer._component_", "torch.optim.").startswith("torch.optim.")
        removed = ["~optimizer.fused"] if foreign and "optimizer.fused" in defaults else []
        return TuneRun(
            [*self._start(method, config), *_as_words(fixed), *removed],
            _as_words(overrides),
            _as_words(defaults | data | overrides),
        )

    def on_kubeflows_runtime(self, has_dataset: bool) -> TuneRun:
        asked = _entries(self.args)
        if path := next((key for key in _PATHS if key in asked), None):
            raise InvalidInput(FIELD, f"{path} belongs to the runtime; remove it")
        lora = {key: value for key, value in asked.items() if key.startswith("model.")}
        method = checked(lora | {key: asked[key] for key in asked.keys() & {"epochs"}}).method
        kept = {key: value for key, value in _entries(self.command).items() if key in _PATHS}
        # Left alone, each config downloads Alpaca and trains on that.
        if has_dataset and "dataset.source" not in asked:
            kept["dataset.source"] = DATASET_PATH
        elif has_dataset and not asked.keys() & {"dataset.data_dir", "dataset.data_files"}:
            kept["dataset.data_dir"] = DATASET_PATH
        return TuneRun([*self._start(method, self._config(method)), *_as_words(kept)], [*self.args])

    def _start(self, method: str, config: str) -> list[str]:
        family = "full" if method == "full" else "lora"
        recipe = f"{family}_finetune_{'single_device' if self.single else 'distributed'}"
        endpoint = [] if self.single else [f"--rdzv_endpoint={self.master}:{MASTER_PORT}"]
        return [*TUNE_RUN, *endpoint, recipe, "--config", config]

    def _config(self, method: str) -> str:
        return config_for(self._model(), method, self.topology.nodes, self.single)

    def _model(self) -> str:
        if found := next(filter(None, map(_CONFIG.fullmatch, self.command)), None):
            return found[1]
        parts = self.runtime_name.split("-")
        model = f"{parts[1].replace('.', '_')}/{parts[2].upper()}" if len(parts) == 3 else ""
        if model not in MODELS:
            raise Unsupported(
                "spec.runtimeRef.name",
                "`tune run` needs to know the model; give the runtime's command a config such as "
                "--config llama3_2/1B_full, or name the runtime like torchtune-llama3.2-1b",
            )
        return model


def _entries(words: Sequence[str]) -> dict[str, str]:
    return split_entries((word for word in words if "=" in word and word[0] not in "-~"), FIELD)
