"""Times on a real GPU: converted models, and a training step beside torch.autocast."""

from __future__ import annotations

import statistics
import subprocess
import time
from pathlib import Path

import numpy as np

from benchmarks import training
from benchmarks.harness import PEERS, Bench, say
from benchmarks.results import FAILED, Result, joined
from tests.null_device import has_real_gpu
from tests.null_device.plan import cuda_session, on_device

WARM_UP, RUNS = 10, 50


def inference_ms(model: Path | None, feeds: dict[str, np.ndarray]) -> float:
    """The median run, with inputs and outputs on the device."""
    if model is None:
        return FAILED
    times = []
    try:
        session = cuda_session(model)
        binding = session.io_binding()
        values = {name: on_device(array) for name, array in feeds.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for _ in range(WARM_UP + RUNS):
            for output in session.get_outputs():
                binding.bind_output(output.name, "cuda")
            start = time.perf_counter()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            times.append(time.perf_counter() - start)
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        say(f"  {model} does not run on CUDA: {str(error)[:300]}")
        return FAILED
    return 1e3 * statistics.median(times[WARM_UP:])


def measure(bench: Bench) -> Result:
    if not has_real_gpu():
        return Result(["Not measured: this machine has no GPU. No figure here is a GPU time."])
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    result = Result([f"On {subprocess.check_output(query, text=True).splitlines()[0]}."])
    rows = []
    for name in bench.names:
        converted = [bench.converted(name, way).path for way in (*PEERS, "data", "bf16")]
        times = [inference_ms(path, bench.feeds(name)) for path in (bench.entry(name), *converted)]
        rows.append([name, *(joined([ms], ".2f") for ms in times)])
    result.table(("Inference, ms", "fp32", *PEERS.values(), "ampc fp16", "ampc bf16"), rows)
    names = training.workloads(bench)
    runs = {name: training.side_by_side(bench, name, "O1", "cuda") for name in names}
    training.comparison_table(result, runs)
    return result
