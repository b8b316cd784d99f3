"""Conversions for WebGPU: the error that the emulator predicts, beside that of the real kernels."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from ampc.runtime.providers import webgpu_has_gpu, webgpu_obstacle
from benchmarks.accuracy import HARD, worst_output
from benchmarks.harness import Bench, say
from benchmarks.results import FAILED, Result, joined
from models import corpus
from tests.conversion.judging import WEBGPU, session

RIGHT_IN_FP32 = 1e-3


def errors(model: Path | None, batches: list[dict], expected: list[list]) -> list[float]:
    if model is not None:
        try:
            running = session(model, WEBGPU)
            outputs = [running.run(None, batch) for batch in batches]
            return [*map(worst_output, outputs, expected)]
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            say(f"  {model} does not run on WebGPU: {str(error)[:300]}")
    return [FAILED] * len(batches)


def measure(bench: Bench) -> Result:
    if obstacle := webgpu_obstacle():
        raise RuntimeError(f"WebGPU is not available: {obstacle}")
    rows, sizes, seen, unseen, factors = [], {}, {}, {}, {}
    for name in (name for name in bench.names if name != HARD):
        source, made = bench.entry(name), bench.converted(name, "webgpu")
        batches = [bench.feeds(name), bench.feeds(name, "held_out.npz")]
        expected = [corpus.run(source, batch) for batch in batches]
        in_fp32 = errors(source, batches[:1], expected[:1])
        measured = errors(made.path, batches, expected)
        predicted = json.loads(made.run.stdout)["error"] if made.path else FAILED
        sizes[name] = made.path.stat().st_size / source.stat().st_size if made.path else FAILED
        if in_fp32[0] <= RIGHT_IN_FP32:
            seen[name], unseen[name] = measured
            factors[name] = float(np.exp(abs(np.log(predicted / measured[0]))))
        figures = (
            ([predicted], ".1e"),
            (measured, ".1e"),
            ([sizes[name]], ".3f"),
            (in_fp32, ".1e"),
        )
        rows.append([name, *(joined(*figure) for figure in figures)])
    result = Result()
    result.table(
        ("Model", "Predicted", "Measured, calibration / held out", "Size", "In fp32"), rows
    )
    result.blocks.append(f"The adapter is {'a GPU' if webgpu_has_gpu() else 'software'}.")
    result.at_most("Error measured on the calibration batch", 1e-2, seen, ".1e")
    result.at_most("Error measured on the held-out batch", 1e-2, unseen, ".1e")
    result.at_most("Size", 0.55, sizes)
    result.at_most("Factor between the predicted and the measured error", 2, factors, ".2f")
    return result
