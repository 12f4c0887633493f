"""The contract of a ModelFamily: each of its claims holds for transformers' own model."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, inject_adapter_in_model
from safetensors.torch import load_file, save_file
from torch.autograd.graph import saved_tensors_hooks
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from shunter.training.catalogue import known_config
from shunter.training.families import FAMILIES
from shunter.training.memory import Batch, Workload
from shunter.training.objectives import parse_settings
from shunter.training.shape import Shape
from shunter.training.topology import Topology
from shunter_steps.data.store import Example
from shunter_steps.export.results import write_results
from shunter_steps.models.base_weights import BaseWeights
from shunter_steps.models.build import load_model
from shunter_steps.models.generation import generate
from shunter_steps.models.packing import PackedBatch, Policy
from shunter_steps.models.parallel import parallel_style
from shunter_steps.models.world import World
from shunter_steps.trainer.engine import run_step
from tests.support.loop_job import engine_alone
from tests.support.tiny import (
    FEATURES,
    ROWS,
    assert_adapter_matches_model,
    plain_loss,
    save_model,
    with_random_biases,
)

each_family = pytest.mark.parametrize("family", FAMILIES)
each_special_family = pytest.mark.parametrize("family", FEATURES)
CPU = torch.device("cpu")
ALONE = World(0, 1, CPU)


@each_family
def test_the_description_matches_a_model_of_real_size(family):
    omitted = ("num_key_value_heads", "head_dim", "tie_word_embeddings", "model_type")
    sizes = {k: v for k, v in known_config("meta-llama/Llama-3.2-1B").items() if k not in omitted}
    sizes |= {"num_attention_heads": 64, "num_hidden_layers": 4}
    sizes |= {"mlp_only_layers": [1]} if family == "qwen3_moe" else {}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    ours, shape = FAMILIES[family], Shape.of(sizes | {"model_type": family})
    modules = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    assert type(model).__name__ == ours.architecture
    assert shape.parameters == pytest.approx(model.num_parameters(), rel=1e-3)
    assert Shape.of(model.config.to_dict()).matrices == shape.matrices
    in_experts = sum(p.numel() for n, p in model.named_parameters() if ".experts." in n)
    idle = in_experts and in_experts * (1 - shape.experts_per_token / shape.experts)
    assert shape.active_parameters == pytest.approx(model.num_parameters() - idle, rel=1e-3)
    linear = {
        (name.rpartition(".")[2], *module.weight.shape)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
    }
    plain = {m[:3] for m in shape.matrices if not m.experts and m.name != "router"}
    assert plain | {("lm_head", shape.vocabulary, shape.hidden)} == linear
    assert {*ours.lora_targets} == {"lm_head", *(m.name for m in shape.matrices)} - {"router"}
    assert ours.qk_norm == ("q_norm" in modules)
    assert ours.linear_attention == ("linear_attn" in modules)
    if ours.parallel_plan:
        assert ours.parallel_plan.keys() <= modules
        assert all(parallel_style(family, n) for n, p in model.named_parameters() if p.ndim > 1)


@each_family
def test_a_packed_step_has_the_gradients_of_transformers_on_a_padded_batch(workspace, family):
    own = {"mistral": {"sliding_window": 16}, "granite": {"logits_scaling": 4.0}}.get(family, {})
    save_model(workspace.model, family, tie_word_embeddings=family != "qwen3", **own)
    with_random_biases(workspace.model)
    weight = 0.5 if FAMILIES[family].experts else 0  # large enough to show in the gradients
    entries = ["max_steps=1", "global_batch_size=5", "batch_size=3", "shuffle=false"]
    entries += ["clip_grad_norm=0", f"model.router_aux_loss_coef={weight}"]
    (engine, objective), found = engine_alone(workspace, *entries), {}
    for name, parameter in engine.model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda p, n=name: found.update({n: p.grad}))
    step = run_step(engine, objective, 1)

    balancing = {"output_router_logits": True, "router_aux_loss_coef": weight} if weight else {}
    model = AutoModelForCausalLM.from_pretrained(workspace.model, **balancing)
    loss = plain_loss(model, AutoTokenizer.from_pretrained(workspace.model), ROWS[:5])
    loss.backward()
    total = step.loss + weight * step.others.get("router_loss", 0)
    assert total == pytest.approx(loss.item(), rel=1e-5)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    save_file(gradients, workspace.root / "model.safetensors")
    expected = BaseWeights(workspace.root).read_many(list(found))
    assert len(found) == len(gradients)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


def logprobs_of(model, *sequences):
    examples = [Example(np.array(s, np.uint32), np.arange(len(s)) > 5) for s in sequences]
    with torch.no_grad():
        return Policy(model, PackedBatch.of(examples, CPU), torch.float32, ALONE).token_logprobs(2)


@each_special_family
def test_no_example_feels_another(tmp_path, family):
    """The lengths cross windows, and linear attention's chunks and segments."""
    model = load_model(save_model(tmp_path, family), parse_settings([]), ALONE)
    draw = np.random.RandomState(0).randint
    sequences = [[1, 2, 3, *draw(256, size=length)] for length in (70, 5, 600, 14, 90)]
    together = logprobs_of(model, *sequences)
    changed = logprobs_of(model, *sequences[:2], [1, 2, 3, *draw(256, size=600)], *sequences[3:])
    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    for index, sequence in enumerate(sequences):
        tokens = torch.tensor(sequence)
        with torch.no_grad():
            logs = (plain(tokens[None]).logits[0, 5:-1] / 2).log_softmax(1)
        expected = logs.gather(1, tokens[6:, None])[:, 0]
        torch.testing.assert_close(together[index], expected, atol=1e-4, rtol=0)
        assert torch.allclose(changed[index], together[index], atol=1e-5, rtol=0) == (index != 2)


