"""Trains PyTorch's exports of new models, beside PyTorch training the modules themselves."""

from __future__ import annotations

import json
import re
import shlex
import subprocess
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ampc
from ampc.training.importers.origins import KEEP_BATCH_NORM
from benchmarks.harness import AMPC, Bench
from benchmarks.results import Result, joined, shown
from tests.helpers import doc_blocks

MODELS = {"bert": "BERT", "llama": "Llama", "vit": "ViT", "resnet": "ResNet"}
ADVISED = {"optimize=False": "unoptimized", KEEP_BATCH_NORM: "training"}
"""The export that was made with each setting."""
GAP, GAP_IN_FP16 = 1e-3, 1e-2
RECIPES = "docs/pytorch.md"


@dataclass(frozen=True)
class Trial:
    """Each list holds the whole model's figure, and then the partly frozen one's."""

    elements: list[int]
    expected: list[int]
    gaps: list[float]
    advice: str | None
    """The export setting that a warning named."""

    @property
    def agrees(self) -> bool:
        return self.elements == self.expected and all(gap < GAP for gap in self.gaps)


def gap(losses: list[float], expected: list[float]) -> float:
    return float(np.abs(np.subtract(losses, expected)).max() / np.ptp(expected))


def trial(folder: Path, export: str) -> Trial:
    case, data = json.loads((folder / "case.json").read_text()), dict(np.load(folder / "data.npz"))
    amp = ampc.decorate(ampc.optim.SGD(case["learning_rate"]), level="O0")
    elements, gaps = [], []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for run in case["runs"]:
            step = amp.minimize(folder / f"{export}.onnx", case["loss"], freeze=run["freeze"])
            trainer = ampc.Trainer(step, device="cpu")
            losses = [trainer.step(data).loss for _ in run["losses"]]
            elements.append(sum(p.size for p in step.manifest.parameters.values()))
            gaps.append(gap(losses, run["losses"]))
    named = (re.search(r"export with (.*)$", str(warning.message)) for warning in caught)
    advice = next((match[1] for match in named if match), None)
    return Trial(elements, [run["elements"] for run in case["runs"]], gaps, advice)


def follow_recipes(bench: Bench) -> dict[str, float]:
    """The gap of each model that the page exports and trains."""
    folder = bench.work / "recipes"
    folder.mkdir(exist_ok=True)
    for log in folder.glob("*.jsonl"):
        log.unlink()
    (folder / "recipes.json").write_text(json.dumps(doc_blocks(RECIPES)))
    curves = bench.run(bench.peer("torch_recipes", folder)).figure("curves")
    gaps = {}
    for block, expected in zip(doc_blocks(RECIPES, "sh"), curves, strict=True):
        compiling, training = (shlex.split(line)[1:] for line in block.splitlines())
        for words in (compiling, training):
            subprocess.run([AMPC, *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        lines = (folder / training[training.index("--log") + 1]).read_text().splitlines()
        gaps[compiling[1]] = gap([json.loads(line)["loss"] for line in lines], expected)
    return gaps


def measure(bench: Bench) -> Result:
    folder = bench.work / "exports"
    if not all((folder / name / "case.json").exists() for name in MODELS):
        bench.run(bench.peer("torch_exports", folder))
    rows, settled, silent = [], {}, 0
    for name, title in MODELS.items():
        trials = {export: trial(folder / name, export) for export in ("default", "legacy")}
        for export, found in list(trials.items()):
            silent += not found.agrees and found.advice not in ADVISED
            if found.advice in ADVISED and (label := f"`{found.advice}`") not in trials:
                trials[label] = trial(folder / name, ADVISED[found.advice])
            settled[f"{title}, {export}"] = trials.get(f"`{found.advice}`", found)
        rows += [
            (
                title,
                export,
                joined(found.elements, ",d"),
                joined(found.expected, ",d"),
                joined(found.gaps, ".0e"),
                f"`{found.advice}`" if found.advice else "",
            )
            for export, found in trials.items()
        ]
    result = Result()
    result.table(("Model", "Export", "Elements", "PyTorch's", "Gap", "ampc asks for"), rows)
    recipes = follow_recipes(bench)
    result.table(("Recipe", "Gap"), [(f"`{k}`", shown(v, ".0e")) for k, v in recipes.items()])
    apart = {
        label: sum(abs(a - b) for a, b in zip(found.elements, found.expected, strict=True))
        for label, found in settled.items()
    }
    gaps = {label: float(np.max(found.gaps)) for label, found in settled.items()}
    result.at_most("Exports that differ from PyTorch with no setting named", 0, silent, "d")
    result.at_most("Elements more or fewer, with the setting asked for, if any", 0, apart, "d")
    result.at_most("Gap, with that setting", GAP, gaps, ".0e")
    result.at_most("Gap of a recipe, in fp16", GAP_IN_FP16, recipes, ".0e")
    return result
