"""A plain PyTorch loop that saves when it is evicted, and goes on from there.

It runs on the cluster if there is a kubeconfig, and here otherwise.
"""

from shunter import CustomTrainer, TrainerClient
from shunter.options import Annotations


def train(steps, seconds_per_step):
    import os
    import signal
    import sys
    import time
    from pathlib import Path

    import torch
    import torch.distributed as dist

    from shunter import update_trainjob_status

    dist.init_process_group("gloo")
    workspace, signals = Path(os.environ["SHUNTER_WORKSPACE"]), []
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.05), 1
    if (checkpoint := workspace / "checkpoint.pt").exists():
        first, weights = torch.load(checkpoint)
        model.load_state_dict(weights)
        print(f"Going on from step {first}")
    signal.signal(signal.SIGTERM, lambda *_: signals.append(True))

    for step in range(first, steps + 1):
        inputs = torch.randn(16, 8)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(seconds_per_step)
        dist.all_reduce(stops := torch.tensor(len(signals)))  # only one pod may be evicted
        if dist.get_rank() == 0:
            update_trainjob_status(100 * step // steps, metrics={"step": step, "loss": loss.item()})
            if stops:
                torch.save((step + 1, model.state_dict()), draft := workspace / "draft.pt")
                draft.replace(checkpoint)
        if stops:
            dist.barrier()
            sys.exit(143)  # with 0, Kubernetes could count this pod as done

    if dist.get_rank() == 0:
        (workspace / "output").mkdir(exist_ok=True)
        torch.save(model.module.state_dict(), workspace / "output/model.pt")
    dist.destroy_process_group()


def submit(client, steps=200, nodes=2):
    arguments = {"steps": steps, "seconds_per_step": 0.05}
    trainer = CustomTrainer(train, arguments, num_nodes=nodes)
    return client.train(trainer=trainer, options=[Annotations({"shunter/storage-size": "1Gi"})])


if __name__ == "__main__":
    client = TrainerClient()
    print(client.wait_for_job_status(name := submit(client)).status)
    print(f"Fetch the model with: shunter results {name} DIRECTORY")
