"""torchtune's real recipes, with the commands that `plan` builds."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchtune
from peft import PeftModel
from torchao.dtypes.nf4tensor import to_nf4
from torchtune._cli.tune import TuneCLIParser
from torchtune._recipe_registry import get_all_recipes
from torchtune.config._parse import TuneRecipeArgumentParser
from torchtune.config._utils import _get_component_from_path, _merge_yaml_and_cli_args
from torchtune.models.convert_weights import hf_to_tune, tune_to_hf
from transformers import AutoModelForCausalLM, AutoTokenizer

from shunter.api.errors import InvalidInput
from shunter.planning.frameworks.torchtune import CONFIGS
from shunter.training.catalogue import shipped_names
from shunter.training.engines.torchtune import TorchtuneSpec, tune_settings
from shunter_steps.checkpoint.checkpoints import METRICS, Checkpoint, seal
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import Workspace
from shunter_steps.data.adjustments import follow_checkpoint
from shunter_steps.export.results import write_results
from shunter_steps.prepare.__main__ import prepare
from shunter_steps.trainer.process import Stopped
from shunter_steps.tune import data as tune_data
from shunter_steps.tune import model as tune_model
from shunter_steps.tune import recorder
from shunter_steps.tune.steps import StepLoader
from tests.support.builders import container_of, env_of, planned, train_job
from tests.support.commands import BIN, eventually, free_ports, read_metrics, run
from tests.support.engine_contract import check_engine_contract
from tests.support.tiny import (
    ROWS,
    plain_loss,
    save_model,
    save_rows,
    with_own_head,
    with_random_biases,
    with_untrained_closing_token,
)

RECIPES = Path(torchtune.__file__).parent.parent / "recipes"
LORA = ["model.lora_attn_modules=[q_proj,k_proj,v_proj,output_proj]", "model.lora_rank=4"]
METHODS = {
    "full": [],
    "lora": LORA,
    "dora": [*LORA, "model.use_dora=True"],
    "qlora": [*LORA, "model.quantize_base=True"],
    "qdora": [*LORA, "model.quantize_base=True", "model.use_dora=True"],
}
QUICK = [
    "global_batch_size=4",
    "epochs=2",
    "shuffle=False",
    "seed=0",
    "lr_scheduler.num_warmup_steps=0",
]
# NF4 needs 16,384 weights in each matrix, for each process.
WIDE = {"hidden_size": 256, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.05}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
MODELS = {
    "tied": ("llama", {"rope_parameters": LLAMA3_ROPE, "max_position_embeddings": 16384}),
    "untied": ("llama", {"tie_word_embeddings": False}),
    "qwen2": ("qwen2", {}),
}
# Each method once, and those for which the export treats a family specially.
QUICK_PAIRS = {"tied": ["full", "dora"], "untied": ["qlora"], "qwen2": ["lora", "qdora"]}


def plan_of(name, args, gpus=0, nodes=1, processes=None):
    trainer = {"args": args, "numNodes": nodes, "numProcPerNode": processes}
    trainer["resourcesPerNode"] = {"limits": {"nvidia.com/gpu": gpus}}
    return planned(train_job(runtime=name, trainer=trainer))


def words_of(plan):
    node = container_of(plan, "node")
    return [*node["command"], *node.get("args", [])]


@pytest.mark.parametrize("name", [name for name in shipped_names() if name.startswith("torchtune")])
def test_every_command_resolves_in_the_installed_torchtune(name):
    recipes = {recipe.name: recipe for recipe in get_all_recipes()}
    configs = {c.name: (r, c) for r in recipes.values() for c in r.configs if c.name in CONFIGS}
    for method, args in METHODS.items():
        for gpus, nodes in ((1, 1), (2, 1), (8, 2)):
            plan = plan_of(name, args, gpus, nodes)
            words = words_of(plan)
            recipe, _, config_name, *overrides = words[words.index("--config") - 1 :]
            home, config = configs[config_name]
            assert recipes[recipe].supports_distributed == (gpus > 1) == ("--rdzv" in words[2])
            assert recipe[:4] == home.name[:4] == ("full" if method == "full" else "lora")
            arguments = ["--config", str(RECIPES / "configs" / config.file_path), *overrides]
            merged = _merge_yaml_and_cli_args(
                *TuneRecipeArgumentParser().parse_known_args(arguments)
            )
            flat = dict(recorder._flat(recorder.OmegaConf.to_container(merged, resolve=True)))
            paths = [value for value in flat.values() if value.startswith("/")]
            assert [path for path in paths if not path.startswith("/workspace/")] == []
            assert merged.dataset.source == "/workspace/prepared"
            for key in (key for key in flat if key.endswith("_component_")):
                assert callable(_get_component_from_path(flat[key]))

            # What `prepare` and the estimate go by is what the recipe will get.
            real, told = (
                tune_settings(flat),
                TorchtuneSpec().parse_settings(plan.training.settings),
            )
            keys = {"batch_size", "gradient_accumulation_steps", "enable_activation_checkpointing"}
            keys |= {"optimizer_class", "fused", "optimizer_in_bwd", "fsdp_cpu_offload", "compile"}
            keys |= {"packed", "max_seq_len", "lora_rank", "warmup_steps", "loss_class"}
            assert told.model_dump(include=keys) == real.model_dump(include=keys), config_name
            assert told.method == real.method == method
            assert told.learning_rate == real.learning_rate, config_name
            assert told.lora_modules() == real.lora_modules(), config_name


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: with_random_biases(
            save_model(tmp_path_factory.mktemp(name), family, **WIDE | changes)
        )
        for name, (family, changes) in MODELS.items()
    }


def furnished(directory, model, args, processes=1):
    """A prepared workspace, the trainer's command for it, and the plan."""
    workspace = Workspace(directory)
    shutil.copytree(model, workspace.model, dirs_exist_ok=True)
    save_rows(workspace.dataset / "rows.jsonl")
    plan = plan_of("torchtune-llama3.2-1b", args, processes=processes)
    prepare(
        workspace, TorchtuneSpec().parse_settings(plan.training.settings), plan.training.topology
    )
    return workspace, [word.replace("/workspace", str(directory)) for word in words_of(plan)], plan


