"""usage: python -m benchmarks.torch_recipes FOLDER

Runs the blocks of code in FOLDER/recipes.json, and after each prints how PyTorch trains the
``model`` that it leaves. It runs in the peers' environment.
"""

from __future__ import annotations

import copy
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

RATE, STEPS = 0.1, 10


def curve(start: torch.nn.Module, x: torch.Tensor, labels: torch.Tensor) -> list[float]:
    model = copy.deepcopy(start).train()
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for _ in range(STEPS):
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    torch.manual_seed(0)
    names: dict[str, Any] = {}
    curves = []
    for block in json.loads(Path("recipes.json").read_text()):
        exec(block, names)
        curves.append(curve(names["model"], names["x"], names["labels"]))
    print(json.dumps({"curves": curves}))
