"""The `xgboost` policy: tells each node where the tracker is. The first node's code starts it."""

from shunter.api.names import MASTER_PORT
from shunter.planning.draft import JobDraft, set_env, set_values
from shunter.planning.frameworks.base import NODE_INDEX, Framework, add_shared_memory, open_port
from shunter.planning.resources import gpu_count

TRACKER_PORT_VARIABLE = "DMLC_TRACKER_PORT"


class XGBoost(Framework):
    """XGBoost's collective, with one worker for each GPU, or else for each node."""

    reserved = ("DMLC_TRACKER_URI", TRACKER_PORT_VARIABLE, "DMLC_TASK_ID", "DMLC_NUM_WORKER")

    def configure(self, draft: JobDraft) -> None:
        step = draft.trainer
        variables = {
            "DMLC_TRACKER_URI": draft.hostname(step),
            TRACKER_PORT_VARIABLE: str(MASTER_PORT),
            "DMLC_NUM_WORKER": str(step.pods_per_job * max(1, gpu_count(step.main))),
        }
        set_values(step.main, variables)
        set_env(step.main, [{"name": "DMLC_TASK_ID", "valueFrom": NODE_INDEX}])
        open_port(step, MASTER_PORT)

    def finish(self, draft: JobDraft) -> None:
        add_shared_memory(draft.trainer)
