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

from ampc.graph.tensors import Array
from ampc.runtime.casts import cast_into
from ampc.support.errors import AmpcError, one_line

T = TypeVar("T")

_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_MESSAGE_ELEMENTS = 2**19  # so that the temporaries stay in the cache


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
        shard in fp32 and all collect the results, which leaves them the same bits. The array
        is read once and written once.
        """
        longest = -(-min(array.size, _MESSAGE_ELEMENTS) // self.size) * self.size
        sent, received = np.zeros((2, longest), wire.numpy())
        widened = np.empty(longest, array.dtype)
        is_narrow = wire.numpy() != array.dtype
        # A rank without rows holds stale numbers, and 0 * inf is NaN.
        counted = slice(None) if all(shares) else np.flatnonzero(shares)
        weights = np.array(shares, array.dtype)[counted]
        for part in _messages(array):
            length = -(-part.size // self.size) * self.size
            is_sent_as_it_is = length == part.size and not is_narrow
            message, shards = part if is_sent_as_it_is else sent[:length], received[:length]
            if not is_sent_as_it_is:
                cast_into(message[: part.size], part)
            self.comm.Alltoall(self._by_rank(message), self._by_rank(shards))
            if is_narrow:
                cast_into(widened[:length], shards)
            terms = (widened[:length] if is_narrow else shards).reshape(self.size, -1)
            total = np.einsum("r,rn->n", weights, terms[counted])
            if is_narrow:
                cast_into(shards[: total.size], total)
                total = shards[: total.size]
            self.comm.Allgather(total.view(np.uint8), self._by_rank(message))
            if not is_sent_as_it_is:
                cast_into(part, message[: part.size])

    def _by_rank(self, message: Array) -> Array:
        """Its bytes, with a row for each rank."""
        return message.view(np.uint8).reshape(self.size, -1)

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
