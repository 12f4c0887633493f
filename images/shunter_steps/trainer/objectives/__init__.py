"""The training objectives, under the names of `shunter.training.objectives`."""

from shunter_steps.trainer.objectives.base import Objective
from shunter_steps.trainer.objectives.grpo import Grpo
from shunter_steps.trainer.objectives.next_token import Pretraining, SupervisedFineTuning
from shunter_steps.trainer.objectives.preferences import Dpo, Kto

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": SupervisedFineTuning,
    "pretrain": Pretraining,
    "dpo": Dpo,
    "kto": Kto,
    "grpo": Grpo,
}
