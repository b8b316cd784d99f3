"""Run by test_ranks.py under mpiexec. Each rank pickles what it saw into the folder given."""

import pickle
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import ampc
from ampc.support.errors import AmpcError
from models import samples
from tests.runtime.steps import batch, compiled, normalized, rows_of

RANK = MPI.COMM_WORLD.Get_rank()
SETTINGS = {
    "O0": {"level": "O0"},
    "float16": {"level": "O2"},
    "bfloat16": {"level": "O2", "dtype": "bfloat16"},
    "master_grad": {"level": "O2", "master_grad": True},
}


class Tapped:
    """The communicator, noting how many bytes of gradients it sends."""

    sent = 0

    def __getattr__(self, name):
        return getattr(MPI.COMM_WORLD, name)

    def Alltoall(self, outgoing, incoming):
        self.sent += outgoing.nbytes
        MPI.COMM_WORLD.Alltoall(outgoing, incoming)


def joined_batches(settings):
    step, comm = compiled(optimizer=ampc.optim.Momentum(0.1), **settings), Tapped()
    shared, alone = ampc.Trainer(step, "cpu", comm=comm), ampc.Trainer(step, "cpu")
    start, losses = alone.parameters(), []
    for seed, (rows, cut) in enumerate([(16, 8), (16, 3), (1, 1)]):
        feeds = batch(rows, seed)
        own = rows_of(feeds, slice(cut, None) if RANK else slice(cut))
        losses.append((shared.step([own] * bool(len(own["x"]))).loss, alone.step(feeds).loss))
    return {
        "start": start,
        "shared": shared.parameters(),
        "alone": alone.parameters(),
        "losses": losses,
        "bytes_per_gradient": comm.sent / 3 / sum(array.size for array in start.values()),
    }


def mishaps(folder):
    step = compiled(normalized(), init_loss_scaling=128)
    trainer = ampc.Trainer(step, "cpu", comm=MPI.COMM_WORLD)
    seen, feeds = {"start": trainer.parameters()}, batch(seed=RANK)
    seen["overflow"] = trainer.step(feeds | {"x": feeds["x"] * np.float32(1e6 if RANK else 1)})
    try:
        trainer.step({"x": feeds["x"]} if RANK else feeds)
    except AmpcError as error:
        seen["error"] = str(error)
    seen["after"] = trainer.parameters()
    trainer.step(feeds)
    seen["state"] = {name: trainer._read(name).copy() for name in step.state}
    trainer.save(folder / f"checkpoint{RANK}")
    trainer.step(feeds)
    trainer.load(folder / f"checkpoint{RANK}")
    seen["loaded"] = {name: trainer._read(name).copy() for name in step.state}
    return seen


def main(folder):
    seen = {name: joined_batches(settings) for name, settings in SETTINGS.items()}
    with_dropout = ampc.Trainer(compiled(samples.mlp()), "cpu", comm=MPI.COMM_WORLD)
    with_dropout.learning_rate = 0
    # The same batch and state, on one rank at a time: only the mask can differ.
    seen["masked"] = [with_dropout.step([batch()] * (turn == RANK)).loss for turn in range(2)]
    (folder / f"rank{RANK}").write_bytes(pickle.dumps(seen | mishaps(folder)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
