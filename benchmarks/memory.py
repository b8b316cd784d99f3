"""What recomputation, a CUDA Graph and the exchange among ranks cost or save in a training step."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

import ampc
from ampc.step.step import Step
from ampc.trainer.ranks import Ranks
from benchmarks.harness import COUNTS, TURNS, Bench
from benchmarks.results import FAILED, Result, joined, shown
from benchmarks.workloads import WORKLOADS, batch
from tests.null_device import NullDevice, counting

LONG_BATCH = (32, 512)
REPLAYED = {"minilm": (32, 128), "distilgpt2": (4, 256)}
_COLUMNS = ("launches", "traffic_mb", "peak_mb")


def compiled(bench: Bench, name: str, *flags: str) -> Path | None:
    out = bench.folder(name) / f"step.adamw{''.join(flags)}.onnx"
    settings = ["--loss", WORKLOADS[name].loss, "--level", "O2", "--no-probe"]
    return bench.compiled(bench.entry(name), out, *settings, *flags)


def _train(step: Path, name: str, shape: tuple[int, ...], replays: bool) -> dict[str, float]:
    feeds = batch(name, shape)
    with counting() as start:
        trainer = ampc.Trainer(step, "cuda", cuda_graph=replays)
        trainer.step(feeds)
        trainer.step(feeds)
    with counting() as counts:
        trainer.step(feeds)
    return counts | {"reserved_mb": start["peak_reserved_bytes"] / 1e6}


def trainer_counts(
    step: Path | None, name: str, shape: tuple[int, ...], replays: bool = False
) -> Mapping[str, float]:
    """Of a Trainer's third step, in a new process, where nothing is reserved yet."""
    if step is None:
        return defaultdict(lambda: FAILED)
    with NullDevice() as device:
        return dict(device.call(_train, step, name, shape, replays))


def recomputation(bench: Bench, result: Result, kept: Path | None, name: str = "minilm") -> None:
    feeds, plans, rows = batch(name, LONG_BATCH), [], []
    for what, step in (("Kept", kept), ("Recomputed", compiled(bench, name, "--recompute"))):
        plans.append(bench.plan(step, feeds))
        expected = (step and Step.load(step).peak_memory(feeds)) or FAILED
        reserved = trainer_counts(step, name, LONG_BATCH)["reserved_mb"]
        figures = (*(plans[-1][key] for key in _COLUMNS), expected / 1e6, reserved)
        rows.append([what, *(shown(figure, ".0f") for figure in figures)])
    titles = [COUNTS[key][0] for key in _COLUMNS]
    title = f"{name}, {' x '.join(map(str, LONG_BATCH))}"
    result.table((title, *titles, "Trainer: expected peak, MB", "Trainer: reserved, MB"), rows)
    for key, what, limit in (("peak_mb", "Peak memory", 0.5), ("traffic_mb", "Traffic", 1.4)):
        result.at_most(f"{what}, recomputed / kept", limit, plans[1][key] / plans[0][key], ".2f")


def replaying(result: Result, steps: Mapping[str, Path | None]) -> None:
    keys = ("launches", "graph_launches", "waits", "reserved_mb")
    rows, from_the_host = [], {}
    for name, step in steps.items():
        plain, replayed = (trainer_counts(step, name, REPLAYED[name], on) for on in (False, True))
        figures = (joined([plain[key], replayed[key]], ".0f") for key in keys)
        rows.append([f"{name}, {' x '.join(map(str, REPLAYED[name]))}", *figures])
        from_the_host[name] = replayed["launches"] + replayed["graph_launches"]
    titles = ("Kernel launches", "Graph launches", "Waits", "Reserved, MB")
    result.table(("A Trainer's step, without / with `cuda_graph`", *titles), rows)
    result.at_most("Launches from the host with `cuda_graph`", 1, from_the_host, ".0f")


class _Mirror:
    """Two ranks, of which the other sends what this one does. Each transfer is one copy."""

    def Get_rank(self) -> int:
        return 0

    def Get_size(self) -> int:
        return 2

    def allgather(self, item: object) -> list[object]:
        return [item, item]

    def Alltoall(self, outgoing: np.ndarray, incoming: np.ndarray) -> None:
        incoming[...] = outgoing

    def Allgather(self, shard: np.ndarray, whole: np.ndarray) -> None:
        whole[...] = shard


def exchanging(result: Result, step: Path, name: str = "minilm") -> None:
    size = sum(parameter.size for parameter in Step.load(step).manifest.parameters.values())
    gradient, ranks = np.random.default_rng(0).standard_normal(size, np.float32), Ranks(_Mirror())

    def milliseconds(wire: ir.DataType) -> float:
        start = time.process_time()
        ranks.average(gradient, [0.5, 0.5], wire)
        return 1e3 * (time.process_time() - start)

    wires = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16, "fp32": ir.DataType.FLOAT}
    times = [statistics.median(milliseconds(w) for _ in range(TURNS)) for w in wires.values()]
    row = [f"{name}, {size:,} elements", *(shown(figure, ".0f") for figure in times)]
    result.table(("Averaging over two ranks, CPU ms", *wires), [row])


def measure(bench: Bench) -> Result:
    result = Result()
    steps = {name: compiled(bench, name) for name in REPLAYED if name in bench.names}
    if "minilm" in steps:
        recomputation(bench, result, steps["minilm"])
    if steps:
        replaying(result, steps)
    if step := steps.get("minilm"):
        exchanging(result, step)
    return result
