"""Each of the loop's fast paths against the plain computation, in values and gradients."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from shunter.training.families import FAMILIES
from shunter.training.objectives import parse_settings
from shunter_steps.data.store import Example
from shunter_steps.models.attention import flash_applies, in_one_call, one_by_one
from shunter_steps.models.build import load_model
from shunter_steps.models.fused_loss import chunked_cross_entropy
from shunter_steps.models.kernels import use_lean_gating
from shunter_steps.models.packing import PackedBatch, Policy
from shunter_steps.models.world import World
from tests.support.tiny import save_model, with_random_biases

ALONE = World(0, 1, torch.device("cpu"))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def with_gradients(output, leaves):
    torch.manual_seed(1)
    return output, torch.autograd.grad(output, leaves, torch.randn(output.shape).to(output))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("trained", [True, False], ids=["trained", "frozen"])
@pytest.mark.parametrize("rows", [1, 8, 100])
def test_the_chunked_loss_is_cross_entropy(rows, trained, dtype, device):
    torch.manual_seed(0)
    hidden = torch.randn(21, 16).to(device, dtype).requires_grad_()
    weight = torch.randn(99, 16).to(device, dtype).requires_grad_(trained)
    labels = torch.randint(99, (21,), device=device)
    labels[[0, 13]] = -100
    leaves = [hidden, weight] if trained else [hidden]
    plain = functional.cross_entropy((hidden @ weight.T).float(), labels, reduction="sum")
    found = with_gradients(chunked_cross_entropy(hidden, weight, labels, rows), leaves)
    rounding = {"atol": 0.03, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(found, with_gradients(plain, leaves), **rounding)
    with torch.no_grad():
        assert chunked_cross_entropy(hidden, weight, labels, rows) == found[0]


def test_lean_gating_is_swiglu_and_keeps_one_tensor_fewer(tiny_model):
    plain = AutoModelForCausalLM.from_pretrained(tiny_model)
    use_lean_gating(ours := copy.deepcopy(plain))
    inputs, results, counts = torch.randn(1, 7, 32, requires_grad=True), [], []
    for mlp in (model.model.layers[0].mlp for model in (ours, plain)):
        kept = []
        with saved_tensors_hooks(lambda t, kept=kept: kept.append(t) or t, lambda t: t):
            output = mlp(inputs)
        counts.append(len({t.data_ptr() for t in kept if t.numel() == 7 * 48}))
        results.append(with_gradients(output, [inputs, *mlp.parameters()]))
    torch.testing.assert_close(*results)
    assert counts == [3, 4]


@pytest.mark.parametrize("dora", ["model.use_dora=false", "model.use_dora=true"])
@pytest.mark.parametrize(
    "entry",
    ["model.lora_alpha=5", "model.lora_dropout=0.3", "model.apply_lora_to_output=true"],
)
def test_adapters_are_pefts_in_names_loss_and_gradients(tmp_path, entry, dora):
    directory = with_random_biases(save_model(tmp_path, "qwen2", tie_word_embeddings=False))
    ours = load_model(directory, settings := parse_settings([entry, dora]), ALONE)
    trained = {name: p for name, p in ours.named_parameters() if p.requires_grad}
    for parameter in trained.values():
        torch.nn.init.normal_(parameter, std=0.1)  # at zero, B would hide A
    theirs = AutoModelForCausalLM.from_pretrained(directory)
    inject_adapter_in_model(LoraConfig(**settings.adapter_config(FAMILIES["qwen2"])), theirs)
    theirs.load_state_dict(ours.state_dict())
    expected = {name: p for name, p in theirs.named_parameters() if p.requires_grad}
    assert list(trained) == list(expected)

    packed = PackedBatch.of([Example(np.arange(40, 70), np.arange(30) > 0)], ALONE.device)
    for training in (True, False):
        torch.manual_seed(0)
        loss = Policy(ours.train(training), packed, torch.float32, ALONE).cross_entropy() / 29
        torch.manual_seed(0)
        plain = theirs.train(training)(packed.tokens, labels=packed.tokens).loss
        torch.testing.assert_close(
            with_gradients(loss, list(trained.values())),
            with_gradients(plain, list(expected.values())),
        )


def example(text, first_target):
    tokens = np.frombuffer(text.encode(), np.uint8).astype(np.uint32)
    return Example(tokens, np.arange(len(tokens)) >= first_target)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("examples", "packed"),
    [
        pytest.param([("sys:ab=c", 7), ("sys:d=ef", 6), ("sys:ag=h", 7)], "sys:ab=cd=efag=h"),
        pytest.param([("same=a", 5), ("same=a", 5)], "same=a=a", id="each-keeps-its-predictor"),
        pytest.param([("long:q=a", 7), ("long", 2)], "long:q=aong", id="up-to-the-first-target"),
        pytest.param([("abc", 1), ("abd", 1)], "abcabd", id="all-targets"),
        pytest.param([("a-b=c", 4), ("d-b=c", 4)], "a-b=cd-b=c", id="alike-only-later"),
    ],
)
def test_a_shared_prefix_is_computed_once_and_changes_nothing(tmp_path, examples, packed, device):
    world, examples = World(0, 1, torch.device(device)), [example(*each) for each in examples]
    directory = save_model(tmp_path, "mistral", sliding_window=6)
    model = load_model(directory, parse_settings(["dtype=fp32"]), world)
    together = PackedBatch.of(examples, world.device)
    assert bytes(together.tokens[0].tolist()).decode() == packed
    apart = [PackedBatch.of([each], world.device) for each in examples]
    found, expected = (
        with_gradients(
            sum(Policy(model, batch, torch.float32, world).cross_entropy() for batch in batches),
            list(model.parameters()),
        )
        for batches in ([together], apart)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_packed_batch_has_the_bounds_that_flash_attention_takes():
    examples = [Example(np.zeros(n, np.uint32), np.arange(n) > 0) for n in (3, 9, 2)]
    bounds = PackedBatch.of(examples, ALONE.device).bounds
    assert (bounds.tolist(), bounds.dtype) == ([0, 3, 12, 14], torch.int32)


def test_attention_in_one_call_compiles_once_for_all_lengths():
    """On the meta device, which checks the call and the shapes without a GPU."""
    compiled = torch.compile(in_one_call, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, tokens, examples in (("default", 14, 3), ("fail_on_recompile", 57, 6)):
        query = torch.empty(1, 4, tokens, 8, device="meta", requires_grad=True)
        key, value = (torch.empty(1, 2, tokens, 8, device="meta").requires_grad_() for _ in "kv")
        bounds = torch.empty(examples + 2, dtype=torch.int32, device="meta")
        with torch.compiler.set_stance(stance):
            output = compiled(query, key, value, bounds, tokens - 5, None, None)
        output.sum().backward()
        assert (output.shape, key.grad.shape) == ((1, tokens, 4, 8), key.shape)


@needs_gpu
@pytest.mark.parametrize("window", [None, 16])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_attention_in_one_call_equals_a_call_for_each_example(kv_heads, window):
    config = AutoConfig.for_model("llama", head_dim=64)
    if not flash_applies(config, torch.bfloat16, torch.device("cuda")):
        pytest.skip("this GPU has no FlashAttention")
    leaves = [
        torch.randn(1, heads, 203, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for heads in (4, kv_heads, kv_heads)
    ]
    bounds = torch.tensor([0, 2, 152, 203], dtype=torch.int32, device="cuda")
    exact = one_by_one(*(leaf.float() for leaf in leaves), [2, 150, 51], 0.2, window)
    torch.testing.assert_close(
        with_gradients(in_one_call(*leaves, bounds, 150, 0.2, window), leaves),
        with_gradients(exact.bfloat16(), leaves),
        atol=0.1,
        rtol=0.03,
    )
