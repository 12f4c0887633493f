"""python -m shunter_steps.prepare [key=value ...]"""

import os
import sys

from shunter.api.log_lines import Progress
from shunter.api.settings import Settings, parse_settings
from shunter_steps.architecture import check_trainable, empty_model
from shunter_steps.download_folder import download_record, require_whole
from shunter_steps.prepare.data_files import find_data_files
from shunter_steps.prepare.examples import ExampleReader
from shunter_steps.prepare.tokenizing import load_tokenizer
from shunter_steps.step import StepError, log, run_step
from shunter_steps.token_store import finish_store, write_examples
from shunter_steps.workspace import Workspace

DEFAULT_MAX_LENGTH = 2048


def prepare(workspace: Workspace, settings: Settings) -> None:
    require_whole(workspace.dataset)
    require_whole(workspace.model)
    paths = find_data_files(workspace.dataset, settings)
    files = {os.path.relpath(path, workspace.dataset): path for path in paths}
    model = empty_model(workspace.model)
    check_trainable(model, workspace.model, settings)
    tokenizer = load_tokenizer(workspace.model)

    # Nobody can mend a row of someone else's Hub dataset, and Alpaca itself has empty answers.
    from_hub = "repository" in download_record(workspace.dataset)
    reader = ExampleReader(
        tokenizer,
        settings,
        max_length=_max_length(settings, model.config.max_position_embeddings),
        vocabulary=model.config.vocab_size,
        skip_unanswered=from_hub if settings.skip_unanswered is None else settings.skip_unanswered,
    )
    log.info("Reading %s", ", ".join(files))
    counts = {**write_examples(workspace.prepared, reader.read(files)), **reader.counts}
    if not counts["rows"]:
        raise StepError(f"the dataset is empty: no rows in {', '.join(files)}; add examples")
    if not counts["examples"]:
        raise StepError(
            f"no row has an answer within tokenizer.max_seq_len={reader.max_length}; "
            "raise it, or add answers"
        )
    tokenizer.save_pretrained(workspace.tokenizer)
    finish_store(workspace.prepared, counts)
    note = "{examples} examples, {tokens} tokens, {rows_truncated} cut, {rows_dropped} left out"
    log.info("%s", Progress(counts["rows"], counts["rows"], "rows", note.format_map(counts)))


def _max_length(settings: Settings, positions: int) -> int:
    return min(settings.max_seq_len or DEFAULT_MAX_LENGTH, positions)


if __name__ == "__main__":
    workspace = Workspace.from_environment()
    run_step(
        lambda: prepare(workspace, parse_settings(sys.argv[1:])), workspace.log_file("prepare")
    )
