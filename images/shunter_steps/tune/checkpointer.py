"""torchtune's checkpointer, for whichever files were downloaded."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

from torchtune import training

from shunter.training.shape import Shape
from shunter_steps.checkpoint.trained_weights import TORCHTUNE_DIR
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.adjustments import Adjustments
from shunter_steps.models.base_weights import put_new_rows, weight_files
from shunter_steps.models.model_directory import stored_config
from shunter_steps.tune.recorder import Recorder
from shunter_steps.tune.steps import StepLoader


class Checkpointer(training.FullModelHFCheckpointer):  # type: ignore[misc]
    """Loads the base model and exports the trained one. It also installs the `StepLoader`."""

    def __init__(self, checkpoint_dir: str, output_dir: str, **_: Any) -> None:
        recipe, config = _running_recipe()
        # First, or the session would mistake torchtune's empty `output_dir` for damaged weights.
        self._recorder = getattr(recipe, "_metric_logger", None) or Recorder.beside(recipe, config)
        directory = Path(checkpoint_dir)
        self._shape = Shape.of(stored_config(directory))
        super().__init__(
            checkpoint_dir=checkpoint_dir,
            checkpoint_files=[path.name for path in weight_files(directory)],
            model_type="QWEN2" if self._shape.model_type == "qwen2" else "LLAMA3",
            output_dir=output_dir,
        )
        self._config["tie_word_embeddings"] = self._shape.tied
        self._config["num_key_value_heads"] = self._shape.kv_heads
        self._adjustments = Adjustments.read(Workspace.from_environment().prepared)
        StepLoader(recipe, self._recorder, self._adjustments.fills_last_step)

    def load_checkpoint(self) -> Any:
        state = super().load_checkpoint()
        if self._shape.tied:  # some checkpoints hold the embeddings a second time
            state[training.MODEL_KEY].pop("output.weight", None)
            self._weight_map.pop("lm_head.weight", None)
        if self._adjustments.new_tokens:
            name = "tok_embeddings.weight" if self._shape.tied else "output.weight"
            state[training.MODEL_KEY][name] = weight = state[training.MODEL_KEY][name].clone()
            put_new_rows(weight, self._adjustments)
        return state

    def save_checkpoint(
        self, state: Any, epoch: int, intermediate_checkpoint: bool, adapter_only: bool = False
    ) -> None:
        """Export the final weights. The recipe calls this once, as it sees a single epoch."""
        save = partial(super().save_checkpoint, state, epoch, adapter_only=adapter_only)

        def write(directory: Path) -> None:
            self._output_dir = directory
            save()
            (directory / f"epoch_{epoch}").rename(directory / TORCHTUNE_DIR)

        self._recorder.session.export(write)


def _running_recipe() -> tuple[Any, Any]:
    """Find the recipe and its config on the stack, as a recipe does not pass them on."""
    callers = (frame.frame.f_locals for frame in inspect.stack(context=0))
    setup = next(c for c in callers if hasattr(c.get("self"), "epochs_run") and "cfg" in c)
    return setup["self"], setup["cfg"]
