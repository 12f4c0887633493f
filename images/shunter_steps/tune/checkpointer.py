"""torchtune's checkpointer, for whichever files were downloaded."""

from pathlib import Path
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from torchtune import training

from shunter.api.shape import Shape
from shunter_steps.adjustments import Adjustments
from shunter_steps.base_weights import put_new_rows, weight_files
from shunter_steps.model_directory import stored_config
from shunter_steps.recovery.heartbeat import heartbeat
from shunter_steps.trained_weights import TORCHTUNES_FOLDER
from shunter_steps.tune.batches import fill_last_step
from shunter_steps.tune.epochs import STEP_KEY, running_recipe, save_epoch, saved_epoch
from shunter_steps.workspace import Workspace


class Checkpointer(training.FullModelHFCheckpointer):  # type: ignore[misc]
    def __init__(self, checkpoint_dir: str, output_dir: str, **_: Any) -> None:
        folder = Path(checkpoint_dir)
        self._shape = Shape.of(stored_config(folder))
        super().__init__(
            checkpoint_dir=checkpoint_dir,
            checkpoint_files=[path.name for path in weight_files(folder)],
            model_type="QWEN2" if self._shape.family == "qwen2" else "LLAMA3",
            output_dir=output_dir,
        )
        self._config["tie_word_embeddings"] = self._shape.tied
        self._config["num_key_value_heads"] = self._shape.kv_heads
        self._recipe = running_recipe()
        self._recorder: Any = getattr(self._recipe, "_metric_logger", None)  # the first process's
        register_optimizer_step_post_hook(lambda *_: heartbeat.beat())
        self._adjustments = Adjustments.read(Workspace.from_environment().prepared)
        if self._adjustments.fills_last_step:
            self._plain_data, self._recipe._setup_data = self._recipe._setup_data, self._whole_data

    def _whole_data(self, **options: Any) -> Any:
        """The recipe's data loader, which would leave out what does not fill a last step."""
        loader = self._plain_data(**options)
        per_process = loader.batch_size * self._recipe._gradient_accumulation_steps
        fill_last_step(loader.sampler, per_process)
        return loader

    def load_checkpoint(self) -> Any:
        state = super().load_checkpoint()
        if self._shape.tied:  # some checkpoints hold the embeddings a second time
            state[training.MODEL_KEY].pop("output.weight", None)
            self._weight_map.pop("lm_head.weight", None)
        if self._adjustments.new_tokens:
            name = "tok_embeddings.weight" if self._shape.tied else "output.weight"
            state[training.MODEL_KEY][name] = weight = state[training.MODEL_KEY][name].clone()
            put_new_rows(weight, self._adjustments)
        saved = saved_epoch(self._recorder)
        self._recipe._resume_from_checkpoint = bool(saved)
        # The LoRA recipe for one device would count its steps, and its schedule, from zero again.
        self._recipe.global_step = saved.pop(STEP_KEY, 0)
        return state | saved

    def save_checkpoint(
        self, state: Any, epoch: int, intermediate_checkpoint: bool, adapter_only: bool = False
    ) -> None:
        attempt = self._recorder.attempt
        if intermediate_checkpoint:
            save_epoch(attempt, self._recipe.global_step, state)
            return
        self._output_dir = attempt.trained
        super().save_checkpoint(state, epoch, adapter_only=adapter_only)
        (self._output_dir / f"epoch_{epoch}").rename(self._output_dir / TORCHTUNES_FOLDER)
