import json
import math
from collections import Counter

import pytest
import yaml
from transformers import AutoModelForCausalLM

from tests.support.cluster_finetune import s3_secret
from tests.support.commands import ROOT, read_metrics
from tests.support.tiny import save_model


@pytest.mark.acceptance
def test_a_pipeline_over_two_nodes_learns_real_text(namespace, cluster, s3, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "initializer_range": 0.02}
    # Its end, which is held out, has most of its capitals and then a form to fill in.
    terms = (ROOT / "LICENSE").read_text().lower().partition("end of terms")[0]
    text = " ".join(terms.split()).encode()
    job = yaml.safe_load((ROOT / "examples/pretrain.yaml").read_text())
    job["spec"]["initializer"]["model"]["storageUri"] = s3.put_folder(
        "small-qwen3", save_model(tmp_path, "qwen3", **sizes)
    )
    job["spec"]["initializer"]["dataset"]["storageUri"] = s3.put("texts/licence.txt", text)
    job["spec"]["trainer"]["args"] += [
        "max_steps=100",
        "tokenizer.max_seq_len=64",
        "optimizer.lr=3e-3",
        "dataset.held_out=0.1",
    ]
    namespace.restrict()
    namespace.apply(s3_secret(cluster, s3), job)
    namespace.wait("pretrain", phase="Complete", seconds=300)

    volume = namespace.volume("initializer-pretrain")
    summary = json.loads((volume / "output/summary.json").read_text())
    entropy = -sum(n / len(text) * math.log(n / len(text)) for n in Counter(text).values())
    print(f"\nheld-out loss {summary['held_out_loss']:.3f}, unigram entropy {entropy:.3f}")
    assert summary["held_out_loss"] < entropy < read_metrics(volume / "output")[0]
    assert summary["parallel"] == {"data": 1, "tensor": 1, "pipeline": 2}
    assert {pod["spec"]["nodeName"] for pod in namespace.pods("node", "pretrain")} == {
        "node1",
        "node2",
    }
    assert not list(volume.glob("model/*.safetensors"))
    assert not any(
        AutoModelForCausalLM.from_pretrained(volume / "output/model", output_loading_info=True)[
            1
        ].values()
    )
