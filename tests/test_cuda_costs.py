"""Costs and limits of the CUDA provider that ampc works around, as the null device sees them.

A failure here means that a new ONNX Runtime has changed one, and a workaround may be due to go.
"""

import numpy as np
import onnx
import pytest

from tests.helpers import parse
from tests.null_device import counting

CUDA = "CUDAExecutionProvider"


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.fixture
def plan(null_device, tmp_path):
    def run(text, **feeds):
        onnx.save(parse(text), tmp_path / "model.onnx")
        return null_device.plan(tmp_path / "model.onnx", feeds)

    return run


@pytest.mark.parametrize(
    ("sizes", "row", "positions"),
    [
        ([1280] * 5, (), 0),
        ([1280] * 3 + [2560], (), 0),  # up to 4 pieces are free, on the last axis only
        ([1280] * 4 + [2560], (), 7680),
        ([10] * 3 + [20], (128,), 50),
        ([10] * 4 + [20], (128,), 60),
    ],
)
def test_an_uneven_split_uploads_an_index_for_each_position(plan, sizes, row, positions):
    names, shape = [f"y{index}" for index in range(len(sizes))], "?" + ", W" * len(row)
    text = f"""g (float[{shape}] x) => ({", ".join(f"float[{shape}] {name}" for name in names)})
        <int64[{len(sizes)}] sizes = {{{", ".join(map(str, sizes))}}}>
        {{ {", ".join(names)} = Split(x, sizes) }}"""
    uploaded = plan(text, x=ones(sum(sizes), *row))["bytes_to_device"]
    assert 8 * positions <= uploaded <= 8 * positions + 24 * len(sizes) * bool(positions)


@pytest.mark.parametrize(
    ("pieces", "last", "positions"), [(32, 1001, 0), (33, 1000, 0), (33, 1001, 33001)]
)
def test_an_uneven_concat_of_over_32_uploads_an_index_for_each_position(
    plan, pieces, last, positions
):
    text = f"""g (float[N] x, float[M] z) => (float[?] y)
        {{ y = Concat<axis = 0>({"x, " * (pieces - 1)} z) }}"""
    uploaded = plan(text, x=ones(1000), z=ones(last))["bytes_to_device"]
    assert 8 * positions <= uploaded <= 8 * positions + 24 * pieces


@pytest.mark.parametrize("op", ["Gather", "Pad"])
def test_a_grid_is_sized_through_a_float(plan, op):
    def threads(size):
        if op == "Pad":
            text = """g (float16[N] x) => (float16[?] y)
                <int64[2] pads = {0, 1}> { y = Pad(x, pads) }"""
            return plan(text, x=ones(size - 1, dtype=np.float16))["threads"]
        text = "g (float16[2] x, int32[N] at) => (float16[N] y) { y = Gather(x, at) }"
        return plan(text, x=ones(2, dtype=np.float16), at=ones(size, dtype=np.int32))["threads"]

    assert threads(2**20 + 1) > threads(2**20)
    assert threads(2**24 + 1) == threads(2**24)  # so the last element stays unwritten


def test_add_and_layer_norm_are_fused_even_if_the_deviation_is_read(plan):
    text = """g (float[2, 4, 8] x, float[2, 4, 8] z, float[8] s) => (float[2, 4, 8] y, float[?, ?, ?] r) {
        sum = Add(x, z)
        normed, mean, inverse = LayerNormalization(sum, s, s)
        y = Relu(normed)
        r = Neg(%s)
    }"""  # noqa: E501
    feeds = {"x": ones(2, 4, 8), "z": ones(2, 4, 8), "s": ones(8)}
    assert "SkipLayerNormalization" in plan(text % "y", **feeds)["ops"]
    with pytest.raises(Exception, match="Missing Input: inverse"):
        plan(text % "inverse", **feeds)


def test_a_loop_waits_for_the_host_on_each_turn(plan):
    text = """g (float[8] x) => (float[8] y) <int64 turns = {%d}, bool start = {1}> {
        y = Loop(turns, start, x) <body = b (int64 i, bool go, float[8] v) => (bool on, float[8] w)
            { on = Identity(go) w = Neg(v) }>
    }"""
    assert plan(text % 12, x=ones(8))["waits"] - plan(text % 2, x=ones(8))["waits"] == 10


def test_sequence_insert_copies_the_whole_sequence(plan):
    def copies(count):
        inserts = " ".join(f"s{n + 1} = SequenceInsert(s{n}, x)" for n in range(count))
        text = f"""g (float[8] x) => (float[?] y)
            {{ s0 = SequenceConstruct(x) {inserts} y = ConcatFromSequence<axis = 0>(s{count}) }}"""
        return plan(text, x=ones(8))["kernels"]["cudaMemcpy"]

    assert copies(21) - copies(20) > 20


def start(text, lean=False):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    if lean:
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
    return ort.InferenceSession(parse(text).SerializeToString(), options, [CUDA])


def plans_built(sizes):
    session = start("""g (float[1, 4, N, N] x, float[4, 4, 3, 3] w) => (float[?, ?, ?, ?] y)
        { y = Conv(x, w) }""")
    built = []
    for size in sizes:
        with counting() as counts:
            session.run(None, {"x": ones(1, 4, size, size), "w": ones(4, 4, 3, 3)})
        built.append(counts["cudnn_plans"] > 0)
    return built


def test_a_convolution_plans_for_each_new_shape_and_keeps_only_recent_plans(null_device):
    assert null_device.call(plans_built, [8, 8, 9, 8]) == [True, False, True, False]
    assert null_device.call(plans_built, [*range(8, 48), 8])[-1]


def reserved_mb(lean, runs):
    """For a chain of 4 MB tensors, of each of which the largest element is wanted."""
    links = range(32)
    body = " ".join(f"x{n + 1} = Sin(x{n}) m{n} = ReduceMax(x{n + 1})" for n in links)
    outputs = ", ".join(f"float[1] m{n}" for n in links)
    sessions, reserved = {}, []
    for name, size in runs:
        if name not in sessions:
            sessions[name] = start(f"g (float[N] x0) => ({outputs}) {{ {body} }}", lean)
        with counting() as counts:
            sessions[name].run(None, {"x0": ones(size)})
        reserved.append(counts["peak_reserved_bytes"] / 1e6)
    return reserved


def test_the_default_order_keeps_traced_tensors_alive(null_device):
    runs = [("a", 10**6)] * 2
    assert sum(null_device.call(reserved_mb, False, runs)) > 32 * 4
    assert sum(null_device.call(reserved_mb, True, runs)) < 8 * 4


def test_each_session_has_an_arena_of_its_own_that_does_not_shrink(null_device):
    runs = [("a", 10**6), ("a", 8), ("a", 10**6), ("b", 10**6)]
    first, _, again, other = null_device.call(reserved_mb, True, runs)
    assert again == 0 and other == first >= 8
