"""The minimum cut against brute force, and what it does for cost."""

import itertools
import random

import pytest

import ampc
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.manager import Call, load_normalized, run_passes
from ampc.precision.costs import cost_terms
from ampc.precision.cut import Term, When, cheapest
from ampc.support.settings import Settings
from models import samples
from tests.conversion.judging import convert, lowered, with_weights
from tests.helpers import parse


def cost(terms, low):
    total = 0
    for when, ends, amount in terms:
        kinds = {end == "low" if isinstance(end, str) else low[end] for end in ends}
        due = {
            When.ANY_LOW: True in kinds,
            When.ANY_FP32: False in kinds,
            When.MIXED: len(kinds) > 1,
        }
        total += amount * due[when]
    return total


def least_cost(terms, settled, free):
    choices = itertools.product([False, True], repeat=len(free))
    return min(cost(terms, settled | dict(zip(free, c, strict=True))) for c in choices)


@pytest.mark.parametrize("scale", [1, 2**40])
def test_the_cut_is_the_cheapest_choice(scale):
    rng = random.Random(0)
    for _ in range(120):
        ends = [*range(7), "low", "fp32"]
        terms = [
            Term(
                rng.choice(list(When)),
                tuple(rng.sample(ends, rng.randint(1, 4))),
                scale * rng.randint(1, 50),
            )
            for _ in range(14)
        ]
        chosen = dict.fromkeys(range(7), False) | cheapest(terms)
        assert cost(terms, chosen) == least_cost(terms, {}, range(7))


@pytest.mark.parametrize("seed", range(25))
def test_a_graph_gets_its_cheapest_plan(seed):
    rng, names, lines = random.Random(seed), ["x"], []
    for index in range(10):
        op = rng.choice(["Gemm", "Sub", "Max", "Relu", "Tanh", "Softmax"])
        count = 2 if op in ("Gemm", "Sub", "Max") else 1
        lines.append(f"t{index} = {op}({', '.join(rng.choices(names[-4:], k=count))})")
        names.append(f"t{index}")
    shape = f"float[{(size := rng.choice([16, 512, 2048]))}, {size}]"
    text = f"g ({shape} x) => ({shape} t9, {shape} t{rng.randrange(9)}) {{ {' '.join(lines)} }}"
    context = Context(load_normalized(parse(text)), Settings(level="O1"))
    run_passes(context, [Call("place")])
    found, plan = context.get(facts.CLASSIFICATION), context.get(facts.PLAN)
    terms = list(cost_terms(found.site_graph, "O1", range(len(found.site_graph.sites))))
    settled = {index: decision.low for index, decision in enumerate(found.decisions) if decision}
    free = [index for index in range(len(plan.decisions)) if index not in settled]
    assert cost(terms, [d.low for d in plan.decisions]) == least_cost(terms, settled, free)


def test_a_cast_is_made_once_however_many_read_it():
    products = " ".join(f"p{i} = MatMul(x, w)" for i in range(5))
    text = f"g (float[8, 8] x) => (float[8, 8] y) {{ {products} y = Max(p0, p1, p2, p3, p4) }}"
    assert convert(with_weights(parse(text), w=(8, 8))).report.casts == 2


def test_a_fused_pattern_is_not_split():
    text = """g (float[8, 8] x) => (float[8, 8] y) {
        p = MatMul(x, w) a = Add(p, b) s = Sigmoid(a) m = Mul(a, s) y = MatMul(m, w) }"""
    model = with_weights(parse(text), w=(8, 8), b=(8,))
    assert lowered(convert(model, op_lists=ampc.OpLists(fp32=["Mul"]))) == {"p", "a", "y"}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "casts"), [("add_weight", 0), ("conv", 2), ("embedding", 1), ("mlp", 2)]
)
def test_counts_on_the_null_device(name, casts, dtype, null_device, tmp_path):
    feeds, before, after = samples.feeds(name, batch=256), tmp_path / "a.onnx", tmp_path / "b.onnx"
    convert(samples.FORWARD[name](), level="O0").save(before)
    convert(samples.FORWARD[name](), dtype).save(after)
    fp32, low = null_device.plan(before, feeds), null_device.plan(after, feeds)
    assert low["casts"] == casts
    assert low["launches"] <= fp32["launches"] + casts
    assert low["traffic_mb"] <= fp32["traffic_mb"]
    assert low["cpu_float_ops"] == {}
