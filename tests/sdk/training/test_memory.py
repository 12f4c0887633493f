import re
from dataclasses import replace

import pytest
import yaml

from shunter.cli.plan import estimate
from shunter.training.catalogue import known_config, shipped_names
from shunter.training.engines.torchtune import TorchtuneSpec, TuneWorkload
from shunter.training.fit import misfit, named_device
from shunter.training.memory import GIB, Batch, Workload
from shunter.training.objectives import parse_settings
from shunter.training.shape import Shape
from shunter.training.topology import Topology
from tests.support.builders import planned, train_job
from tests.support.commands import ROOT

PACKED = "batch_size=2 tokenizer.max_seq_len=4096 dataset.packed=True optimizer.fused=True"
CHECKPOINTED = "compile=True enable_activation_checkpointing=True"
PLAIN_LOSS = "loss._component_=torch.nn.CrossEntropyLoss"
ONE_GPU = Topology(on_gpus=True)


# From the table of optimizations in torchtune's README: Llama 3.2 3B on one A100.
@pytest.mark.parametrize(
    ("entries", "published"),
    [
        (PLAIN_LOSS, 60.0),
        (f"compile=True {PLAIN_LOSS}", 51.0),
        ("compile=True", 42.9),
        (CHECKPOINTED, 24.9),
        (f"{CHECKPOINTED} optimizer_in_bwd=True", 23.1),
    ],
)
def test_torchtunes_published_peaks(entries, published):
    settings = TorchtuneSpec().parse_settings(f"{PACKED} {entries}".split())
    workload = TuneWorkload(Shape.of(known_config("meta-llama/Llama-3.2-3B")), settings, ONE_GPU)
    print(f"{workload.device / GIB:.1f} GiB against {published}")
    assert workload.device / GIB == pytest.approx(published, rel=0.2)


@pytest.mark.parametrize(
    ("repository", "published"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", 8_030_261_248),
        ("meta-llama/Llama-3.3-70B-Instruct", 70_553_706_496),
        ("Qwen/Qwen3-0.6B-Base", 596_049_920),
        ("Qwen/Qwen3-32B", 32_762_123_264),
        ("Qwen/Qwen3-30B-A3B", 30_532_122_624),
        ("Qwen/Qwen3-235B-A22B", 235_093_634_560),
        ("openai/gpt-oss-20b", 20_914_757_184),
        ("google/gemma-3-27b-pt", 27_009_002_240),
        ("meta-llama/Llama-3.1-405B", 405_853_388_800),
    ],
)
def test_parameter_counts(repository, published):
    assert Shape.of(known_config(repository)).parameters == pytest.approx(published, rel=1e-3)


@pytest.mark.parametrize("name", [name for name in shipped_names() if "distributed" not in name])
def test_a_runtimes_defaults_fit_its_resources(name):
    plan = planned(train_job(runtime=name))
    found = estimate(plan, "h100" if plan.training.topology.on_gpus else None, None)
    assert found.device
    assert found.verdict is None
    assert found.workload.host < found.workload.topology.memory
    assert found.workload.disk + 5 * GIB < found.storage


def test_only_what_cannot_fit_is_refused_and_each_remedy_fits():
    shape, l4 = Shape.of(known_config("Qwen/Qwen3-8B")), named_device("L4", "")
    full = Workload(shape, parse_settings([]), ONE_GPU)
    verdict = misfit(full, l4)
    settings = verdict.message.partition("What would fit: ")[2].partition("; or ")[0]
    assert verdict.impossible
    assert misfit(replace(full, settings=parse_settings(settings.split())), l4) is None
    advice = misfit(full, h100 := named_device("h100", "")).message
    topology = Topology(on_gpus=True, nodes=int(re.search(r"(\d+) GPUs in all", advice)[1]))
    assert misfit(replace(full, topology=topology), h100) is None

    # Whether this fits depends on the data.
    lora = replace(
        full, settings=parse_settings(["model.lora_rank=8", "tokenizer.max_seq_len=32768"])
    )
    assert not misfit(lora, l4).impossible
    assert misfit(replace(lora, batch=Batch(32768, 32768, 32768)), l4).impossible
    assert misfit(replace(lora, batch=Batch(256, 128, 128)), l4) is None


def test_the_manual_has_each_runtimes_resources():
    manual = (ROOT / "docs/runtimes.md").read_text()
    for row in yaml.safe_load((ROOT / "runtimes/catalogue.yaml").read_text())["runtimes"][4:]:
        gpus = (
            f"{row.get('nodes', 1)} \N{MULTIPLICATION SIGN} {row['gpus']}"
            if "gpus" in row
            else f"1 \N{MULTIPLICATION SIGN} {row['instance']}"
            if "instance" in row
            else "CPU"
        )
        assert (
            f"`{row['name']}` | {gpus} | {row.get('memory', 32)}Gi | {row['storage']}Gi" in manual
        )


def on_one_gpu(name, args, device, gpus=1):
    trainer = {
        "args": args,
        "numNodes": 1,
        "resourcesPerNode": {"limits": {"nvidia.com/gpu": gpus}},
    }
    return estimate(planned(train_job(runtime=name, trainer=trainer)), device, None)


def test_paging_counts_on_one_device_and_offloading_does_not():
    # torchtune's README has this run at 18.9 GiB.
    args = ["compile=True", "dataset.packed=True", "enable_activation_offloading=True"]
    assert on_one_gpu("torchtune-llama3.1-8b", args, "24Gi").workload.device / GIB == pytest.approx(
        18.9, rel=0.2
    )
    assert on_one_gpu("torchtune-llama3.1-70b", [], "h100").verdict.impossible


@pytest.mark.parametrize(
    "name", ["torchtune-llama3.1-8b", "torchtune-llama3.2-1b", "finetune-qwen3-4b"]
)
@pytest.mark.parametrize("gpus", [1, 2])
def test_each_remedy_fits_once_it_is_planned(name, gpus):
    advice = on_one_gpu(name, [], "12Gi", gpus).verdict.message.partition("What would fit: ")[2]
    for remedy in advice.split("; or "):
        count = re.match(r"(\d+) GPUs", remedy)
        device = remedy.removeprefix("the device ") if "device" in remedy else "12Gi"
        args = [word for word in remedy.split() if "=" in word]
        assert on_one_gpu(name, args, device, int(count[1]) if count else gpus).verdict is None, (
            remedy
        )
