"""The training objectives, under the names of `shunter.training.objectives`."""

from shunter_steps.trainer.objectives.base import Objective
from shunter_steps.trainer.objectives.next_token import Pretraining, SupervisedFineTuning

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": SupervisedFineTuning,
    "pretrain": Pretraining,
}
