"""What `TrainerClient` takes. Fields are in the order that Kubeflow's SDK has them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from shunter.api.errors import Unsupported
from shunter.client.results import Runtime


@dataclass(kw_only=True)
class KubernetesBackendConfig:
    namespace: str | None = None
    config_file: str | None = None
    context: str | None = None
    client_configuration: Any = None


@dataclass(kw_only=True)
class LocalProcessBackendConfig:
    cleanup_venv: bool = True
    """Has no effect: a run uses the current environment, and extra packages go with the run."""


@dataclass
class CustomTrainer:
    """A Python function to run on every node. It must hold its own imports."""

    func: Callable[..., object]
    func_args: dict[str, Any] | None = None
    image: str | None = None
    packages_to_install: list[str] | None = None
    pip_index_urls: list[str] = field(default_factory=list, repr=False)
    """If empty, pip uses the index that it is configured with."""
    num_nodes: int | None = None
    resources_per_node: dict[str, Any] | None = None
    env: dict[str, str] | None = None


@dataclass
class CustomTrainerContainer:
    image: str
    num_nodes: int | None = None
    resources_per_node: dict[str, Any] | None = None
    env: dict[str, str] | None = None


class Loss(Enum):
    CEWithChunkedOutputLoss = "torchtune.modules.loss.CEWithChunkedOutputLoss"


class DataType(Enum):
    BF16 = "bf16"
    FP32 = "fp32"


class DataFormat(Enum):
    JSON = "json"
    CSV = "csv"
    PARQUET = "parquet"
    ARROW = "arrow"
    TEXT = "text"
    XML = "xml"


@dataclass
class TorchTuneInstructDataset:
    source: DataFormat | None = None
    split: str | None = None
    train_on_input: bool | None = None
    new_system_prompt: str | None = None
    column_map: dict[str, str] | None = None


@dataclass
class LoraConfig:
    apply_lora_to_mlp: bool | None = None
    apply_lora_to_output: bool | None = None
    lora_attn_modules: list[str] = field(
        default_factory=lambda: ["q_proj", "v_proj", "output_proj"]
    )
    lora_rank: int | None = None
    lora_alpha: int | None = None
    lora_dropout: float | None = None
    quantize_base: bool | None = None
    use_dora: bool | None = None


@dataclass
class TorchTuneConfig:
    dtype: DataType | None = None
    batch_size: int | None = None
    epochs: int | None = None
    loss: Loss | None = None
    num_nodes: int | None = None
    peft_config: LoraConfig | None = None
    dataset_preprocess_config: TorchTuneInstructDataset | None = None
    resources_per_node: dict[str, Any] | None = None


@dataclass
class BuiltinTrainer:
    """Settings for the runtime's own trainer."""

    config: TorchTuneConfig


@dataclass
class BaseInitializer:
    storage_uri: str
    ignore_patterns: list[str] | None = None


class FileInitializer(BaseInitializer):
    """A `file://` address: on this machine in a local run, and on a mounted volume in a cluster."""


@dataclass
class _HuggingFaceInitializer(BaseInitializer):
    access_token: str | None = field(default=None, repr=False)


class HuggingFaceDatasetInitializer(_HuggingFaceInitializer):
    pass


class HuggingFaceModelInitializer(_HuggingFaceInitializer):
    pass


@dataclass
class _S3Initializer(BaseInitializer):
    endpoint: str | None = None
    access_key_id: str | None = field(default=None, repr=False)
    secret_access_key: str | None = field(default=None, repr=False)
    region: str | None = None
    role_arn: str | None = None


class S3DatasetInitializer(_S3Initializer):
    pass


class S3ModelInitializer(_S3Initializer):
    pass


@dataclass
class DataCacheInitializer:
    """Here so that a script that uses it is told that `cache://` is not supported."""

    storage_uri: str
    metadata_loc: str
    num_data_nodes: int
    head_cpu: str | None = None
    head_mem: str | None = None
    worker_cpu: str | None = None
    worker_mem: str | None = None
    iam_role: str | None = None

    def __post_init__(self) -> None:
        raise Unsupported("DataCacheInitializer", "cache:// is not supported; use hf:// or s3://")


@dataclass
class Initializer:
    dataset: BaseInitializer | None = None
    model: BaseInitializer | None = None


Trainer = CustomTrainer | CustomTrainerContainer | BuiltinTrainer


@dataclass
class TrainJobTemplate:
    """Use it as `client.train(**template)`."""

    trainer: Trainer
    runtime: str | Runtime | None = None
    initializer: Initializer | None = None

    def keys(self) -> list[str]:
        return list(vars(self))

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]
