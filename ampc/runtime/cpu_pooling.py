"""A faster MaxPool for training on the CPU.

The kernel that also gives indices is a scalar loop, and takes over a third of a small CNN's step.
Where the windows tile the image, vectorized kernels find the same indices in under half its time.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.query import attribute, operands, results
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT, INT64
from ampc.rewrite.driver import Driver
from ampc.rewrite.match import Match
from ampc.rewrite.rule import CPU, decomposition

_EXACT_IN_FP32 = 2**24


def speed_up_pools(model: ir.Model) -> None:
    Driver(model, [pool_for_winners]).sweep(lambda node: node.graph is model.graph)


def _tiled(pool: ir.Node) -> tuple[int, ...] | None:
    """The channels, height and width, if they are known and the windows tile each plane."""
    x, kernel = operands(pool)[0], list(attribute(pool, "kernel_shape"))
    dims = dims_of(x) or ()
    image = tuple(dim for dim in dims[1:] if isinstance(dim, int))
    is_plain = (
        (x.dtype, len(dims), len(image)) == (FLOAT, 4, 3)
        and list(attribute(pool, "strides", [1, 1])) == kernel
        and not any(attribute(pool, "pads", []))
        and set(attribute(pool, "dilations", [1])) == {1}
        and not attribute(pool, "storage_order")
        and kernel[0] * image[2] < _EXACT_IN_FP32
    )
    return image if is_plain and not (image[1] % kernel[0] or image[2] % kernel[1]) else None


@decomposition("pool-for-winners", "MaxPool", stage=CPU, opset=15)
def pool_for_winners(m: Match) -> list[Tensor] | None:
    """Score each maximum by its distance to its window's last element, so that the first wins."""
    if len(results(m.root)) < 2 or (image := _tiled(m.root)) is None:
        return None
    b, x, (_, height, width) = m.b, m.operands[0], image
    down, across = m.attribute("kernel_shape")
    window = {"kernel_shape": [down, across], "strides": [down, across]}
    places = np.arange(np.prod(image)).reshape(image)
    lasts = places[:, down - 1 :: down, across - 1 :: across]
    distances = np.tile(
        lasts[0, 0, 0] - places[0, :down, :across], (height // down, width // across)
    )

    y = b.MaxPool(x, **window)
    spread = b.Resize(
        y,
        None,
        b.constant([1, 1, down, across], FLOAT),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    farthest = b.MaxPool(b.Equal(x, spread).cast(FLOAT) * distances, **window)
    starts = b.Reshape(b.Range(0, b.Size(x), places.size), [-1, 1, 1, 1])
    return [y, starts + lasts - farthest.cast(INT64)]
