"""The processes of a data-parallel job. One process alone is a job too, and needs no MPI."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from ampc.graph.tensors import Array, convert_array
from ampc.support.errors import AmpcError, one_line

T = TypeVar("T")

_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_MESSAGE_ELEMENTS = 2**24  # bounds the temporaries, and keeps counts within MPI's 32 bits


class JobError(AmpcError):
    """Bad input that every rank has learnt of, so that all can stop in good order."""


class Ranks:
    """The few collective operations that training needs, on an mpi4py communicator or alone."""

    def __init__(self, comm: Any = None) -> None:
        if comm is not None and not hasattr(comm, "Alltoall"):
            raise AmpcError(f"comm must be an mpi4py communicator, not {type(comm).__name__}")
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        hosts = self.gather(platform.node())
        self.local_rank = hosts[: self.rank].count(hosts[self.rank])
        self.local_size = hosts.count(hosts[self.rank])

    @classmethod
    def of_launcher(cls) -> Ranks:
        """All that mpiexec started, or this process alone."""
        sizes = [os.environ.get(name, "") for name in _LAUNCHER_SIZES]
        launched = max((int(size) for size in sizes if size.isdecimal()), default=0)
        if launched <= 1 and (launched or "PMIX_RANK" not in os.environ):
            return cls()
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise AmpcError(
                f"training under mpiexec needs mpi4py and an MPI library ({one_line(error)}); "
                "install ampc[mpi]"
            ) from None
        if MPI.COMM_WORLD.Get_size() < launched:
            raise AmpcError(
                f"mpiexec started {launched} processes, but mpi4py sees "
                f"{MPI.COMM_WORLD.Get_size()}; use the mpiexec of the library that mpi4py loads"
            )
        return cls(MPI.COMM_WORLD)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, item: T) -> list[T]:
        """Every rank's ``item``, in the order of the ranks."""
        return [item] if self.size == 1 else list(self.comm.allgather(item))

    def from_leader(self, item: T) -> T:
        shared: T = item if self.size == 1 else self.comm.bcast(item)
        return shared

    def broadcast(self, array: Array) -> None:
        """Fill a contiguous array with the leader's."""
        if self.size > 1:
            for part in _messages(array):
                self.comm.Bcast(part.view(np.uint8))

    def average(self, array: Array, shares: Sequence[float], wire: ir.DataType) -> None:
        """Replace a contiguous array with the sum of each rank's times its share.

        MPI has no 16-bit sum, and may add in another order on each rank. So each rank sums one
        shard in fp32 and all collect the results, which leaves them the same bits.
        """
        for part in _messages(array):
            outgoing = np.zeros((self.size, -(-part.size // self.size)), wire.numpy())
            outgoing.reshape(-1)[: part.size] = convert_array(part, wire)
            incoming = np.empty_like(outgoing)
            self.comm.Alltoall(outgoing.view(np.uint8), incoming.view(np.uint8))
            total = np.zeros(outgoing.shape[1], array.dtype)
            with np.errstate(over="ignore", invalid="ignore"):
                for share, shard in zip(shares, incoming, strict=True):
                    if share:  # a rank without rows holds stale numbers, and 0 * inf is NaN
                        total += share * shard.astype(total.dtype)
            self.comm.Allgather(convert_array(total, wire).view(np.uint8), outgoing.view(np.uint8))
            part[:] = outgoing.reshape(-1)[: part.size]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If any rank meets bad input in this block, which must not communicate, all raise."""
        message = None
        try:
            yield
        except AmpcError as error:
            if self.size == 1:
                raise
            message = str(error)
        messages = self.gather(message)
        for rank, message in enumerate(messages):
            if message is not None:
                is_own = rank > 0 and len(set(messages)) > 1
                raise JobError(f"rank {rank}: {message}" if is_own else message)

    @contextlib.contextmanager
    def aborting(self, explain: Callable[[BaseException], int]) -> Iterator[None]:
        """End the whole job if this rank fails, since the others would wait for it for ever.

        ``explain`` prints the error and returns the job's exit status.
        """
        try:
            yield
        except BaseException as error:
            if self.size == 1 or isinstance(error, JobError):
                raise
            status = explain(error)
            sys.stderr.flush()
            self.comm.Abort(status)
            os._exit(status)  # Abort may return before the launcher has ended this process


def _messages(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    for start in range(0, flat.size, _MESSAGE_ELEMENTS):
        yield flat[start : start + _MESSAGE_ELEMENTS]
