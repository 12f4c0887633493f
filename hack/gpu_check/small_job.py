"""The job of the correctness parts: a small random Qwen3, its tokenizer and a chat dataset."""

import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from shunter.training.settings import Settings
from shunter_steps.core.workspace import Workspace
from shunter_steps.prepare.__main__ import prepare

# The same on a CPU and a GPU, so that tolerances carry over. Heads are grouped and of a real
# model's size, so the same attention kernels run. Every width is a multiple of 16, as fp8 needs.
_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 272,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
OTHER_FAMILIES: dict[str, dict[str, object]] = {
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64},
    "gpt_oss": {"num_local_experts": 8, "sliding_window": 64},
    "qwen3_5_moe_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 16,
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    },
}
"""Between them, they have sliding windows, sinks, linear attention and both kinds of experts."""
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ROWS = 24


def prepared_workspace(directory: Path, settings: Settings, family: str = "qwen3") -> Workspace:
    torch.set_num_threads(1)  # other parts are running too
    workspace = Workspace(directory)
    end = save_tokenizer(workspace.model)
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, **_SIZES, **OTHER_FAMILIES.get(family, {}), eos_token_id=end
    )
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(workspace.model)
    workspace.dataset.mkdir()
    draw = random.Random(0)
    rows = [_row(draw) for _ in range(_ROWS)]
    if settings.objective == "dpo":
        rows = [
            {
                "prompt": row["instruction"],
                "chosen": row["output"],
                "rejected": _row(draw)["output"],
            }
            for row in rows
        ]
    (workspace.dataset / "rows.json").write_text(json.dumps(rows))
    prepare(workspace, settings)
    return workspace


def save_tokenizer(directory: Path) -> int:
    """Save a tokenizer of bytes, and return its EOS token."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(directory)
    return int(tokenizer.eos_token_id)


def _row(draw: random.Random) -> dict[str, str]:
    """A row of 30 to 300 tokens, so that examples end inside attention's tiles and beyond them."""
    first, count = draw.randrange(100), draw.choice([1, 2, 4, 6, 10, 16, 70])
    answer = " ".join(map(str, range(first, first + count)))
    return {"instruction": f"Count from {first}.", "output": answer}
