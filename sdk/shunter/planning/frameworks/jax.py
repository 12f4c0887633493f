"""The `jax` policy: gives each node the arguments of `jax.distributed.initialize`."""

from shunter.api.names import MASTER_PORT
from shunter.planning.draft import JobDraft, set_env, set_values
from shunter.planning.frameworks.base import NODE_INDEX, Framework, add_shared_memory, open_port


class Jax(Framework):
    """JAX, with one process for each node. As in Kubeflow, a job may override its variables."""

    def configure(self, draft: JobDraft) -> None:
        step = draft.trainer
        variables = {
            "JAX_NUM_PROCESSES": str(step.pods_per_job),
            "JAX_COORDINATOR_ADDRESS": f"{draft.hostname(step)}:{MASTER_PORT}",
        }
        set_values(step.main, variables)
        set_env(step.main, [{"name": "JAX_PROCESS_ID", "valueFrom": NODE_INDEX}])
        open_port(step, MASTER_PORT)

    def finish(self, draft: JobDraft) -> None:
        add_shared_memory(draft.trainer)
