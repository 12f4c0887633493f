# Runs a script of your own on the 32 cores of a trn1.32xlarge, after compiling its graphs.
# Put longer scripts in an image based on Shunter's: `command: [torchrun, /app/train.py]`.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: trainium-script
spec:
  runtimeRef:
    name: trainium-distributed
  trainer:
    command:
      - torchrun
      - --no-python
      - python
      - -c
      - |
        import os
        import torch
        import torch_xla
        import torch_xla.core.xla_model as xm
        import torch_xla.distributed.xla_backend

        torch.distributed.init_process_group("xla")
        device, rank = torch_xla.device(), torch.distributed.get_rank()
        torch.manual_seed(0)
        model = torch.nn.Linear(16, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        torch.manual_seed(1 + rank)

        # The compile run only needs to see each graph.
        steps = 3 if os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") == "1" else 200
        for step in range(steps):
            inputs = torch.randn(64, 16).to(device)
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            loss.backward()
            xm.optimizer_step(optimizer)
            optimizer.zero_grad()
            torch_xla.sync()

        output = os.environ.get("SHUNTER_WORKSPACE", "/workspace") + "/output"
        os.makedirs(output, exist_ok=True)
        xm.save(model.state_dict(), f"{output}/model.pt")
