"""python -m shunter_steps.export [key=value ...]"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shunter.api.version import VERSION
from shunter_steps.download_folder import download_record
from shunter_steps.export.tensorboard import write_tensorboard
from shunter_steps.export.weights import write_adapter, write_model
from shunter_steps.step import log, run_step
from shunter_steps.trained_weights import TrainedWeights
from shunter_steps.workspace import Workspace, write_record


def export(workspace: Workspace) -> None:
    trained = TrainedWeights(workspace.trained)
    if trained.summary["method"] == "lora":
        with _whole_folder(workspace.output / "adapter") as folder:
            write_adapter(workspace, trained, folder)
            _copy_tokenizer(workspace, folder)
    with _whole_folder(workspace.output / "model") as folder:
        write_model(workspace, trained, folder)
        _copy_tokenizer(workspace, folder)
        if (generation := workspace.model / "generation_config.json").exists():
            shutil.copyfile(generation, folder / generation.name)
    with _whole_folder(workspace.output / "tensorboard") as folder:
        write_tensorboard(workspace.metrics, folder)
    sources = {
        folder.name: {
            key: value for key, value in download_record(folder).items() if key != "files"
        }
        for folder in (workspace.model, workspace.dataset)
    }
    summary = {"shunter_version": VERSION, **sources, **trained.summary}
    write_record(workspace.output / "summary.json", summary)
    log.info("Wrote the results to %s", workspace.output)


@contextmanager
def _whole_folder(folder: Path) -> Iterator[Path]:
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    yield draft
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


def _copy_tokenizer(workspace: Workspace, folder: Path) -> None:
    shutil.copytree(workspace.tokenizer, folder, dirs_exist_ok=True)


if __name__ == "__main__":
    workspace = Workspace.from_environment()
    run_step(lambda: export(workspace), workspace.log_file("exporter"))
