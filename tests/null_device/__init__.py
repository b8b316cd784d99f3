"""The null device: ONNX Runtime's real CUDA provider, started on libraries that do nothing.

Kernel lookup, placement, fusion, session errors and launch counts are ONNX Runtime's own. Kernels
do not run: computed values and times mean nothing, and shapes that depend on values are wrong.

    python -m tests.null_device [--gpus N] [--sm 80] COMMAND...    # runs any command on it
"""

from tests.null_device.counts import counters, counting, gpus_touched
from tests.null_device.libraries import Unavailable, environment, has_real_gpu
from tests.null_device.worker import NullDevice, WorkerCrash

__all__ = [
    "NullDevice",
    "Unavailable",
    "WorkerCrash",
    "counters",
    "counting",
    "environment",
    "gpus_touched",
    "has_real_gpu",
]
