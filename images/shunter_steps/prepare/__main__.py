"""The prepare step: python -m shunter_steps.prepare [key=value ...]"""

import math
import sys
from dataclasses import replace

from shunter.protocol.logs import Progress
from shunter.training.engines import ENGINES
from shunter.training.engines.torchtune import TuneSettings
from shunter.training.memory import Workload
from shunter.training.settings import Settings
from shunter.training.shape import Shape
from shunter.training.topology import Topology
from shunter_steps.checkpoint.restore import checkpoint_to_resume, prepare_recovery
from shunter_steps.checkpoint.settings_history import first_length
from shunter_steps.core.cache import Cache, cache_use
from shunter_steps.core.downloads import download_record, require_complete
from shunter_steps.core.step import log, run_step
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.composition import describe_corpus, describe_examples
from shunter_steps.data.corpus import corpus_uri, prepare_corpus
from shunter_steps.data.preparation import Preparation, report
from shunter_steps.data.sampler import DataOrder
from shunter_steps.data.store import open_examples, open_store
from shunter_steps.data.token_cache import cached_tokens
from shunter_steps.prepare.adapter import merge_adapter
from shunter_steps.prepare.model_check import check_exportable, checked_config
from shunter_steps.prepare.template_date import date_of_resumed_run
from shunter_steps.prepare.untrained_tokens import write_adjustments
from shunter_steps.storage.delivery import check_destination
from shunter_steps.trainer.fit import check_before_training, workload_of
from shunter_steps.trainer.objectives import OBJECTIVES


def prepare(workspace: Workspace, settings: Settings, topology: Topology | None = None) -> Workload:
    topology = topology or Topology()
    require_complete(workspace.model)
    merge_adapter(workspace.model)
    cache = Cache.from_environment(workspace)
    shape = Shape.of(checked_config(workspace.model, settings, cache, topology))
    if settings.reads_corpus:
        return _prepare_pretraining(workspace, settings, shape, topology)
    require_complete(workspace.dataset)

    encoder = OBJECTIVES[settings.objective].encode
    preparation = Preparation(workspace.dataset, workspace.model, shape, settings, encoder=encoder)
    _tokenize(preparation, workspace, cache)
    if day := date_of_resumed_run(workspace, preparation.template):
        log.info("The checkpoint's prompts have the date %s, so this run keeps it", day)
        _tokenize(replace(preparation, today=day), workspace, cache)
    store = open_examples(workspace.prepared, settings)
    log.info("%s", report(store.record, describe_examples(store, settings)))
    check_exportable(workspace.tokenizer, settings)
    write_adjustments(workspace, settings, shape)
    OBJECTIVES[settings.objective](workspace, settings, shape).check()
    if isinstance(settings, TuneSettings):
        from shunter_steps.data.tune_batches import check_steps  # loads torch

        check_steps(store, settings, topology)
    check_before_training(workload := workload_of(shape, settings, topology, store), workspace)
    note = "{examples} examples, {tokens} tokens, {rows_truncated} cut, {rows_dropped} left out"
    rows = store.counts["rows"]
    log.info("%s", Progress(rows, rows, "rows", note.format_map(store.counts)))
    return workload


def _prepare_pretraining(
    workspace: Workspace, settings: Settings, shape: Shape, topology: Topology
) -> Workload:
    if settings.synthetic:
        log.info("The data is synthetic: random tokens, for measuring speed")
    else:
        cache = Cache.from_environment(workspace)
        prepare_corpus(corpus_uri(), workspace, _as_first_planned(settings), shape, cache)
        check_exportable(workspace.tokenizer, settings)
    store = open_store(workspace.prepared, settings, shape)
    if not settings.synthetic:
        log.info("%s", "\n".join(describe_corpus(store, settings)))
    order = DataOrder.of(store.split(settings)[0], settings)
    texts = [f'"{name}"' for name in settings.shares] or ["the text"]
    for text, times in zip(texts, order.times_read(), strict=True):
        if not settings.epochs and times > 1:
            problem = f"{text} is too short for max_steps"
            log.warning("Warning: %s, and will be read %d times", problem, math.ceil(times))
    check_before_training(workload := workload_of(shape, settings, topology, store), workspace)
    return workload


def _as_first_planned(settings: Settings) -> Settings:
    """`max_steps` decides how much of a corpus is read, and a resumed run must read the same."""
    start = None if settings.max_tokens or not settings.max_steps else checkpoint_to_resume()
    steps = first_length(start) if start else None
    return settings.model_copy(update={"max_steps": steps}) if steps else settings


def _tokenize(preparation: Preparation, workspace: Workspace, cache: Cache | None) -> None:
    data, model = (download_record(d).get("address") for d in (workspace.dataset, workspace.model))
    files, label = ", ".join(preparation.files), f"{data} for {model}"
    with cached_tokens(workspace.prepared, cache, preparation.key, files, label) as was_cached:
        if not was_cached:
            preparation.write(workspace.prepared)


def main(workspace: Workspace) -> None:
    topology = Topology.from_environment()
    check_destination(workspace)
    workload = None
    if topology.runs_own_code:
        log.info("The job runs a command of its own, so there is nothing to tokenize")
    else:
        settings = ENGINES[topology.engine].parse_settings(sys.argv[1:])
        workload = prepare(workspace, settings, topology)
    prepare_recovery(workspace, workload)
    cache_use.report()


if __name__ == "__main__":
    workspace = Workspace.from_environment()
    run_step(lambda: main(workspace), workspace.log_file("prepare"))
