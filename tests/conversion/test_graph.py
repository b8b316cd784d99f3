"""Queries, inference, the verifier and the shipped tables."""

import json
import subprocess
import sys

import pytest

import ampc
from ampc.graph.query import values
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.size import Size
from ampc.passes.context import Context
from ampc.passes.manager import Call, load_normalized, run_passes
from ampc.passes.registry import register
from ampc.support.settings import Settings
from tests.helpers import ROOT, parse


def named(text):
    return {value.name: value for value in values(load_normalized(parse(text)).graph)}


def test_true_producers_and_consumers_see_through_casts_and_scopes():
    found = named("""g (float[2] x, bool c) => (float16[2] y, int64[2] n) {
        [source] a = Relu(x) h = Cast<to = 10>(a) [rounding] n = Cast<to = 7>(h)
        y = If(c) <then_branch = t () => (float16[2] p) { [inner] p = Neg(h) },
                   else_branch = e () => (float16[2] q) {
                       w = Cast<to = 1>(h) [deep] r = Abs(w) q = Cast<to = 10>(r) }> }""")
    assert ampc.find_true_prev_op(found["w"]).name == "source"
    assert ampc.find_true_prev_op(found["n"]).name == "rounding"
    assert ampc.find_true_prev_op(found["x"]) is None
    assert [node.name for node in ampc.find_true_post_op(found["a"])] == [
        "rounding",
        "inner",
        "deep",
    ]


def test_symbols_survive_computed_shapes():
    found = named("""g (float[B, S, 12] x) => (float[B, S, 12] y)
        <int64[1] zero = {0}, int64[1] two = {2}, int64[2] heads = {3, -1},
         int64[2] flat = {-1, 12}> {
        s = Shape(x) lead = Slice(s, zero, two) shape = Concat<axis = 0>(lead, heads)
        split = Reshape(x, shape) rows = Reshape(split, flat) y = Reshape(rows, s) }""")
    assert dims_of(found["split"]) == ("B", "S", 3, 4)
    assert dims_of(found["rows"]) == ("B*S", 12)


def test_annotations_from_before_a_batch_was_made_dynamic_are_dropped():
    found = named("""g (float[B, 4] x, int64[2] s) => (float[B, 4] y) <float[1, 4] a, float[1, 4] b>
        { a = Relu(x) b = Reshape(a, s) y = Neg(b) }""")
    assert dims_of(found["a"]) == ("B", 4)
    assert 1 not in dims_of(found["b"])


def test_a_value_that_grows_in_a_loop_gets_no_fixed_size():
    found = named("""g (float[1, 4] x, int64 n) => (float[N, 4] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[1, 4] v) => (bool on, float[2, 4] w)
        { on = Identity(go) w = Concat<axis = 0>(v, x) }> }""")
    assert [type(dim) for dim in dims_of(found["v"])] == [Size, int]


def test_the_verifier_names_the_pass_that_broke_the_graph(monkeypatch):
    monkeypatch.setattr("ampc.passes.registry._passes", dict(ampc.passes.registry._passes))

    @register("drop-first")
    def _(context):
        context.model.graph.remove(context.model.graph[0])

    model = load_normalized(parse("g (float[2] x) => (float[2] y) { a = Relu(x) y = Neg(a) }"))
    context = Context(model, Settings())
    with pytest.raises(ampc.AmpcError, match=r"'drop-first' left the graph invalid.*reads 'a'"):
        run_passes(context, [Call("drop-first")])
    assert [name for name, _ in context.timings] == ["normalize"]


def test_the_shipped_tables_are_those_of_the_installed_runtime(null_device, tmp_path):
    script = ROOT / "scripts" / "update_runtime_tables.py"
    subprocess.run([sys.executable, script, tmp_path], check=True, env=null_device.environment)
    for name in (
        "targets/cuda/kernels.json",
        "targets/webgpu/kernels.json",
        "graph/runtime_ops.json",
    ):
        shipped, fresh = (
            json.loads((root / name).read_text()) for root in (ROOT / "ampc", tmp_path)
        )
        assert shipped["ops"] == fresh["ops"], "run 'make tables'"
