import dataclasses
import inspect
import zipfile

import kubeflow.trainer
import kubeflow.trainer.options
import pytest
from kubeflow.trainer.backends.kubernetes.utils import get_args_using_torchtune_config

import shunter
from shunter import CustomTrainer, Runtime, TrainerClient, options
from shunter.client.submission import build_submission, setting_arguments
from shunter.training.catalogue import shipped_runtime
from tests.support.builders import pod_patch
from tests.support.commands import BIN, eventually, run


# examples/function.py runs two nodes in `make test`.
@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.acceptance)])
def test_two_runs_side_by_side(count):
    def total(text):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(value := torch.tensor([dist.get_rank() + 1]))
        print(value.item(), text)
        dist.destroy_process_group()  # or gloo's threads can abort the exit

    client, text = TrainerClient(), "'\"$(HOME) $$ `id`\\"
    trainer = CustomTrainer(total, {"text": text}, num_nodes=count)
    names = [
        client.train(runtime, trainer=trainer)
        for runtime in (None, Runtime(name="torch-distributed"))
    ]
    for name in names:
        assert f"{2 * count - 1} {text}" in list(
            client.get_job_logs(name, f"node-{count - 1}", follow=True)
        )
        job = client.wait_for_job_status(name, polling_interval=0.1)
        assert [(s.name, s.status) for s in job.steps] == [
            (f"node-{n}", "Succeeded") for n in range(count)
        ]
        assert [event.reason for event in client.get_job_events(name)] == ["AllJobsCompleted"]
    assert len(client.list_jobs()) == 2
    assert client.list_jobs("finetune") == []
    client.delete_job(names[0])
    with pytest.raises(RuntimeError, match="there is no job"):
        client.get_job(names[0])


def test_packages_are_installed_beside_the_environment_and_an_error_is_reported(tmp_path):
    wheel = tmp_path / "greeting-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("greeting.py", "WORD = 'hello'")
        archive.writestr(
            "greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n"
        )
        archive.writestr("greeting-1.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        archive.writestr("greeting-1.dist-info/RECORD", "")

    def greet():
        import greeting

        raise ValueError(greeting.WORD)

    client = TrainerClient(shunter.LocalProcessBackendConfig())
    name = client.train(
        trainer=CustomTrainer(
            greet, packages_to_install=[str(wheel), "torch"], env={"PIP_NO_INDEX": "1"}
        )
    )
    with pytest.raises(RuntimeError, match="ValueError: hello"):
        client.wait_for_job_status(name, polling_interval=0.1)
    assert run(BIN / "python", "-c", "import greeting").returncode == 1


def test_running_a_timeout_and_a_suspension():
    client = TrainerClient()
    name = client.train(options=[options.Name("nap"), options.TrainerCommand(["sleep", "600"])])
    assert client.wait_for_job_status(name, {"Running"}, polling_interval=0.1).name == "nap"
    with pytest.raises(TimeoutError, match="TrainJob nap"):
        client.wait_for_job_status(name, timeout=0.2)
    client.suspend_job(name)
    eventually(lambda: client.get_job(name).phase == "Suspended")
    client.resume_job(name)
    client.wait_for_job_status(name, {"Running"}, polling_interval=0.1)


def test_runtimes(capsys):
    client = TrainerClient()
    kinds = {r.name: r.trainer.trainer_type.value for r in client.list_runtimes()}
    for name in ("torch", "jax", "xgboost", "deepspeed", "trainium"):
        assert kinds.pop(f"{name}-distributed") == "CustomTrainer"
    assert len(kinds) == 46
    assert set(kinds.values()) == {"BuiltinTrainer"}
    client.get_runtime_packages(client.get_runtime("torch-distributed"))
    assert "\ntorch==" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"runtime": "fine-tune"}, 'did you mean "finetune"'),
        ({"trainer": CustomTrainer(run), "options": [options.TrainerArgs(["a"])]}, "use func_args"),
        ({}, "set spec.trainer.command"),
        ({"trainer": CustomTrainer(lambda: 1)}, "defined with def"),
        ({"trainer": CustomTrainer(run, {"env": object()})}, "cannot be sent"),
        ({"trainer": CustomTrainer(inspect.getsource, {"wrong": 1})}, "does not fit"),
        ({"runtime": "pretrain", "trainer": CustomTrainer(run)}, "runs its own trainer"),
        ({"trainer": shunter.BuiltinTrainer(shunter.TorchTuneConfig())}, "no trainer of its own"),
        ({"runtime": "finetune", "options": [options.TrainerArgs(["epochs=0"])]}, "epochs"),
    ],
)
def test_bad_input_starts_nothing(arguments, expected):
    client = TrainerClient()
    with pytest.raises(ValueError, match=expected):
        client.train(**arguments)
    assert client.list_jobs() == []


def test_signatures_are_those_of_kubeflows_sdk():
    for name, theirs in inspect.getmembers(kubeflow.trainer.TrainerClient, inspect.isfunction):
        ours = getattr(TrainerClient, name)
        assert list(inspect.signature(ours).parameters) == list(
            inspect.signature(theirs).parameters
        )
    for module, ours in ((kubeflow.trainer, shunter), (kubeflow.trainer.options, options)):
        classes = {
            n: c for n in module.__all__ if dataclasses.is_dataclass(c := getattr(module, n))
        }
        for name, theirs in classes.items():
            wanted = list(inspect.signature(theirs).parameters)
            assert list(inspect.signature(getattr(ours, name)).parameters) == wanted, name


def test_builtin_settings_are_spelled_as_kubeflows_sdk_spells_them():
    def inputs(sdk):
        config = sdk.TorchTuneConfig(
            dtype=sdk.DataType.BF16,
            epochs=2,
            loss=sdk.Loss.CEWithChunkedOutputLoss,
            peft_config=sdk.LoraConfig(lora_rank=4, use_dora=False),
            dataset_preprocess_config=sdk.TorchTuneInstructDataset(
                sdk.DataFormat.JSON, column_map={"input": "q"}
            ),
        )
        return config, sdk.Initializer(sdk.HuggingFaceDatasetInitializer("hf://a/b/c.json"))

    assert setting_arguments(*inputs(shunter)) == get_args_using_torchtune_config(
        *inputs(kubeflow.trainer)
    )


def test_no_credential_is_left_in_the_trainjob():
    def train(token):
        pass

    trainer = CustomTrainer(
        train,
        {"token": "hunter2"},
        packages_to_install=["git+https://me:hunter2@example.com/a"],
        pip_index_urls=[f"https://hunter2{'x' * 2000}@example.com/simple"],
        env={"WANDB_API_KEY": "hunter2", "PLAIN": "shown"},
    )
    pod = {"containers": [{"name": "side", "env": [{"name": "HF_TOKEN", "value": "hunter2"}]}]}

    def patch(job):
        job["spec"]["runtimePatches"] = [pod_patch("node", **pod)]

    initializer = shunter.Initializer(
        model=shunter.HuggingFaceModelInitializer("hf://a@b", None, "hunter2")
    )
    submission = build_submission(
        shipped_runtime("torch-distributed"), initializer, trainer, [patch]
    )
    stored, (keys,) = str(submission.job.manifest()), submission.secrets.values()
    assert "hunter2" not in stored
    assert "shown" in stored
    assert len(keys) == 6
