"""usage: python -m benchmarks.torch_counts WORKLOAD ROWS TOKENS

Counts the ops of PyTorch's eager step at O2 with AdamW, and the bytes that they read and write, as
the null device does for ampc's. Nothing is computed. It runs in the peers' environment.
"""

from __future__ import annotations

import json
import sys
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.torch_steps import build, loss_of
from benchmarks.workloads import batch

UPDATE = {"widen": 6, "unscale and check": 8, "fused AdamW": 28, "narrow": 6}
"""Its ops, each over all the parameters, with the bytes that they move for one element."""
FREE = {"_unsafe_view", "empty", "empty_like", "lift_fresh"}
PICKING = {"embedding", "gather", "index", "nll_loss_forward"}  # read only what they write


def stored_bytes(tensors: Any) -> int:
    """An axis along which a tensor is only expanded counts once."""
    total = 0
    for tensor in filter(torch.is_tensor, tree_leaves(tensors)):
        sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
        total += torch.Size(sizes).numel() * tensor.element_size()
    return total


class Counter(TorchDispatchMode):
    ops = traffic = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        written = stored_bytes(result)
        if written and not op.is_view and name not in FREE:
            self.ops += 1
            self.traffic += written + (written if name in PICKING else stored_bytes((args, kwargs)))
        return result


def count(name: str, shape: tuple[int, ...]) -> dict[str, float]:
    model = build(name).half()
    feeds = {key: torch.from_numpy(array) for key, array in batch(name, shape).items()}
    weights = dict(model.named_parameters())
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        stand_ins = {key: fake.from_tensor(weight) for key, weight in weights.items()}

        def widened(**inputs: torch.Tensor) -> list[torch.Tensor]:
            return [torch.func.functional_call(model, stand_ins, (), inputs)[0].float()]

        with Counter() as counter:
            loss = loss_of(name, widened, {key: fake.from_tensor(t) for key, t in feeds.items()})
            torch.autograd.grad(loss, list(stand_ins.values()))
    update = sum(UPDATE.values()) * sum(weight.numel() for weight in weights.values())
    return {"ops": counter.ops + len(UPDATE), "traffic_mb": (counter.traffic + update) / 1e6}


if __name__ == "__main__":
    print(json.dumps(count(sys.argv[1], tuple(map(int, sys.argv[2:])))))
