"""transformers' `Trainer` on a model that Shunter fetches. It goes on after an eviction.

It runs on the cluster if there is a kubeconfig, and here otherwise.
"""

from shunter import CustomTrainer, HuggingFaceModelInitializer, Initializer, TrainerClient

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


def train(steps):
    import os
    from pathlib import Path

    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        Trainer,
        TrainingArguments,
        default_data_collator,
    )

    from shunter.callback import ShunterCallback

    workspace = Path(os.environ["SHUNTER_WORKSPACE"])
    tokenizer = AutoTokenizer.from_pretrained(workspace / "model")
    tokens = tokenizer(" ".join(f"{n} squared is {n * n}." for n in range(200))).input_ids
    rows = [tokens[start : start + 32] for start in range(0, len(tokens) - 32, 32)]
    arguments = TrainingArguments(
        str(workspace / "checkpoints"),
        max_steps=steps,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_total_limit=2,
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(workspace / "model", dtype="float32"),
        arguments,
        data_collator=default_data_collator,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        processing_class=tokenizer,
        callbacks=[ShunterCallback()],
    )
    if checkpoint := ShunterCallback.last_checkpoint(arguments.output_dir):
        print(f"Going on from {checkpoint}")
    trainer.train(checkpoint)
    trainer.save_model(str(workspace / "output/model"))


def submit(client, model, steps=20, options=()):
    trainer = CustomTrainer(train, {"steps": steps})
    return client.train(initializer=Initializer(model=model), trainer=trainer, options=options)


if __name__ == "__main__":
    client = TrainerClient()
    name = submit(client, HuggingFaceModelInitializer(MODEL))
    print(client.wait_for_job_status(name).status)
    print(f"Fetch the model with: shunter results {name} DIRECTORY")
