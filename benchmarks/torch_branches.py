"""usage: python -m benchmarks.torch_branches MODEL

How much of a gradient's error comes from ReLUs and max pools that take another branch than in
float64. It uses PyTorch alone, and runs in the peers' environment.
"""

from __future__ import annotations

import copy
import functools
import sys

import torch
from torch.nn.functional import max_pool2d

from benchmarks.torch_gradients import SOURCES, Wrapper, gradient, labels_for

Branches = dict[str, torch.Tensor]
"""By module: which inputs a ReLU let through, or which a max pool chose."""

AUTOCAST_LOSS_SCALE = 256


def steer(model: torch.nn.Module, forced: Branches) -> Branches:
    """Make the model take ``forced``. The result fills, as it runs, with its own choices."""
    own: Branches = {}

    def relu(name: str, _: torch.nn.Module, inputs: list[torch.Tensor], __: object) -> torch.Tensor:
        own[name] = inputs[0] > 0
        return inputs[0] * forced.get(name, own[name])

    def pool(
        name: str, module: torch.nn.MaxPool2d, inputs: list[torch.Tensor], output: torch.Tensor
    ) -> torch.Tensor:
        window = (module.kernel_size, module.stride, module.padding, module.dilation)
        _, own[name] = max_pool2d(inputs[0], *window, module.ceil_mode, return_indices=True)
        chosen = forced.get(name, own[name]).flatten(2)
        return inputs[0].flatten(2).gather(2, chosen).view_as(output)

    for name, module in model.named_modules():
        if hook := {torch.nn.ReLU: relu, torch.nn.MaxPool2d: pool}.get(type(module)):
            module.register_forward_hook(functools.partial(hook, name))
    return own


def main(name: str) -> None:
    entry = SOURCES[name]
    feeds = entry.feeds(entry.repo, False)
    model = Wrapper(entry, list(feeds)).float().eval()
    inputs = [*map(torch.from_numpy, feeds.values())]
    labels = torch.from_numpy(labels_for(entry, feeds, model(inputs), False))

    def run(dtype: torch.dtype, forced: Branches) -> tuple[torch.Tensor, Branches]:
        is_mixed = dtype == torch.float16
        stored = torch.float32 if is_mixed else dtype
        steered = copy.deepcopy(model).to(stored)
        own = steer(steered, forced)
        typed = [x.to(stored) if x.is_floating_point() else x for x in inputs]
        with torch.autocast("cpu", torch.float16, enabled=is_mixed):
            found = gradient(steered, typed, labels, AUTOCAST_LOSS_SCALE if is_mixed else 1)
        return found.double(), own

    exact, branches = run(torch.float64, {})
    total = sum(choices.numel() for choices in branches.values())
    for dtype in (torch.float32, torch.float16):
        for forced, title in (({}, "its own"), (branches, "float64's")):
            found, own = run(dtype, forced)
            error = (found - exact).norm() / exact.norm()
            cosine = torch.cosine_similarity(found, exact, dim=0)
            differ = sum(int((own[key] != branches[key]).sum()) for key in branches)
            print(
                f"{dtype} on {title} branches: error {error:.1e}, cosine {cosine:.5f}; "
                f"{differ:,} of its {total:,} choices differ"
            )


if __name__ == "__main__":
    main(sys.argv[1])
