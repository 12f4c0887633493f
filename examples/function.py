"""Runs a function on two nodes: on the cluster if there is a kubeconfig, and here otherwise."""

from shunter import CustomTrainer, TrainerClient


def add_ranks(start):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor([start + dist.get_rank()])
    dist.all_reduce(total)
    print(f"total {total.item()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    client = TrainerClient()
    name = client.train(trainer=CustomTrainer(add_ranks, {"start": 10}, num_nodes=2))
    for line in client.get_job_logs(name, follow=True):
        print(line)
    print(client.wait_for_job_status(name).status)
    client.delete_job(name)
