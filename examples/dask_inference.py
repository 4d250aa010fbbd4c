"""Batch inference on Dask's distributed scheduler: compile once, send the model to each worker once.

    python examples/dask_inference.py model.onnx inputs.npz outputs.npz --batch 32

`inputs.npz` holds each input by name, with one sample to a row. Workers need `relax-core[llvm]`, and
neither the model's file nor a frontend. Without `--scheduler`, a cluster is started on this machine.
"""

import argparse
from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np
from distributed import Client, LocalCluster

import relax

LOOPBACK = "127.0.0.1"


def predict(client: Client, model: relax.Model, inputs: Mapping[str, np.ndarray], batch: int) -> list:
    """The model's outputs for all rows of `inputs`, in their order."""
    # As an argument of each task, the model and its weights would travel with every batch.
    remote = client.scatter(model, broadcast=True, hash=False)
    rows = len(next(iter(inputs.values())))
    batches = [
        {name: array[start : start + batch] for name, array in inputs.items()}
        for start in range(0, max(rows, 1), batch)
    ]
    futures = [client.submit(relax.Model.run, remote, part, pure=False) for part in client.scatter(batches)]
    return [np.concatenate(parts) for parts in zip(*client.gather(futures))]


def local_cluster(workers: int) -> LocalCluster:
    """Processes on this machine, each computing on one thread, that only this machine can reach."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        env={"RELAX_NUM_THREADS": "1"},
        host=LOOPBACK,
        dashboard_address=f"{LOOPBACK}:0",
        worker_dashboard_address=f"{LOOPBACK}:0",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="an ONNX file, or a .rlx file")
    parser.add_argument("inputs", help="a .npz file")
    parser.add_argument("outputs", help="the .npz file to write")
    parser.add_argument("--batch", type=int, default=32, help="rows in a task")
    parser.add_argument("--workers", type=int, default=2, help="the size of the local cluster")
    parser.add_argument("--scheduler", help="the address of a running cluster")
    parser.add_argument("--target", help="such as 'llvm -mcpu=x86-64-v3', if the workers' CPUs differ")
    options = parser.parse_args()
    if min(options.batch, options.workers) < 1:
        parser.error("--batch and --workers must be positive")

    saved = options.model.endswith(".rlx")
    model = relax.load(options.model) if saved else relax.compile(options.model, options.target)
    with ExitStack() as stack:
        cluster = options.scheduler or stack.enter_context(local_cluster(options.workers))
        client = stack.enter_context(Client(cluster))
        outputs = predict(client, model, dict(np.load(options.inputs)), options.batch)
    np.savez(options.outputs, **{spec.name: array for spec, array in zip(model.outputs, outputs)})


if __name__ == "__main__":
    main()