@pytest.fixture
def train_here(monkeypatch):
    """Runs `tune` in this process, and returns the model as the recipe left it."""

    def train(workspace, command):
        built, build = [], tune_model.from_download
        with monkeypatch.context() as patch:
            patch.setattr(
                tune_model, "from_download", lambda **k: built.append(build(**k)) or built[0]
            )
            patch.setattr(recorder, "start_trainer", lambda _: None)
            patch.setattr(sys, "argv", command)
            patch.setenv("SHUNTER_WORKSPACE", str(workspace.root))
            parser = TuneCLIParser()
            with pytest.raises(SystemExit) as ending:
                parser.run(parser.parse_args())
        assert not ending.value.code
        write_results(workspace)
        built[0].set_num_output_chunks(0)
        return built[0].eval()

    return train


def base_as_trained(directory, method):
    """For QLoRA, with the weights that torchtune's NF4 makes of it."""
    base = AutoModelForCausalLM.from_pretrained(directory)
    if method[0] == "q":
        heads = {"num_heads": 4, "num_kv_heads": 2, "dim": 256}
        is_llama = base.config.model_type == "llama"
        state = {name: t for name, t in base.state_dict().items() if name.endswith("_proj.weight")}
        state = hf_to_tune(state, **heads) if is_llama else state
        state = {name: to_nf4(tensor).to(torch.float32) for name, tensor in state.items()}
        base.load_state_dict(tune_to_hf(state, **heads) if is_llama else state, strict=False)
    return base


def exported_logits(workspace, method, tokens):
    merged, faults = AutoModelForCausalLM.from_pretrained(
        workspace.output / "model", output_loading_info=True
    )
    assert not any(faults.values())
    base = base_as_trained(workspace.model, method)
    assert (base(tokens).logits - merged(tokens).logits).abs().max() > 0.1
    adapted = (
        [] if method == "full" else [PeftModel.from_pretrained(base, workspace.output / "adapter")]
    )
    return [model(tokens).logits for model in (merged, *adapted)]


def first_loss(workspace, method):
    tokenizer = AutoTokenizer.from_pretrained(workspace.model)
    loss = plain_loss(base_as_trained(workspace.model, method), tokenizer, ROWS[:4])
    return pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        pytest.param(
            name, method, marks=[] if method in QUICK_PAIRS[name] else pytest.mark.acceptance
        )
        for name in MODELS
        for method in METHODS
    ],
)
def test_the_export_gives_the_trained_models_logits(tmp_path, models, train_here, name, method):
    workspace, command, _ = furnished(
        tmp_path, models[name], [*METHODS[method], *QUICK, "optimizer.lr=3e-3"]
    )
    trained, tokens = train_here(workspace, command), torch.arange(40, 80)[None]
    with torch.no_grad():
        for logits in exported_logits(workspace, method, tokens):
            torch.testing.assert_close(logits, trained(tokens), atol=1e-4, rtol=0)
    assert read_metrics(workspace.output)[0] == first_loss(workspace, method)
    assert read_metrics(workspace.output, "epoch") == [1, 1, 1, 2, 2, 2]
    summary = json.loads(workspace.summary.read_text())
    assert (summary["method"], summary["examples"], summary["steps"]) == (method, len(ROWS), 6)


