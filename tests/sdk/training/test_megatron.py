import pytest

from shunter.api.errors import InvalidInput
from shunter.training.catalogue import known_config
from shunter.training.engines.megatron import MegatronSpec
from shunter.training.objectives import parse_settings
from shunter.training.shape import Shape

QWEN3 = Shape.of(known_config("Qwen/Qwen3-8B"))


def check(*args, shape=QWEN3):
    MegatronSpec().validate(parse_settings(["pretrain=true", *args]), shape)


@pytest.mark.parametrize("shape", [QWEN3, None], ids=["known", "unknown"])
@pytest.mark.parametrize(
    ("refused", "fix", "accepted"),
    [
        (["pretrain=false"], "use a finetune runtime", ["pretrain=true"]),
        (["compile=true"], "remove it", ["compile=false"]),
        (["dtype=fp32"], "use dtype=bf16", ["dtype=bf16"]),
        (
            ["dtype=fp8", "tokenizer.max_seq_len=1000"],
            "set tokenizer.max_seq_len=992",
            ["dtype=fp8", "tokenizer.max_seq_len=992"],
        ),
    ],
)
def test_a_refusal_names_a_fix_that_works(shape, refused, fix, accepted):
    with pytest.raises(InvalidInput, match=fix) as refusal:
        check(*refused, shape=shape)
    assert refusal.value.field == "spec.trainer.args"
    check(*accepted, shape=shape)


def test_fp8_goes_by_the_length_that_the_model_allows():
    short = QWEN3.model_copy(update={"positions": 100})
    with pytest.raises(InvalidInput, match="max_seq_len=96"):
        check("dtype=fp8", "tokenizer.max_seq_len=4096", shape=short)
