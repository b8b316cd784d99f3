"""Error under true rounding, file size, and the share of heavy nodes in 16 bits, on the corpus."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ampc.graph.io.load import load_model
from ampc.graph.normalize import normalize
from ampc.graph.query import element_type, nodes
from ampc.graph.tensors import LOW
from ampc.runtime.devices import emulating
from ampc.runtime.runner import Runner
from ampc.support.errors import AmpcError
from benchmarks.harness import AMPC, PEERS, Bench, say
from benchmarks.results import FAILED, Result, Target, joined
from models import corpus
from tests.helpers import relative_error

HEAVY = {"MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "FusedMatMul"}
OURS = {"data": "fp16 with data", "probe": "fp16 without data", "bf16": "bf16 with data"}
HARD = "piper"
"""Speech synthesis, which amplifies small errors, and so has targets of its own."""


@dataclass(frozen=True)
class Verdict:
    errors: Sequence[float] = (FAILED, FAILED)
    """On the calibration batch, and on the held-out one."""
    size: float = FAILED
    share: float = FAILED

    @property
    def worst(self) -> float:
        return float(np.max(self.errors))


def judge(path: Path | None, source: Path, batches: list[dict], expected: list[list]) -> Verdict:
    if path is None:
        return Verdict()
    size = path.stat().st_size / source.stat().st_size
    try:
        model = load_model(path)
        normalize(model)
        runner = Runner(model, emulating())
        outputs = [list(runner.run(batch).values()) for batch in batches]
    except AmpcError as error:
        say(f"  {path} does not run: {error}")
        return Verdict(size=size)
    heavy = [node for node in nodes(model.graph) if node.op_type in HEAVY]
    share = sum(element_type(node.outputs[0]) in LOW for node in heavy) / len(heavy)
    return Verdict([*map(worst_output, outputs, expected)], size, share)


def worst_output(got: list[np.ndarray], expected: list[np.ndarray]) -> float:
    pairs = zip(got, expected, strict=True)
    return max(relative_error(a, b) if a.shape == b.shape else np.inf for a, b in pairs)


def measure(bench: Bench) -> Result:
    found: dict[str, dict[str, Verdict]] = {way: {} for way in (*OURS, *PEERS)}
    for name in bench.names:
        source = bench.entry(name)
        batches = [bench.feeds(name), bench.feeds(name, "held_out.npz")]
        expected = [corpus.run(source, batch) for batch in batches]
        for way, verdicts in found.items():
            verdicts[name] = judge(bench.converted(name, way).path, source, batches, expected)

    result = Result()
    rows = [
        (name, title, joined(v.errors, ".1e"), joined([v.size], ".3f"), joined([v.share], ".2f"))
        for name in bench.names
        for title, v in ((title, found[way][name]) for way, title in OURS.items())
    ]
    result.table(("Model", "ampc", "Error, calibration / held out", "Size", "Share"), rows)
    peers = " / ".join(PEERS.values())
    rows = [
        (
            name,
            joined([found[way][name].errors[0] for way in PEERS], ".1e"),
            joined([found[way][name].size for way in PEERS], ".2f"),
            joined([found[way][name].share for way in PEERS], ".2f"),
        )
        for name in bench.names
    ]
    result.table(("Model, in fp16", f"Error, {peers}", f"Size, {peers}", f"Share, {peers}"), rows)
    set_targets(result, found)
    check_catches_overflow(bench, result)
    return result


def set_targets(result: Result, found: dict[str, dict[str, Verdict]]) -> None:
    for way, title in OURS.items():
        verdicts = {n: v for n, v in found[way].items() if n != HARD or way == "data"}
        worst = {name: verdict.worst for name, verdict in verdicts.items()}
        scope = "" if way == "data" else f", but for {HARD}"
        result.at_most(f"Error, {title}{scope}", 5e-2 if way == "bf16" else 1e-2, worst, ".1e")
        shares = {name: verdict.share for name, verdict in verdicts.items() if name != HARD}
        result.at_least(f"Share, {title}, but for {HARD}", 0.9, shares, ".2f")
    sizes = {name: verdict.size for name, verdict in found["data"].items() if name != HARD}
    result.at_most(f"Size, {OURS['data']}, but for {HARD}", 0.53, sizes)
    if (hard := found["data"].get(HARD)) is not None:
        result.at_least(f"Share of {HARD}, {OURS['data']}", 0.3, hard.share, ".2f")
        result.at_most(f"Size of {HARD}, {OURS['data']}", 0.8, hard.size)


def check_catches_overflow(bench: Bench, result: Result, name: str = "flan-t5-small") -> None:
    if name in bench.names and (broken := bench.converted(name, "ort").path):
        command = [AMPC, "check", bench.entry(name), broken, "--device", "cpu"]
        run = bench.run([*command, "--data", bench.entry(name, "feeds.npz")], expected=(1,))
        what = f"`ampc check` on ORT's {name}"
        met = run.status == 1 and "overflow" in run.stdout
        result.targets.append(Target(what, "exits 1 on an overflow", f"exits {run.status}", met))
