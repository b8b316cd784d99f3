"""One pool of working memory for each device, which all of a Trainer's sessions draw on.

A session's own arena never shrinks, so evaluating would otherwise add its peak to the step's.
"""

from __future__ import annotations

import contextlib
import functools

import numpy as np
import onnxruntime as ort

from ampc.runtime import providers

_ARENA_NAMES = {"cpu": "Cpu", "cuda": "Cuda"}


def join_pool(options: ort.SessionOptions, device: str, index: int) -> None:
    if open_pool(device, index):
        options.add_session_config_entry("session.use_env_allocators", "1")


def trim_pool(device: str, index: int) -> None:
    """Give the system back what no session is using. Only a run can ask for that."""
    if device not in _ARENA_NAMES:
        return
    options, trimming = ort.SessionOptions(), ort.RunOptions()
    place = "cpu:0" if device == "cpu" else f"gpu:{index}"
    trimming.add_run_config_entry("memory.enable_memory_arena_shrinkage", place)
    options.intra_op_num_threads = 1
    settings = {} if device == "cpu" else {"device_id": str(index)}
    with contextlib.suppress(Exception):  # this runs when a Trainer is collected
        join_pool(options, device, index)
        session = providers.trivial_session(device, settings, options=options)
        session.run(None, {"x": np.ones(1, np.float32)}, trimming)


@functools.cache
def open_pool(device: str, index: int) -> bool:
    """From now on CUDA's buffers come from it too. False for a device that has no arenas."""
    if device not in _ARENA_NAMES:
        return False
    kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    place = ort.OrtMemoryInfo(_ARENA_NAMES[device], kind, index, ort.OrtMemType.DEFAULT)
    try:
        ort.create_and_register_allocator_v2(
            providers.NAMES[device], place, {}, ort.OrtArenaCfg({})
        )
    except Exception as error:  # the program may have registered one itself, which serves as well
        if "already" not in str(error):
            raise
    return True