@pytest.fixture
def stop_here(train_here, monkeypatch):
    """Runs `tune` in this process, which gets SIGTERM in that step."""

    def stop(workspace, command, step):
        end_step = recorder.Recorder.end_step

        def signalled(self, number, save):
            if number == step:
                signal.raise_signal(signal.SIGTERM)
            end_step(self, number, save)

        with monkeypatch.context() as patch:
            patch.setattr(recorder.Recorder, "end_step", signalled)
            with pytest.raises(Stopped, match=f"and saved step {step}"):
                train_here(workspace, command)

    return stop


def saved_steps(workspace):
    return sorted(int(directory.name[5:]) for directory in workspace.checkpoints.glob("step-*"))


def start_over(workspace):
    shutil.rmtree(workspace.checkpoints)
    shutil.rmtree(workspace.trained)


@pytest.mark.parametrize(
    ("method", "more"),
    [
        ("full", ["optimizer_in_bwd=True", "enable_activation_checkpointing=True"]),
        ("dora", ["batch_size=2", "model.lora_dropout=0.1"]),
        ("qlora", ["max_steps_per_epoch=2", "dataset.split=train"]),
    ],
)
def test_a_restart_goes_on_from_the_step_of_sigterm(
    tmp_path, models, train_here, stop_here, method, more
):
    args = [*METHODS[method], *QUICK, "epochs=3", "shuffle=True", "optimizer.lr=3e-3"]
    args += ["dataset.split=train[:7]", "save_last=false", *more]
    workspace, command, _ = furnished(tmp_path, models["tied"], args)
    unbroken, losses = train_here(workspace, command).state_dict(), read_metrics(workspace.output)
    start_over(workspace)
    stop_here(workspace, command, 3)
    timings = read_metrics(workspace.output, "seconds")
    resumed = train_here(workspace, [*command, "save_every_n_steps=4"]).state_dict()
    assert saved_steps(workspace) == [3, 4]
    assert read_metrics(workspace.output) == losses
    assert read_metrics(workspace.output, "step") == [1, 2, 3, 4, 5, 6]
    assert read_metrics(workspace.output, "seconds")[:3] == timings
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    rates = read_metrics(workspace.output, "lr")
    train_here(workspace, [*command, "optimizer.lr=1.5e-3"])
    halved = [*rates[:4], *(rate / 2 for rate in rates[4:])]
    assert read_metrics(workspace.output, "lr") == pytest.approx(halved)
    decayed = train_here(workspace, [*command, "optimizer.weight_decay=5"]).state_dict()
    assert not all(torch.equal(decayed[name], unbroken[name]) for name in unbroken)
    first, then = json.loads(workspace.summary.read_text())["settings_history"]
    assert (first["last_step"], then["settings"]) == (4, {"optimizer.weight_decay": 5})
    card = (workspace.output / "model/README.md").read_text()
    assert "| Steps 5-6 | optimizer.weight_decay=5" in card


