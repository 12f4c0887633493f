"""Prints the rehearsal's table, and fails if a case misses a limit."""

import argparse
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import torch

from hack.rehearsal.cases import CASES, Case
from hack.rehearsal.report import Row, heading
from hack.rehearsal.trace import Trace, trace
from shunter_steps.core.workspace import Workspace


def rehearse(case: Case, every_pass: bool = False) -> Row:
    """Trace the first rank of each pipeline stage. It has the stage's largest shards."""
    torch.set_num_threads(1)  # a forked process would wait for the parent's threads
    workload, stages = case.workload, list[Trace]()
    ranks = workload.topology.processes
    with tempfile.TemporaryDirectory() as directory:
        case.write(workspace := Workspace(Path(directory)))
        for rank in range(0, ranks, ranks // workload.settings.pipeline):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                stages.append(process.submit(trace, case, workspace, rank, every_pass).result())
    return Row.of(case.name, stages)


def main() -> None:
    parser = argparse.ArgumentParser("python -m hack.rehearsal", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of: {', '.join(CASES)}")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting")
    parser.add_argument("--gpus", type=int, help="of one node, in place of the case's own")
    parser.add_argument("--every-pass", action="store_true", help="trace repeated passes too")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"{unknown[0]} is not a case; --help lists them")
    rows, traced = list[Row](), dict[str, Row]()
    print(heading(), flush=True)
    for case in (CASES[name] for name in options.cases or CASES):
        job = replace(case, args=(*case.args, *options.set), gpus=options.gpus or case.gpus)
        if (
            key := repr((job.workload, job.lengths))
        ) not in traced:  # models may differ in name only
            traced[key] = rehearse(job, options.every_pass)
        rows.append(replace(traced[key], name=case.name))
        print(rows[-1].line(), flush=True)
    if options.json:
        options.json.write_text(json.dumps([asdict(row) for row in rows]))
    if problems := [f"{row.name}: {problem}" for row in rows for problem in row.problems()]:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
