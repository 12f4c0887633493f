"""Names that Kubeflow Trainer, JobSet, Kubernetes and Shunter's own parts agree on."""

from enum import StrEnum
from typing import Final

GROUP: Final = "trainer.kubeflow.org"
API_VERSION: Final = "trainer.kubeflow.org/v1alpha1"
CONTROLLER: Final = "trainer.kubeflow.org/trainjob-controller"

ANCESTOR_LABEL = f"{GROUP}/trainjob-ancestor-step"
FRAMEWORK_LABEL = f"{GROUP}/framework"
JOBSET_PREFIX = "jobset.sigs.k8s.io/"
JOBSET_NAME_LABEL = f"{JOBSET_PREFIX}jobset-name"
JOBSET_UID_LABEL = f"{JOBSET_PREFIX}jobset-uid"
STEP_LABEL = f"{JOBSET_PREFIX}replicatedjob-name"
ATTEMPT_LABEL = f"{JOBSET_PREFIX}restart-attempt"
JOB_INDEX_LABEL = f"{JOBSET_PREFIX}job-index"
POD_INDEX_LABEL = "batch.kubernetes.io/job-completion-index"
# On everything that Shunter makes, so that watches can leave out a real JobSet's children.
TRAINJOB_LABEL = "shunter/trainjob"

# On a runtime whose resources are mere defaults: a job's lone limit is its request too.
DEFAULT_RESOURCES_LABEL = "shunter/default-resources"
# On a Job template whose pods get the namespace's user and fsGroup on OpenShift, and else 1000.
DEFAULT_USER_LABEL = "shunter/default-user"

OBJECT_NAME = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
TRAINER_CONTAINER = "node"
INITIALIZER_VOLUME = "initializer"
MASTER_PORT = 29500

HOME = "/home/shunter"
STEPS_MODULE_PREFIX = "shunter_steps."
CLAIM_TOP = "/shunter/claim"
WORKSPACE = "/workspace"
DATASET_PATH = f"{WORKSPACE}/dataset"
MODEL_PATH = f"{WORKSPACE}/model"
OUTPUT_PATH = f"{WORKSPACE}/output"
CHECKPOINTS_FOLDER, COMPILE_CACHE_FOLDER = "checkpoints", "compile-cache"
COMPILE_CACHE_PATH = f"{WORKSPACE}/{CHECKPOINTS_FOLDER}/{COMPILE_CACHE_FOLDER}"
TRAINING_LOOP_MODULE = "shunter_steps.train"
NEURON_LAUNCHER = ("python", "-m", "shunter_steps.trainium.launch")
# How many EFA interfaces a node has. It is set only where NCCL should be using them.
EFA_VARIABLE = "SHUNTER_EFA"
GPUS_VARIABLE = "SHUNTER_GPUS"
INITIALIZER_MODULE = "shunter_steps.initialize"
PREPARE_MODULE = "shunter_steps.prepare"
TUNE_COMPONENTS = "shunter_steps.tune"
EXPORT_VARIABLE = "SHUNTER_EXPORT_TO"
LOCAL_POD_VARIABLE = "SHUNTER_LOCAL_POD"
# For an initializer that is to fetch less than all: "tokenizer", "nothing", or a config.json.
FETCH_VARIABLE = "SHUNTER_FETCH"
# For an initializer that may link to a file:// address, because the later steps mount it too.
IN_PLACE_VARIABLE = "SHUNTER_IN_PLACE"
# Before the variables of the dataset initializer, and of shunter/credentials, where both may meet.
CORPUS_PREFIX, CREDENTIALS_PREFIX = "SHUNTER_CORPUS_", "SHUNTER_CREDENTIALS_"
WORKSPACE_VARIABLE = "SHUNTER_WORKSPACE"
JOB_VARIABLE = "SHUNTER_JOB"
CACHE_VARIABLE = "SHUNTER_CACHE"
# The workspace again, by way of the cache's mount: a hard link cannot cross two mounts.
LINKABLE_WORKSPACE_VARIABLE = "SHUNTER_LINKABLE_WORKSPACE"


class Role(StrEnum):
    """The values of the ancestor label that mean something to Shunter."""

    DATASET = "dataset-initializer"
    MODEL = "model-initializer"
    PREPARE = "prepare"
    TRAINER = "trainer"
    EXPORTER = "exporter"

    @property
    def container(self) -> str:
        return TRAINER_CONTAINER if self is Role.TRAINER else self.value
