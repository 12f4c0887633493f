"""The launcher, with shell scripts for the compiler and for the job."""

import os
import runpy
import signal
import sys
from multiprocessing import get_context

import pytest

from shunter_steps.core.step import log
from shunter_steps.core.workspace import Workspace
from shunter_steps.trainium import launch
from shunter_steps.trainium.launch import put_back, set_aside
from tests.support.commands import eventually, free_ports
from tests.vendors.trainium.compiler import with_a_compiler

NOTE = 'kind=real; [ "$NEURON_EXTRACT_GRAPHS_ONLY" ] && kind=trial; echo $kind >>runs'


class Node:
    def __init__(self, directory, **variables):
        directory.mkdir(exist_ok=True)
        self.directory, self.workspace = directory, Workspace(directory / "workspace")
        self.variables = os.environ | with_a_compiler(directory) | variables
        self.variables["SHUNTER_WORKSPACE"] = str(self.workspace.root)
        self.variables["NEURON_COMPILE_CACHE_URL"] = str(self.workspace.compile_cache)

    def start(self, *command, **variables):
        (self.directory / "runs").write_text("")
        # Forked, since importing the SDK each time would take longer than all the rest.
        self.process = get_context("fork").Process(target=self._launch, args=(command, variables))
        self.process.start()
        return self

    def _launch(self, command, variables):
        os.environ.update(self.variables | variables)
        os.chdir(self.directory)
        log.handlers.clear()
        sys.stdout, sys.argv = (self.directory / "log").open("w"), ["launch", *command]
        runpy.run_path(launch.__file__, run_name="__main__")

    def end(self):
        eventually(lambda: self.process.exitcode is not None, 30)
        self.output = (self.directory / "log").read_text()
        return self.process.exitcode, (self.directory / "runs").read_text().split()

    def run(self, script, **variables):
        (self.directory / "job.sh").write_text(script)
        return self.start("sh", "job.sh", **variables).end()


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.fixture
def two_nodes(tmp_path):
    """Each has a volume of its own, so that they can differ in what they find."""
    shared = {"PET_NNODES": "2", "PET_MASTER_ADDR": "127.0.0.1"}
    shared["PET_MASTER_PORT"] = str(free_ports(1)[0])
    return [Node(tmp_path / rank, PET_NODE_RANK=rank, **shared) for rank in "01"]


def together(nodes, *command):
    return [node.end() for node in [node.start(*command) for node in reversed(nodes)]][::-1]


def files_in(directory):
    return {
        str(p.relative_to(directory)): p.read_text() for p in directory.rglob("*") if p.is_file()
    }


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_it_compiles_again_only_when_the_graphs_may_differ(node):
    assert node.run(NOTE) == (0, ["trial", "real"])
    lock = write(node.workspace.compile_cache / "module/graph.lock", "")
    assert node.run(NOTE) == (0, ["real"])
    assert not lock.exists()
    assert node.run(NOTE, PET_NPROC_PER_NODE="8") == (0, ["trial", "real"])
    assert node.run(f"{NOTE} # edited") == (0, ["trial", "real"])


def test_the_trial_neither_sees_nor_changes_results_and_checkpoints(node):
    write(node.workspace.output / "model/weights", "learnt")
    write(node.workspace.checkpoints / "last", "learnt")
    script = f"""{NOTE}; cd workspace
        if [ $kind = real ]; then cat checkpoints/last >output/resumed; exit 7; fi
        [ ! -e checkpoints/last ] && mkdir -p output/model checkpoints/compile-cache &&
        echo noise | tee output/model/weights output/loss checkpoints/last checkpoints/other &&
        echo graph >checkpoints/compile-cache/module"""
    assert node.run(script) == (7, ["trial", "real"])
    assert files_in(node.workspace.output) == {"model/weights": "learnt", "resumed": "learnt"}
    assert {path.name for path in node.workspace.checkpoints.iterdir()} == {"last", "compile-cache"}
    assert (node.workspace.compile_cache / "module").exists()


