"""Holds the gradients of real models to PyTorch's, and rewrites the tables in docs/gradients.md."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

import ampc
from ampc.support.files import write_text
from benchmarks.harness import ROOT, Bench, machine, say
from benchmarks.results import FAILED, Result, joined, replace_between_markers, section_text, shown

Arrays = Mapping[str, np.ndarray]

PAGE = ROOT / "docs" / "gradients.md"
CLASSES, FEATURES = "cross_entropy:logits", "mse:last_hidden_state"
LOSSES = {
    "minilm": FEATURES,
    "distilbert-sst2": CLASSES,
    "distilgpt2": CLASSES,
    "flan-t5-small": CLASSES,
    "resnet50": CLASSES,
    "dinov2-small": FEATURES,
}
FINE_TUNED = {"distilbert-sst2": 1e-5, "flan-t5-small": 1e-4}
"""AdamW's learning rate."""
UPDATES = 30
MIXED = ("O1", "O2")
MOST_SKIPS = 16
MOST_ERROR, LEAST_COSINE = 1e-3, 0.99


@dataclass
class Figures:
    tensors: int = 0
    error: float = FAILED
    cosines: list[float] = field(default_factory=list)
    curves: list[list[float]] = field(default_factory=list)
    """At O0, then at each mixed level."""
    skips: list[int] = field(default_factory=list)
    on_cpu: list[float] = field(default_factory=list)
    torch_noise: list[float] = field(default_factory=list)
    """PyTorch's own error in fp32 and cosine in fp16, if a fixed bound alone was not met."""

    @property
    def bounds(self) -> tuple[float, float]:
        """The largest error at O0, and the least cosine in fp16."""
        error, cosine = self.torch_noise or (0, 1)
        return max(MOST_ERROR, 2 * error), min(LEAST_COSINE, cosine)

    @property
    def departures(self) -> list[float]:
        exact, *mixed = map(np.array, self.curves)
        return [float(np.abs(curve - exact).max() / exact[0]) for curve in mixed]


def dot(left: Arrays, right: Arrays) -> float:
    return sum(float(np.vdot(left[name].astype(np.float64), right[name])) for name in right)


def compare(got: Arrays, expected: Arrays) -> tuple[float, float]:
    """Relative L2 error and cosine, over all parameters together."""
    if got.keys() != expected.keys():
        say(f"  trained on one side only: {sorted(got.keys() ^ expected.keys())}")
        return FAILED, FAILED
    apart = {name: got[name] - expected[name] for name in expected}
    length = math.sqrt(dot(expected, expected))
    return math.sqrt(dot(apart, apart)) / length, dot(got, expected) / math.sqrt(
        dot(got, got)
    ) / length


def finite_gradients(trainer: ampc.Trainer, feeds: Arrays) -> Arrays:
    """A step that overflows changes only the loss scale, which it halves."""
    for _ in range(MOST_SKIPS):
        found = trainer.gradients(feeds)
        if all(np.isfinite(array).all() for array in found.values()):
            break
        trainer.step(feeds)
    return found


def fine_tune(trainer: ampc.Trainer, batches: list[Arrays]) -> list[float]:
    """The loss before each update. A batch whose step is skipped is given again."""
    losses: list[float] = []
    for _ in range(UPDATES + MOST_SKIPS):
        outcome = trainer.step(batches[len(losses) % len(batches)])
        losses += [] if outcome.found_inf else [outcome.loss]
        if len(losses) == UPDATES:
            return losses
    return [FAILED] * UPDATES


def measure_model(bench: Bench, name: str, device: str) -> Figures:
    folder = bench.folder(name) / "gradients"
    folder.mkdir(exist_ok=True)
    if not (folder / "gradients.npz").exists():
        bench.run(bench.peer("torch_gradients", name, folder))
    expected, *batches = (
        dict(np.load(folder / f"{f}.npz")) for f in ("gradients", "batch0", "batch1")
    )
    figures = Figures(len(expected))

    def compiled(model: Path, level: str, dtype: str, is_run: bool = False) -> ampc.Step:
        say(f"{name}: {model.parent.name} at {level} in {dtype}")
        is_tuned = is_run and name in FINE_TUNED
        optimizer = ampc.optim.AdamW(FINE_TUNED[name]) if is_tuned else ampc.optim.SGD(1e-5)
        amp = ampc.decorate(optimizer, level=level, dtype=dtype)
        step = amp.minimize(model, LOSSES[name], data=batches[:1] if is_run else None, probe=is_run)
        if level != "O0":
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                step.save(path := Path(scratch, "step.onnx"))
                figures.on_cpu.append(bench.plan(path, batches[0])["cpu_float_nodes"])
        return step

    for level in ("O0", *MIXED):
        trainer = ampc.Trainer(
            compiled(folder / "model.onnx", level, "float16", True), device=device
        )
        error, cosine = compare(finite_gradients(trainer, batches[0]), expected)
        say(f"  error {error:.2e}, cosine {cosine:.6f}")
        if level == "O0":
            figures.error = error
        else:
            figures.cosines.append(cosine)
        if name in FINE_TUNED:
            figures.curves.append(fine_tune(trainer, batches))
            figures.skips.append(trainer.steps - trainer.applied_steps)
        del trainer
    if figures.error > MOST_ERROR or min(figures.cosines) < LEAST_COSINE:
        figures.torch_noise = json.loads(bench.run(bench.peer("torch_noise", name)).stdout or "[]")
    compiled(folder / "model.onnx", "O1", "bfloat16")
    for dtype in ("float16", "bfloat16"):
        compiled(bench.entry(name), "O2", dtype)
    return figures


