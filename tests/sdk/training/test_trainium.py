import pytest

from shunter.api.errors import InvalidInput
from shunter.training.engines.trainium import TrainiumSpec
from shunter.training.objectives import parse_settings
from shunter.training.shape import Shape

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "intermediate_size": 128,
    "vocab_size": 256,
    "max_position_embeddings": 4100,
}


def check(*entries: str, config: dict | None = LLAMA) -> None:
    TrainiumSpec().validate(
        parse_settings(["pretrain=true", *entries]), config and Shape.of(config)
    )


@pytest.mark.parametrize("config", [LLAMA, None], ids=["known-model", "unknown-model"])
@pytest.mark.parametrize(
    ("wrong", "fix", "right"),
    [
        ("pretrain=false", "set objective=pretrain", "objective=pretrain"),
        ("dtype=fp8", "use bf16 or fp32", "dtype=bf16"),
        ("parallel.pipeline=2", "use parallel.tensor", "parallel.pipeline=1"),
        ("compile=true", "remove it", "compile=false"),
        ("tokenizer.max_seq_len=1001", "max_seq_len=1000", "tokenizer.max_seq_len=1000"),
        ("tokenizer.max_seq_len=3", "max_seq_len=8", "tokenizer.max_seq_len=8"),
    ],
)
def test_a_setting_is_refused_with_a_fix_that_works(wrong, fix, right, config):
    with pytest.raises(InvalidInput, match=fix) as refusal:
        check("parallel.tensor=8", wrong, config=config)
    assert refusal.value.field == "spec.trainer.args"
    check("parallel.tensor=8", right, config=config)


def test_the_length_that_counts_is_the_one_that_the_model_allows():
    with pytest.raises(InvalidInput, match=r"4100 tokens; set tokenizer\.max_seq_len=4096"):
        check("parallel.tensor=8", "tokenizer.max_seq_len=8192")
