"""The query, key and value as one product, with one Transpose of heads in each direction."""

import numpy as np
import pytest

import ampc
from ampc.autodiff.table import RULES, Rule
from ampc.rewrite.rule import REWRITES
from tests.helpers import parse, relative_error
from tests.training.compiling import compile_step, gradients_of, with_weights

PACKING = ["pack-layers", "split-after-heads", "concat-before-heads", "swap-of-swap"]
TEXT = """g (float[b, s, 8] x) => (float[b, s, 8] y)
    <int64[4] cut = {0, 0, 2, 4}, int64[3] joined = {0, 0, 8}, float half = {0.5}> {
    h = MatMul(x, first) pq = MatMul(h, wq) q = Add(pq, bq) rq = Reshape(q, cut)
    pk = MatMul(h, wk) k = Add(bk, pk) rk = Reshape(k, cut)
    pv = MatMul(h, wv) v = Add(pv, bv) rv = Reshape(v, cut)
    hq = Transpose<perm=[0, 2, 1, 3]>(rq) hk = Transpose<perm=[0, 2, 3, 1]>(rk)
    hv = Transpose<perm=[0, 2, 1, 3]>(rv) sk = Mul(hk, half) scores = MatMul(hq, sk)
    p = Softmax(scores) o = MatMul(p, hv) t = Transpose<perm=[0, 2, 1, 3]>(o)
    y = Reshape(t, joined) }"""
X = np.random.default_rng(0).standard_normal((3, 5, 8), np.float32)
BATCH = {"x": X, "labels": X[::-1].copy()}


def step_of(without=(), **options):
    shapes = {"first": (8, 8)} | {f"w{n}": (8, 8) for n in "qkv"} | {f"b{n}": (8,) for n in "qkv"}
    model = with_weights(parse(TEXT), **shapes)
    with pytest.MonkeyPatch.context() as patch:
        for name in without:
            patch.delitem(REWRITES, name)
        return compile_step(model, **{"loss": "mse:y", "train": list(shapes), **options})


def packed_products(step):
    products = (node for node in step.model.graph if node.op_type in ("MatMul", "Gemm"))
    return [n for n in products if any(24 in v.shape for v in (*n.inputs, *n.outputs) if v.shape)]


@pytest.mark.parametrize(("level", "bound"), [("O0", 1e-6), ("O2", 3e-3)])
def test_the_gradients_are_those_of_layers_that_stay_apart(level, bound):
    apart = step_of(level="O0", without=PACKING)
    packed = step_of(level=level, init_loss_scaling=64)
    assert packed_products(packed) and not packed_products(apart)
    assert relative_error(gradients_of(packed, BATCH), gradients_of(apart, BATCH)) < bound


def test_cuda_takes_eight_launches_fewer(null_device, tmp_path):
    """So the runtime has folded each swap into its product, and moved no Transpose back."""
    plans = []
    for without in (PACKING, []):
        step_of(level="O2", without=without).save(tmp_path / f"{len(without)}.onnx")
        plans.append(null_device.plan(tmp_path / f"{len(without)}.onnx", BATCH))
    assert plans[1]["launches"] <= plans[0]["launches"] - 8


def test_layers_stay_apart_if_one_is_frozen_or_products_have_a_rule_of_ones_own(monkeypatch):
    assert not packed_products(step_of(level="O0", train=["wq", "wv", "bq", "bv"]))
    built_in = RULES["MatMul"].body
    monkeypatch.setitem(RULES, "MatMul", Rule(lambda op, dy: built_in(op, dy)))
    assert not packed_products(step_of(level="O0"))


@pytest.mark.slow
@pytest.mark.webgpu
def test_webgpu_runs_it():
    low = ampc.Trainer(step_of(level="O2", target="webgpu", init_loss_scaling=64), device="webgpu")
    assert relative_error(low.gradients(BATCH), gradients_of(step_of(level="O0"), BATCH)) < 1e-2
