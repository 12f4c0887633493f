"""A BuiltinTrainer's settings as `key=value` words, spelled as Kubeflow's SDK spells them."""

from enum import Enum

from shunter.api.names import DATASET_PATH
from shunter.api.uris import HubUri, parse_uri
from shunter.client.inputs import Initializer, TorchTuneConfig


def setting_words(config: TorchTuneConfig, initializer: Initializer | None) -> list[str]:
    values = {key: vars(config)[key] for key in ("dtype", "batch_size", "epochs", "loss")}
    if initializer and initializer.dataset:
        address = parse_uri(initializer.dataset.storage_uri, "initializer.dataset.storage_uri")
        if isinstance(address, HubUri):
            key = "dataset.data_files" if "." in address.path else "dataset.data_dir"
            values[key] = f"{DATASET_PATH}/{address.path or '.'}"
    if config.peft_config:
        lora = dict(vars(config.peft_config))
        lora["lora_attn_modules"] = f"[{','.join(lora.pop('lora_attn_modules'))}]"
        values |= {f"model.{key}": value for key, value in lora.items()}
    if config.dataset_preprocess_config:
        values["dataset"] = "torchtune.datasets.instruct_dataset"
        values |= {f"dataset.{k}": v for k, v in vars(config.dataset_preprocess_config).items()}
    return [
        f"{key}={value.value if isinstance(value, Enum) else value}".replace("$", "$$")
        for key, value in values.items()
        if value is not None
    ]
