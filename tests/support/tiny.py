"""A real model, small enough to train in a test, and data for it. The data is model-written."""

import json

import pytest

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Answers differ a lot in length, so a mean of means would not match the mean over tokens.
ROWS = [
    {"instruction": f"Count to {n}.", "input": "", "output": " ".join(map(str, range(1, n + 1)))}
    for n in (3, 17, 1, 9, 25, 2, 12, 6, 20, 4, 14)
]


def save_tokenizer(directory, template=CHATML):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(directory)
    return tokenizer


def save_bpe_tokenizer(directory, template=CHATML, digits=r"\p{N}", bos=None):
    """A tokenizer of Qwen's kind, or with `digits` and `bos` of Llama 3's. It has 300 tokens."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    words = Regex(PRETOKENIZE_REGEX.replace(r"|\p{N}|", f"|{digits}|"))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(words, "isolated"), as_bytes]
    )
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=296, initial_alphabet=alphabet, show_progress=False)
    text = "Count to 2024, and then tell the user what the weather in the capital is like today."
    core.train_from_iterator([text, *(row["output"] for row in ROWS)], trainer)
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", bos or "<|endoftext|>"])
    core.add_tokens(["<tool_call>"])
    if bos:
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, 298)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", bos_token=bos
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(directory)
    return tokenizer


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
# What sets a family apart, at a size where the test's examples feel it.
FEATURES = {
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 16,
        "query_pre_attn_scalar": 12,
        "final_logit_softcapping": 3.0,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": _LINEAR
    | _EXPERTS
    | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 16},
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 24, "norm_topk_prob": True},
}


def tiny_sizes(family):
    """The vocabulary is odd, so that two ranks hold shards of unequal size."""
    shape = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    shape |= {"max_position_embeddings": 512, "initializer_range": 0.2, "tie_word_embeddings": True}
    shape |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": 257}
    return shape | FEATURES.get(family, {})


def save_model(directory, family="llama", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **tiny_sizes(family) | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    save_tokenizer(directory)
    return directory


def without_weights(directory):
    (directory / "model.safetensors").unlink()
    return directory


def with_context(directory, tokens):
    """Each byte is a token, so a prompt with tools is long."""
    config = json.loads((directory / "config.json").read_bytes())
    (directory / "config.json").write_text(json.dumps(config | {"max_position_embeddings": tokens}))
    return directory


def with_random_biases(directory):
    """transformers starts them at zero, which would hide a fault in how they are scaled."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(directory / "model.safetensors")
    tensors = {
        n: torch.randn_like(t) if n.endswith("bias") else t.clone() for n, t in tensors.items()
    }
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    return directory


def with_tensors(directory, change):
    """`change` edits the model's tensors, by name, in place."""
    from safetensors.torch import load_file, save_file

    tensors = {name: t.clone() for name, t in load_file(directory / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    return directory


def with_own_head(directory):
    """An output layer of its own, though config.json says that it is tied."""

    def add(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)

    return with_tensors(directory, add)


def with_untrained_closing_token(directory):
    """As in a base model: the template's tokens and an unused one share a row. 0 ends a text."""

    def share(tensors):
        head = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
        head[256:258] = head[258]

    (directory / "generation_config.json").write_text('{"eos_token_id": 0}')
    return with_tensors(directory, share)


def save_rows(path, rows=ROWS):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def plain_loss(model, tokenizer, rows, **options):
    """transformers' own loss on a padded batch, with the prompts masked."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    inputs, labels = [], []
    for row in rows:
        question = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        turns.append({"role": "assistant", "content": row["output"]})
        tokens = tokenizer.apply_chat_template(turns)["input_ids"]
        inputs.append(torch.tensor(tokens))
        labels.append(torch.tensor([-100] * len(prompt) + tokens[len(prompt) :]))
    return model(
        input_ids=pad_sequence(inputs, batch_first=True),
        attention_mask=pad_sequence([torch.ones_like(t) for t in inputs], batch_first=True),
        labels=pad_sequence(labels, batch_first=True, padding_value=-100),
        **options,
    ).loss


def assert_adapter_matches_model(base, results):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Real text: on arbitrary tokens, a real model's logits magnify fp32's rounding a hundredfold.
    turns = [{"role": "user", "content": "Give three tips for staying healthy."}]
    tokenizer = AutoTokenizer.from_pretrained(results / "model")
    tokens = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        merged, report = AutoModelForCausalLM.from_pretrained(
            results / "model", output_loading_info=True
        )
        original = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        before = original(tokens).logits
        with_adapter = PeftModel.from_pretrained(original, results / "adapter")
        adapted, after = with_adapter(tokens).logits, merged(tokens).logits
    torch.testing.assert_close(merged.state_dict(), with_adapter.merge_and_unload().state_dict())
    gap, change = (after - adapted).abs().max().item(), (after - before).abs().max().item()
    assert not any(report.values())
    assert gap < 1e-3
    assert change > 0.1
    return gap, change


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny-model"))