@each_special_family
def test_generation_from_the_cache_is_transformers_own(tmp_path, family):
    save_model(tmp_path, family, tie_word_embeddings=False, eos_token_id=None)
    model = load_model(tmp_path, parse_settings([]), ALONE).eval()
    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    prompts = [[7, 8], [7, 8], list(range(20, 90)), [3], list(range(100, 112))]
    expected = [
        plain.generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    stop = expected[0][3]  # the others then move up in the cache
    expected = [own[: [*own, stop].index(stop) + 1] for own in expected]
    assert generate(model, prompts, 12, {stop}, torch.float32, ALONE) == expected


def tensor_shapes(directory):
    files = directory.glob("model*.safetensors")
    return {name: tensor.shape for path in files for name, tensor in load_file(path).items()}


@each_special_family
def test_a_killed_run_resumes_bit_for_bit_and_its_export_has_the_trained_logits(
    job, tmp_path, family
):
    base = with_random_biases(save_model(tmp_path / "base", family))
    entries = ["max_steps=5", "global_batch_size=4", "optimizer.lr=1e-2", "save_every_n_steps=3"]
    whole, broken = (job(*entries, model=base) for _ in range(2))
    torch.testing.assert_close(
        whole.run().weights, broken.crash(at=4).run().weights, atol=0, rtol=0
    )

    write_results(whole.workspace)
    exported = whole.workspace.output / "model"
    assert tensor_shapes(exported) == tensor_shapes(base)
    ours, tokens = load_model(base, parse_settings([]), ALONE), torch.arange(40)[None]
    ours.load_state_dict(whole.weights, strict=False)
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(exported)(tokens).logits,
        ours(tokens, example_lengths=[40], use_cache=False).logits,
        atol=1e-4,
        rtol=0,
    )


@each_special_family
def test_the_default_adapter_reaches_every_kind_of_layer_and_loads_in_peft(job, tmp_path, family):
    base = with_random_biases(save_model(tmp_path / "base", family))
    run = job("max_steps=3", "model.lora_rank=4", "optimizer.lr=3e-2", model=base).run()
    write_results(run.workspace)
    assert_adapter_matches_model(base, run.workspace.output)
    assert tensor_shapes(run.workspace.output / "model") == tensor_shapes(base)
    trained = " ".join(run.weights)
    assert ("experts.gate_up_proj" in trained) == bool(FAMILIES[family].experts)
    assert ("in_proj_qkv" in trained) == FAMILIES[family].linear_attention

    ours, tokens = load_model(base, parse_settings(run.entries), ALONE), torch.arange(40)[None]
    ours.load_state_dict(run.weights, strict=False)
    plain = AutoModelForCausalLM.from_pretrained(base)
    torch.testing.assert_close(
        PeftModel.from_pretrained(plain, run.workspace.output / "adapter")(tokens).logits,
        ours(tokens, example_lengths=[40], use_cache=False).logits,
        atol=1e-4,
        rtol=0,
    )
    workload = Workload(Shape.of(ours.config.to_dict()), parse_settings(run.entries), Topology())
    assert workload.adapter_parameters == sum(map(torch.numel, run.weights.values()))


@pytest.mark.parametrize("family", [name for name in FAMILIES if not FAMILIES[name].experts])
def test_lora_on_all_linear_layers_is_pefts(tmp_path, family):
    settings = parse_settings(["model.lora_target_modules=all-linear"])
    ours = load_model(save_model(tmp_path, family), settings, ALONE)
    trained = {name: p for name, p in ours.named_parameters() if p.requires_grad}
    for parameter in trained.values():
        torch.nn.init.normal_(parameter, std=0.1)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    inject_adapter_in_model(LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"), theirs)
    theirs.load_state_dict(ours.state_dict())
    tokens = torch.arange(30)[None]
    hidden = ours.model(tokens, example_lengths=[30], use_cache=False)[0]
    hidden.square().sum().backward()  # fails if an adapter wrote in place over a saved tensor
    torch.testing.assert_close(hidden, theirs.model(tokens)[0], atol=1e-4, rtol=1e-4)
    workload = Workload(Shape.of(ours.config.to_dict()), settings, Topology(), Batch(30, 0, 30))
    assert workload.adapter_parameters == sum(p.numel() for p in trained.values())


@each_family
def test_the_estimate_of_activations_is_what_autograd_saves(tmp_path, family):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "head_dim": 16, "num_hidden_layers": 8}
    sizes |= {"layer_types": None} if "layer_types" in FEATURES.get(family, {}) else {}
    settings = parse_settings(["enable_activation_checkpointing=false"])
    model = load_model(save_model(tmp_path, family, **sizes), settings, ALONE)
    weights, saved = {parameter.data_ptr() for parameter in model.parameters()}, {}

    def keep(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    with saved_tensors_hooks(keep, lambda tensor: tensor):
        model.model(torch.arange(200)[None], example_lengths=[200], use_cache=False)
    workload = Workload(Shape.of(model.config.to_dict()), settings, Topology(), Batch(200, 0, 200))
    assert workload._kept_for_backward * 200 == pytest.approx(sum(saved.values()), rel=0.2)
