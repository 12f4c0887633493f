"""Whether the data lasts for torchtune's steps. `prepare` checks it without torchtune."""

from shunter.api.layout import Layout
from shunter.api.tune_settings import TuneSettings
from shunter_steps.step import StepError, log
from shunter_steps.token_store import TokenStore
from shunter_steps.tune.batches import sequences, step_size, steps_per_epoch, whole_steps_per_epoch


def check_steps(store: TokenStore, settings: TuneSettings, layout: Layout) -> None:
    if not whole_steps_per_epoch(store, settings, layout.processes):
        raise StepError(
            f"torchtune would take no step: one needs {step_size(settings, layout.processes)} "
            f"sequences (batch_size={settings.batch_size} x gradient_accumulation_steps="
            f"{settings.gradient_accumulation_steps} x {layout.processes} process(es)), and the "
            f"data gives {sequences(store, settings)}; lower those, or add data"
        )
    per_epoch = steps_per_epoch(store, settings, layout.processes)
    steps = per_epoch * (settings.epochs or 1)
    if per_epoch < (settings.max_steps_per_epoch or 0):
        log.warning("Warning: the data lasts for %d steps; raise epochs for more", per_epoch)
    if steps <= (settings.warmup_steps or 0):
        log.warning(
            "Warning: all %d steps fall within the warm-up, so the model will learn little; "
            "lower lr_scheduler.num_warmup_steps from %d",
            steps,
            settings.warmup_steps,
        )