def test_the_engine_contract(tmp_path, models, train_here):
    workspace, command, _ = furnished(tmp_path, models["tied"], [*LORA, *QUICK])
    check_engine_contract("torchtune", workspace, lambda *s: train_here(workspace, [*command, *s]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_optimizer_on_the_host_resumes_exactly(tmp_path, models, train_here):
    args = [*QUICK, "optimizer.lr=3e-3", "optimizer_in_bwd=False"]
    workspace, command, _ = furnished(tmp_path, models["tied"], args)
    command += ["device=cuda", "optimizer._component_=torchao.optim.CPUOffloadOptimizer"]
    check_engine_contract("torchtune", workspace, lambda *s: train_here(workspace, [*command, *s]))


def test_steps_without_metrics_and_the_last_are_saved(tmp_path, models, train_here, stop_here):
    args = [*LORA, *QUICK, "epochs=1", "log_every_n_steps=2", "optimizer.lr=3e-3"]
    workspace, command, _ = furnished(tmp_path, models["tied"], args)
    unbroken, losses = train_here(workspace, command).state_dict(), read_metrics(workspace.output)
    start_over(workspace)
    for step in (1, 3):
        stop_here(workspace, command, step)
    torch.testing.assert_close(
        train_here(workspace, command).state_dict(), unbroken, rtol=0, atol=0
    )
    assert (read_metrics(workspace.output, "step"), read_metrics(workspace.output)) == ([2], losses)


def test_an_epochs_length_may_change_only_within_the_first(tmp_path, models, train_here):
    args = [*LORA, *QUICK, "max_steps_per_epoch=1", "save_every_n_steps=1"]
    workspace, command, _ = furnished(tmp_path, models["tied"], args)
    train_here(workspace, [*command, "epochs=1"])
    train_here(workspace, [*command, "max_steps_per_epoch=2"])
    assert read_metrics(workspace.output, "epoch") == [1, 1, 2, 2]
    with pytest.raises(StepError, match="max_steps_per_epoch"):
        train_here(workspace, [*command, "max_steps_per_epoch=3"])


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_checkpoint_between_epochs_of_0_1_0_opens(
    tmp_path, models, train_here, stop_here, monkeypatch, method
):
    args = [*METHODS[method], *QUICK, "shuffle=True", "dataset.split=train[:8]"]
    workspace, command, _ = furnished(tmp_path, models["tied"], args)
    unbroken = train_here(workspace, command).state_dict()
    start_over(workspace)
    recipes, make = [], StepLoader.__init__
    monkeypatch.setattr(StepLoader, "__init__", lambda *a: recipes.append(a[1]) or make(*a))
    stop_here(workspace, command, 2)

    directory, recipe = workspace.checkpoints / "step-000000002", recipes[0]
    record = Checkpoint.open(directory).record
    for path in [path for path in directory.iterdir() if path.name != METRICS]:
        path.unlink()
    optimizer = recipe._optim_ckpt_wrapper if method == "full" else recipe._optimizer
    weights = {"model" if method == "full" else "adapter": recipe._model.state_dict()}
    torch.save(weights | {"optimizer": optimizer.state_dict()}, directory / "state.pt")
    seal(directory, record)
    resumed = train_here(workspace, command).state_dict()
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    "optimizer",
    ["bitsandbytes.optim.AdamW8bit", "torchao.optim.AdamW8bit", "torch.optim.Adafactor"],
)
def test_other_optimizers_go_on_exactly(tmp_path, models, train_here, stop_here, optimizer):
    args = [*QUICK, "optimizer.lr=3e-3", "optimizer_in_bwd=False"]
    workspace, command, _ = furnished(tmp_path, models["tied"], args)
    command.append(f"optimizer._component_={optimizer}")  # a plan for the CPU has AdamW
    with torch.compiler.set_stance("force_eager"):
        unbroken = train_here(workspace, command).state_dict()
        start_over(workspace)
        stop_here(workspace, command, 2)
        resumed = train_here(workspace, command).state_dict()
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("adjusted", [True, False], ids=["today", "from-0.1.0"])
def test_an_epoch_trains_on_every_example(tmp_path, models, train_here, monkeypatch, adjusted):
    args = ["batch_size=2", "gradient_accumulation_steps=2", "shuffle=False", *LORA]
    workspace, command, _ = furnished(tmp_path, models["tied"], args)
    if not adjusted:
        follow_checkpoint(workspace.prepared, {})
    seen, read = [], tune_data._Labelled.__getitem__
    monkeypatch.setattr(
        tune_data._Labelled, "__getitem__", lambda self, n: seen.append(n) or read(self, n)
    )
    train_here(workspace, command)
    assert seen[: len(ROWS) + 1] == [*range(len(ROWS)), 0] if adjusted else len(seen) < len(ROWS)
    assert read_metrics(workspace.output, "step") == ([1, 2, 3] if adjusted else [1, 2])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tied", with_own_head),
        ("tied", with_untrained_closing_token),
        ("untied", with_untrained_closing_token),
    ],
)
def test_output_layers_that_need_care(tmp_path, models, train_here, name, change):
    model = change(shutil.copytree(models[name], tmp_path / "base"))
    args = [*LORA, *QUICK, "epochs=1", "optimizer.lr=3e-3"]
    workspace, command, _ = furnished(tmp_path / "job", model, args)
    trained, tokens = train_here(workspace, command), torch.tensor([[256, 40, 257, 41]])
    with torch.no_grad():
        for logits in exported_logits(workspace, "lora", tokens):
            torch.testing.assert_close(logits, trained(tokens), atol=1e-4, rtol=0)
            assert not logits[..., 257].allclose(logits[..., 258], atol=0.1)
    if change is with_own_head:
        assert read_metrics(workspace.output)[0] == first_loss(workspace, "lora")


