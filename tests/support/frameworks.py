"""Functions for `CustomTrainer`, which print what two nodes found together."""


def jax_sum():
    import os

    import jax

    jax.distributed.initialize(
        os.environ["JAX_COORDINATOR_ADDRESS"],
        int(os.environ["JAX_NUM_PROCESSES"]),
        int(os.environ["JAX_PROCESS_ID"]),
    )
    own = jax.numpy.array([jax.process_index() + 1])
    print(f"sum {jax.pmap(lambda x: jax.lax.psum(x, 'nodes'), 'nodes')(own)[0]}", flush=True)


def xgboost_model():
    import os

    import numpy as np
    import xgboost

    rank, size = int(os.environ["DMLC_TASK_ID"]), int(os.environ["DMLC_NUM_WORKER"])
    host, port = os.environ["DMLC_TRACKER_URI"], int(os.environ["DMLC_TRACKER_PORT"])
    # With few distinct values, every split of the rows gives the same bins.
    inputs = np.random.default_rng(0).integers(8, size=(400, 5))
    labels = inputs[:, 0] * inputs[:, 1] - inputs[:, 2]

    def fit(rows):
        data = xgboost.DMatrix(inputs[rows], labels[rows])
        return xgboost.train({"nthread": 1, "base_score": 0}, data, 8)

    alone, half = fit(slice(None)), fit(slice(rank, None, size))
    if rank == 0:
        tracker = xgboost.RabitTracker(size, "0.0.0.0", port)
        tracker.start()
    place = {"dmlc_tracker_uri": host, "dmlc_tracker_port": port, "dmlc_task_id": str(rank)}
    with xgboost.collective.CommunicatorContext(**place):
        together = fit(slice(rank, None, size))
    if rank == 0:
        tracker.wait_for()
    wanted = alone.inplace_predict(inputs)
    same = [np.allclose(m.inplace_predict(inputs), wanted, atol=1e-5) for m in (together, half)]
    print(f"{size} workers equal one: {same[0]}, and half of the rows do: {same[1]}", flush=True)


def mpi_sum():
    import socket

    from mpi4py import MPI

    world, version = MPI.COMM_WORLD, MPI.get_vendor()[1][0]
    total, pods = world.allreduce(world.rank + 1), set(world.allgather(socket.gethostname()))
    print(f"sum {total} on {len(pods)} pods with Open MPI {version}", flush=True)


CASES = {
    "jax": (jax_sum, "sum 3"),
    "xgboost": (xgboost_model, "2 workers equal one: True, and half of the rows do: False"),
    "deepspeed": (mpi_sum, "sum 3 on 2 pods with Open MPI 5"),
}
