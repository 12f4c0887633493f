"""The variables and the mount that the torch policy adds."""

RESERVED = (
    "PET_NNODES",
    "PET_NPROC_PER_NODE",
    "PET_NODE_RANK",
    "PET_MASTER_ADDR",
    "PET_MASTER_PORT",
)

SHARED_MEMORY = "/dev/shm"