def test_packed_examples_have_the_same_loss(tmp_path, models, train_here):
    args = [
        "dataset.packed=True",
        "tokenizer.max_seq_len=256",
        "global_batch_size=1",
        "shuffle=False",
    ]
    workspace, command, _ = furnished(tmp_path, models["tied"], args)
    train_here(workspace, command)
    assert read_metrics(workspace.output)[0] == first_loss(workspace, "full")


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("untied", "full"),
        pytest.param("qwen2", "dora", marks=pytest.mark.acceptance),
        pytest.param("tied", "qlora", marks=pytest.mark.acceptance),
    ],
)
def test_the_distributed_recipes_on_two_processes(tmp_path, models, train_here, name, method):
    args = [*METHODS[method], *QUICK, "optimizer.lr=3e-3", "dataset.split=train[:8]"]
    args += ["optimizer_in_bwd=False"] if method == "full" else []  # it scales the loss otherwise
    workspace, command, plan = furnished(tmp_path / "two", models[name], args, processes=2)
    command[2] = f"--rdzv_endpoint=127.0.0.1:{free_ports(1)[0]}"
    env = {"PET_NPROC_PER_NODE": 2, "SHUNTER_WORKSPACE": workspace.root, "OMP_NUM_THREADS": 1}
    env["PYTHON_EXEC"] = BIN / env_of(plan, "node")["PYTHON_EXEC"]
    run(BIN / "tune", *command[1:], env=env, check=True)
    write_results(workspace)
    assert read_metrics(workspace.output)[0] == first_loss(workspace, method)
    with torch.no_grad():
        tokens = torch.arange(40, 80)[None]
        merged, *others = exported_logits(workspace, method, tokens)
    if method == "full":
        others = [train_here(*furnished(tmp_path / "one", models[name], args)[:2])(tokens)]
    torch.testing.assert_close(merged, others[0], atol=1e-2 if method == "full" else 1e-4, rtol=0)


@pytest.mark.acceptance
@pytest.mark.parametrize("method", ["full", "dora"])
def test_the_distributed_recipes_save_on_sigterm(tmp_path, models, train_here, method):
    args = [*METHODS[method], *QUICK, "shuffle=True", "optimizer.lr=1e-3"]
    args += ["batch_size=1", "epochs=7"]
    args += ["optimizer_in_bwd=False"] if method == "full" else []
    workspace, command, plan = furnished(tmp_path / "two", models["tied"], args, processes=2)
    env = {"PET_NPROC_PER_NODE": "2", "SHUNTER_WORKSPACE": str(workspace.root)}
    env |= {"OMP_NUM_THREADS": "1", "PYTHON_EXEC": str(BIN / env_of(plan, "node")["PYTHON_EXEC"])}

    def tune():
        return [BIN / "tune", "run", f"--rdzv_endpoint=127.0.0.1:{free_ports(1)[0]}", *command[3:]]

    run(*tune(), env=env, check=True)
    losses = read_metrics(workspace.output)
    start_over(workspace)
    workspace.metrics.unlink()
    with subprocess.Popen(tune(), env=os.environ | env) as launcher:
        try:
            eventually(lambda: workspace.metrics.exists() and workspace.metrics.read_text(), 300)
        finally:
            launcher.terminate()
    step = read_metrics(workspace.output, "step")[-1]
    assert not (workspace.checkpoints / "damaged").exists()
    assert (saved_steps(workspace), step < len(losses)) == ([step], True)
    alone, alone_command, _ = furnished(tmp_path / "one", models["tied"], args)
    shutil.copytree(workspace.checkpoints, alone.checkpoints)

    done = run(*tune(), env=env | {"SHUNTER_ATTEMPT": 1}, check=True)
    assert f"Resuming from the checkpoint of step {step}" in done.stdout
    assert read_metrics(workspace.output) == losses
    assert json.loads((workspace.trained / "training.json").read_text())["lost_steps"] == 0
    train_here(alone, alone_command)
    assert read_metrics(alone.output) == pytest.approx(losses, abs=2e-3)


@pytest.mark.parametrize(
    ("family", "args", "expected"),
    [
        ("llama", ["batch_size=12"], "torchtune would take no step: one needs 12 sequences"),
        ("llama", METHODS["qlora"], "model.quantize_base: .* q_proj is 32 x 32"),
        ("qwen3", [], "do not support qwen3 models; use a finetune runtime"),
    ],
)
def test_what_torchtune_cannot_do_fails_in_prepare(tmp_path, family, args, expected):
    with pytest.raises((StepError, InvalidInput), match=expected):
        furnished(tmp_path / "job", save_model(tmp_path / "model", family), args)
