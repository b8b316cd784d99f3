"""Seeded graphs whose sizes change from node to node, with feeds on which they run."""

import random

import numpy as np
import onnx

from tests.helpers import parse

END = 2**62


class Graph:
    """Grows from two inputs of rank 3. Each step takes and gives such a tensor.

    A tensor is its name and its true shape, from which the next step is chosen so that it fits.
    """

    def __init__(self, seed, steps=5):
        self.rng, self.lines, self.constants = random.Random(seed), [], {}
        x = tuple(self.rng.choice((1, 2, 3, 5)) for _ in range(3))
        z = tuple(self.rng.choice((1, n, n)) if n > 1 else self.rng.choice((1, 4)) for n in x)
        numbers = np.random.default_rng(seed)
        self.feeds = {k: numbers.normal(size=s).astype("f") for k, s in {"x": x, "z": z}.items()}
        self.constants["w"] = np.array([0.7], np.float32)
        self.seen = [(self.op("Mul", "x", "w"), x), (self.op("Mul", "z", "w"), z)]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("_try_")]
        while len(self.seen) < 2 + steps:
            made = self.rng.choice(moves)(*self.rng.choice(self.seen[-2:]))
            if made and 0 < np.prod(made[1]) < 2000:
                self.seen.append((self.op("Tanh", made[0]), tuple(made[1])))
            elif made:
                self.lines.pop()
        self.lines.append(f"y = Identity({self.seen[-1][0]})")

    def proto(self):
        body = "\n".join(self.lines)
        made = parse(f"g (float[a,b,c] x, float[d,e,f] z) => (float[g,h,i] y) {{ {body} }}", 18)
        for name, array in self.constants.items():
            made.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return made

    def op(self, op, *inputs):
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        self.lines.append(f"v{len(self.lines)} = {op}({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def constant(self, data):
        self.constants[f"k{len(self.constants)}"] = np.asarray(data)
        return f"k{len(self.constants) - 1}"

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), [axis])

    def _try_broadcast(self, x, shape):
        other, sizes = self.rng.choice(self.seen)
        if other != x and all(a == b or 1 in (a, b) for a, b in zip(shape, sizes, strict=True)):
            how = self.rng.choice(("Add", "Mul", "Expand"))
            second = self.op("Shape", other) if how == "Expand" else other
            return self.op(how, x, second), np.broadcast_shapes(shape, sizes)
        return None

    def _try_product(self, x, shape):
        other, sizes = self.rng.choice(self.seen)
        if shape[2] == sizes[2] and (shape[0] == sizes[0] or 1 in (shape[0], sizes[0])):
            product = self.op("MatMul", x, self.op("Transpose<perm=[0,2,1]>", other))
            return product, (max(shape[0], sizes[0]), shape[1], sizes[1])
        return None

    def _try_concat(self, x, shape):
        (other, sizes), axis = self.rng.choice(self.seen), self.rng.randrange(3)
        if all(shape[a] == sizes[a] for a in range(3) if a != axis):
            joined = [n + sizes[a] * (a == axis) for a, n in enumerate(shape)]
            return self.op(f"Concat<axis={axis}>", x, other), joined
        return None

    def _try_slice(self, x, shape):
        (other, sizes), step = self.rng.choice(self.seen), self.rng.choice((1, 1, 2, 3))
        start, end = self.rng.choice((0, 1, -2, -9)), self.rng.choice((END, -1, 3, None))
        bound = self.size(other, 1) if end is None else [end]
        length = len(range(shape[2])[start : sizes[1] if end is None else end : step])
        return self.op("Slice", x, [start], bound, [2], [step]), (*shape[:2], length)

    def _try_pad(self, x, shape):
        other, sizes = self.rng.choice(self.seen)
        pads = self.op("Concat<axis=0>", [0, 1, 0, 0], self.size(other, 0), [0])
        return self.op("Pad", x, pads), (shape[0], shape[1] + 1 + sizes[0], shape[2])

    def _try_reshape(self, x, shape):
        target = self.op("Concat<axis=0>", self.size(x, 1), [1, -1])
        return self.op("Reshape", x, target), (shape[1], 1, shape[0] * shape[2])

    def _try_transpose(self, x, shape):
        return self.op("Transpose<perm=[2,0,1]>", x), (shape[2], *shape[:2])

    def _try_tile(self, x, shape):
        return self.op("Tile", x, [1, 2, 1]), (shape[0], 2 * shape[1], shape[2])

    def _try_pool(self, x, shape):
        stride = self.rng.choice((1, 2, 3))
        pool = f"AveragePool<kernel_shape=[3],strides=[{stride}],pads=[1,1]>"
        return self.op(pool, x), (*shape[:2], (shape[2] - 1) // stride + 1)

    def _try_range(self, x, shape):
        last = self.op("Squeeze", self.size(x, 1), [0])
        rows = self.op("Range", 1, last, 2)
        return self.op("Gather<axis=1>", x, rows), (shape[0], shape[1] // 2, shape[2])


def scrambled(proto, seed):
    """A copy in which all of the inputs' axes share a name, and every annotation is made up."""
    rng, copy = random.Random(seed), onnx.ModelProto()
    copy.CopyFrom(proto)
    for value in (*copy.graph.input, *copy.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            dim.dim_param = "n"
    for node in copy.graph.node[:-1]:
        dims = [rng.choice(("n", "m", 1, 2)) for _ in range(rng.choice((2, 3, 3, 3)))]
        copy.graph.value_info.append(onnx.helper.make_tensor_value_info(node.output[0], 1, dims))
    return copy