def tabulate(found: Mapping[str, Figures]) -> Result:
    result, tuned = Result(machine=machine()), {k: f for k, f in found.items() if f.curves}
    result.table(
        ("Model", "Trained tensors", "O0 error", "fp16 cosine, O1 / O2", "Float nodes on the CPU"),
        [
            (
                k,
                str(f.tensors),
                shown(f.error, ".1e"),
                joined(f.cosines, ".5f"),
                shown(sum(f.on_cpu), "g"),
            )
            for k, f in found.items()
        ],
    )
    if noisy := {k: f.torch_noise for k, f in found.items() if f.torch_noise}:
        result.table(
            ("PyTorch against its float64", "fp32 error", "Cosine under `torch.autocast`"),
            [
                (k, shown(error, ".1e"), shown(cosine, ".5f"))
                for k, (error, cosine) in noisy.items()
            ],
        )
    if tuned:
        result.table(
            (
                "Model",
                "fp32 loss, first / last",
                "fp16 departure, O1 / O2",
                "Skipped steps, O1 / O2",
            ),
            [
                (
                    k,
                    joined(f.curves[0][:: UPDATES - 1], ".3f"),
                    joined(f.departures, ".2%"),
                    joined(f.skips[1:], "d"),
                )
                for k, f in tuned.items()
            ],
        )
    errors = {k: f.error / f.bounds[0] for k, f in found.items()}
    result.at_most(f"O0 error / the larger of {MOST_ERROR} and twice PyTorch's", 1, errors, ".2f")
    leads = {k: np.min(f.cosines) - f.bounds[1] for k, f in found.items()}
    result.at_least(f"fp16 cosine - the lower of {LEAST_COSINE} and autocast's", 0, leads, ".5f")
    result.at_most(
        "fp16 departure", 0.05, {k: np.max(f.departures) for k, f in tuned.items()}, ".4f"
    )
    result.at_most("Float nodes on the CPU", 0, {k: sum(f.on_cpu) for k, f in found.items()}, "g")
    return result


def main() -> int:
    """The status is 1 if a target is missed."""
    parser = argparse.ArgumentParser("python -m benchmarks.gradients", description=__doc__)
    add = parser.add_argument
    add(
        "--models",
        nargs="+",
        choices=LOSSES,
        help="measure these alone, and leave the page as it is",
    )
    add("--resume", action="store_true", help="keep the figures of models measured before")
    add("--work", type=Path, default=ROOT / "build" / "bench", help="for exports and references")
    add("--corpus", type=Path, help="a corpus folder to reuse or fill (default: WORK/corpus)")
    add("--peers", type=Path, default=ROOT / ".venv-peers", help="the peers' environment")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="cpu emulates 16-bit rounding")
    arguments = parser.parse_args()
    work, names = arguments.work.resolve(), arguments.models or LOSSES
    corpus = (arguments.corpus or work / "corpus").resolve()
    found = {}
    with contextlib.closing(Bench(work, corpus, arguments.peers.absolute(), names, False)) as bench:
        for name in names:
            stored = bench.folder(name) / f"gradients-{arguments.device}.json"
            if not (arguments.resume and stored.exists()):
                write_text(stored, json.dumps(asdict(measure_model(bench, name, arguments.device))))
            found[name] = Figures(**json.loads(stored.read_text()))
    result = tabulate(found)
    result.machine += "; on CUDA" if arguments.device == "cuda" else "; 16 bits emulated on the CPU"
    print(text := section_text(result))
    if not arguments.models:
        write_text(PAGE, replace_between_markers(PAGE.read_text("utf-8"), "gradients", text))
    return int(not all(target.met for target in result.targets))


if __name__ == "__main__":
    sys.exit(main())
