"""The training loop. `torchrun` starts one process of it per device."""
