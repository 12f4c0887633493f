"""The distributed frameworks, by their key in a runtime's `mlPolicy`."""

from shunter.api.errors import InvalidInput, Unsupported
from shunter.api.runtime import Runtime
from shunter.planning.frameworks.base import Framework
from shunter.planning.frameworks.jax import Jax
from shunter.planning.frameworks.mpi import Mpi
from shunter.planning.frameworks.torch import Torch
from shunter.planning.frameworks.xgboost import XGBoost

FRAMEWORKS: dict[str, Framework] = {
    "torch": Torch(),
    "jax": Jax(),
    "xgboost": XGBoost(),
    "mpi": Mpi(),
}


def framework_of(runtime: Runtime) -> Framework:
    """Return the framework that the runtime's `mlPolicy` names, or the plain one if none."""
    policy = runtime.spec.ml_policy or ()
    keys = [key for key, value in policy if key != "num_nodes" and value is not None]
    for key in keys:
        if key not in FRAMEWORKS:
            fix = f"use a {', '.join(FRAMEWORKS)} or plain runtime"
            raise Unsupported(f"mlPolicy.{key}", f"is not supported; {fix}")
    if len(keys) > 1:
        raise InvalidInput("mlPolicy", f"has both {keys[0]} and {keys[1]}; keep one")
    return FRAMEWORKS[keys[0]] if keys else Framework()
