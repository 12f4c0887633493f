"""What `TrainerClient` returns."""

from dataclasses import dataclass
from datetime import datetime
from enum import Enum

UNKNOWN = "Unknown"


class RuntimeKind(Enum):
    CLUSTER_TRAINING_RUNTIME = "ClusterTrainingRuntime"
    TRAINING_RUNTIME = "TrainingRuntime"


class TrainerType(Enum):
    CUSTOM_TRAINER = "CustomTrainer"
    BUILTIN_TRAINER = "BuiltinTrainer"


@dataclass
class RuntimeTrainer:
    trainer_type: TrainerType
    framework: str
    image: str
    num_nodes: int = 1
    device: str = UNKNOWN
    device_count: str = UNKNOWN


@dataclass
class Runtime:
    """To choose a runtime, the name is enough."""

    name: str
    trainer: RuntimeTrainer | None = None
    kind: RuntimeKind | None = None
    pretrained_model: str | None = None


@dataclass
class Step:
    name: str
    status: str | None
    pod_name: str
    device: str = UNKNOWN
    device_count: str = UNKNOWN


@dataclass
class TrainJob:
    name: str
    runtime: Runtime
    steps: list[Step]
    num_nodes: int
    creation_timestamp: datetime
    status: str = UNKNOWN
    """Created, Running, Complete or Failed, as in Kubeflow. The fields below are Shunter's."""
    phase: str | None = None
    reason: str | None = None
    message: str | None = None
    results: str | None = None
    """Where the results are: a folder on this machine, or a place on a claim."""


@dataclass
class Event:
    involved_object_kind: str
    involved_object_name: str
    message: str
    reason: str
    event_time: datetime