def test_what_a_killed_pod_set_aside_comes_back(node):
    write(node.workspace.checkpoints / "last", "learnt")
    set_aside(node.workspace)
    write(node.workspace.checkpoints / "last", "noise")
    assert node.run(NOTE, SHUNTER_PRECOMPILE="false") == (0, ["real"])
    put_back(node.workspace)  # a second time does no harm
    assert files_in(node.workspace.root) == {"checkpoints/last": "learnt"}


def test_a_failed_trial_fails_the_pod_and_leaves_the_cache_cold(node):
    assert node.run(f"{NOTE}; echo noise >workspace/output/loss; exit 3") == (1, ["trial"])
    assert files_in(node.workspace.root) == {}


def test_the_words_of_the_command_reach_both_runs_unchanged(node):
    words = ["--world_size", "a b", "$HOME", "it's"]
    node.start("sh", "-c", 'printf "%s\\n" "$@" >>words', "sh", *words).end()
    assert (node.directory / "words").read_text().splitlines() == words * 2


def test_all_nodes_compile_if_one_of_them_must(two_nodes):
    assert together(two_nodes, "sh", "-c", NOTE) == [(0, ["trial", "real"])] * 2
    assert together(two_nodes, "sh", "-c", NOTE) == [(0, ["real"])] * 2
    next(two_nodes[1].workspace.compile_cache.glob("precompiled/*")).unlink()
    assert together(two_nodes, "sh", "-c", NOTE) == [(0, ["trial", "real"])] * 2


def test_no_node_trains_after_a_failed_trial_on_another(two_nodes):
    assert together(two_nodes, "sh", "-c", f"{NOTE}; exit $PET_NODE_RANK") == [(1, ["trial"])] * 2
    assert "another node failed" in two_nodes[0].output


def test_a_node_that_waits_in_vain_says_so(two_nodes):
    assert two_nodes[1].run(NOTE, SHUNTER_STALL_TIMEOUT="start=1s") == (1, [])
    assert "the 2 nodes did not meet" in two_nodes[1].output


# It needs a moment to save, and then exits 0, as many scripts do.
SAVER = f"""{NOTE}; trap 'sleep 0.2; echo saved >>runs; exit 0' TERM; touch ready
    while [ -e ready ]; do sleep 0.05; done"""
# As torchrun does, it marks its worker. It would cut the saving short if it got the signal.
AGENT = "trap 'echo hurried >>runs' TERM; TORCHELASTIC_RUN_ID=1 sh job.sh"


@pytest.mark.parametrize(
    "command",
    [["sh", "job.sh"], ["sh", "-c", "sh job.sh; echo next >>runs"], ["sh", "-c", AGENT]],
    ids=["alone", "behind-a-shell", "behind-torchrun"],
)
def test_sigterm_reaches_the_script_which_has_time_to_save(node, command):
    (node.directory / "job.sh").write_text(SAVER)
    node.start(*command, SHUNTER_PRECOMPILE="false")
    eventually((node.directory / "ready").exists)
    node.process.terminate()
    assert node.end() == (128 + signal.SIGTERM, ["real", "saved"])


def test_sigterm_ends_a_trial_for_good(node):
    node.start("sh", "-c", f"{NOTE}; touch ready; exec sleep 60")
    eventually((node.directory / "ready").exists)
    node.process.terminate()
    assert node.end() == (128 + signal.SIGTERM, ["trial"])


@pytest.mark.parametrize(
    ("command", "switch", "fix"),
    [
        ([], "true", "set spec.trainer.command"),
        (["no-such-program"], "false", "correct spec.trainer.command"),
        (["true"], "maybe", "must be true or false"),
    ],
)
def test_bad_input_is_refused_with_the_fix(node, command, switch, fix):
    assert node.start(*command, SHUNTER_PRECOMPILE=switch).end() == (1, [])
    assert fix in node.output
