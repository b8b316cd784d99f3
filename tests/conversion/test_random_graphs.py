"""Seeded random graphs, with nesting and shared values, whose ops are lowered at random."""

import random

import numpy as np
import pytest

import ampc
from tests.conversion.judging import (
    DTYPES,
    convert,
    load_error,
    normal,
    run_fp32,
    run_independently,
    run_rounded,
    with_weights,
)
from tests.helpers import parse, relative_error

TENSOR = "float[4, 4]"
UNARY = ["Tanh", "Sigmoid", "Softmax", "Transpose", "Identity", "Relu", "Cast<to = 1>"]
BINARY = ["MatMul", "Add", "Max", "Mul", "CastLike"]
OPS = [
    *(op.split("<")[0] for op in UNARY + BINARY),
    "If",
    "Loop",
    "Scan",
    "SequenceAt",
    "ConstantOfShape",
]


class Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.count = 0

    def fresh(self):
        self.count += 1
        return f"v{self.count}"

    def block(self, visible, depth):
        """Some nodes, and the name of the last one's result."""
        visible, lines = list(visible), []
        for _ in range(self.rng.randint(2, 7 - 2 * depth)):
            name = self.fresh()
            lines.append(self.node(name, visible, depth))
            visible.append(name)
        return " ".join(lines), visible[-1]

    def node(self, name, visible, depth):
        rng = self.rng
        a, b = rng.choice(visible[-3:]), rng.choice(visible)
        kind = rng.choice(
            ["unary", "binary"] * 3 + ["constant", "sequence"] + ["nest"] * 3 * (depth < 2)
        )
        if kind == "unary":
            return f"{name} = {rng.choice(UNARY)}({a})"
        if kind == "binary":
            return f"{name}_ = {rng.choice(BINARY)}({a}, {b}) {name} = Sigmoid({name}_)"
        if kind == "constant":
            fill = "ConstantOfShape<value = float[1] {0.3}>"
            return f"{name}s = Shape({b}) {name}f = {fill}({name}s) {name} = Add({a}, {name}f)"
        if kind == "sequence":
            return f"{name}q = SequenceConstruct({a}, {b}) {name} = SequenceAt({name}q, one)"
        return rng.choice([self.branch, self.loop, self.scan])(name, a, visible, depth + 1)

    def branch(self, name, _, visible, depth):
        sides = [self.block(visible, depth) for _ in range(2)]
        yes, no = (f"g () => ({TENSOR} {end}) {{ {nodes} }}" for nodes, end in sides)
        condition = self.rng.choice(["yes", "no"])
        return f"{name} = If({condition}) <then_branch = {yes}, else_branch = {no}>"

    def loop(self, name, start, visible, depth):
        nodes, end = self.block([*visible, f"{name}c"], depth)
        inputs = f"int64 {name}i, bool {name}g, {TENSOR} {name}c"
        outputs = f"bool {name}o, {TENSOR} {end}, {TENSOR} {name}e"
        body = f"{name}o = Identity({name}g) {nodes} {name}e = Identity({name}c)"
        graph = f"g ({inputs}) => ({outputs}) {{ {body} }}"
        return f'{name}, {name}all = Loop(two, "", {start}) <body = {graph}>'

    def scan(self, name, start, visible, depth):
        nodes, end = self.block([*visible, f"{name}m"], depth)
        head = f"g ({TENSOR} {name}c, float[4] {name}r) => ({TENSOR} {end})"
        body = f"{head} {{ {name}m = Mul({name}c, {name}r) {nodes} }}"
        return f"{name} = Scan({start}, w) <num_scan_inputs = 1, body = {body}>"


def random_model(seed):
    writer = Writer(seed)
    first, middle = writer.block(["w", "x"], 0)
    second, end = writer.block(["w", "x", middle], 0)
    constants = "<bool yes = {1}, bool no = {0}, int64 one = {1}, int64 two = {2}>"
    text = (
        f"g ({TENSOR} x) => ({TENSOR} {middle}, {TENSOR} {end}) {constants} {{ {first} {second} }}"
    )
    return with_weights(parse(text), w=(4, 4))


def cuda_error(model):
    return load_error(model, "CUDAExecutionProvider")


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_precisions_is_valid_and_close(seed, null_device):
    model, rng, feeds = random_model(seed), random.Random(seed), {"x": normal(4, 4)}
    expected = run_fp32(model, feeds)
    for dtype in DTYPES:
        low = OPS if seed % 3 == 0 else rng.sample(OPS, len(OPS) // 2)
        lists = ampc.OpLists(low=low, fp32=[op for op in OPS if op not in low][:3])
        placement = rng.choice(["optimal", "follow", "promote"])
        result = convert(model, dtype, "O2", lists, placement, probe=False)
        assert null_device.call(cuda_error, result.model) is None
        for run in (run_rounded, run_independently):
            outputs = run(result.model, feeds)
            assert all(array.dtype == np.float32 for array in outputs.values())
            assert relative_error(outputs, expected) < {"float16": 5e-3, "bfloat16": 4e-2}[dtype]
