"""usage: python -m benchmarks.torch_noise MODEL

Prints how far PyTorch's own gradient is from its float64 one: the error in fp32, and the cosine
under ``torch.autocast``. It runs in the peers' environment.
"""

from __future__ import annotations

import copy
import json
import sys

import torch

from benchmarks.torch_gradients import SOURCES, Wrapper, gradient, labels_for

AUTOCAST_LOSS_SCALE = 256


def main(name: str) -> None:
    entry = SOURCES[name]
    feeds = entry.feeds(entry.repo, False)
    model = Wrapper(entry, list(feeds)).float().eval()
    inputs = [*map(torch.from_numpy, feeds.values())]
    labels = torch.from_numpy(labels_for(entry, feeds, model(inputs), False))
    *wide, wide_labels = (x.double() if x.is_floating_point() else x for x in (*inputs, labels))
    exact = gradient(copy.deepcopy(model).double(), wide, wide_labels)
    error = (gradient(model, inputs, labels) - exact).norm() / exact.norm()
    with torch.autocast("cpu", torch.float16):
        mixed = gradient(model, inputs, labels, AUTOCAST_LOSS_SCALE)
    cosine = torch.cosine_similarity(mixed.double(), exact, dim=0)
    print(json.dumps([error.item(), cosine.item()]))


if __name__ == "__main__":
    main(sys.argv[1])
