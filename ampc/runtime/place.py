"""The hardware that one rank of a job takes for itself."""

from __future__ import annotations

import contextlib
import ctypes
import os
from dataclasses import dataclass
from typing import Any

from ampc.runtime.ranks import Ranks
from ampc.runtime.session import DRIVER


@dataclass(frozen=True)
class Place:
    device: str
    index: int = 0
    """Which GPU."""
    threads: int = 0
    """0 leaves the choice to ONNX Runtime."""

    @classmethod
    def of(cls, ranks: Ranks, device: str) -> Place:
        """The ranks on one machine take its GPUs in turn, and share its cores."""
        if ranks.local_size == 1:
            return cls(device)
        index = ranks.local_rank % _gpu_count() if device == "cuda" else 0
        return cls(device, index, max((os.cpu_count() or 1) // ranks.local_size, 1))

    def configure(self, options: Any, cuda_options: dict[str, str]) -> None:
        cuda_options["device_id"] = str(self.index)
        options.intra_op_num_threads = self.threads
        # A pattern is one more block as large as all of a step's temporaries, for each batch shape.
        options.enable_mem_pattern = False


def _gpu_count() -> int:
    count = ctypes.c_int(0)
    with contextlib.suppress(AttributeError):  # a stand-in for the driver may lack the call
        ctypes.CDLL(DRIVER).cuDeviceGetCount(ctypes.byref(count))
    return max(count.value, 1)
