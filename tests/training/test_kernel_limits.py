"""What a step does about the faults and limits of its target's kernels."""

import dataclasses
import math

import numpy as np
import pytest

import ampc
from ampc import optim
from ampc.graph.query import nodes
from ampc.rewrite.tails import misses_its_tail
from ampc.runtime.devices import emulating
from ampc.runtime.runner import Runner
from ampc.targets import cuda
from ampc.targets.target import Limits
from tests.helpers import parse, relative_error
from tests.training.compiling import (
    Run,
    as_feeds,
    compile_step,
    gradients_of,
    with_fed_gradients,
    with_weights,
)


@pytest.fixture
def limit(monkeypatch):
    """Stands in a target with these limits for CUDA."""
    target = cuda.TARGET
    return lambda **sizes: monkeypatch.setattr(
        cuda, "TARGET", dataclasses.replace(target, limits=Limits(**sizes))
    )


def convolution(shape, attributes="pads = [1, 1, 1, 1]", weight=(4, 3, 3, 3), op="Conv"):
    text = f"g (float[{shape}] x) => (float[] y) {{ y = {op}<{attributes}>(x, w, bias) }}"
    return with_weights(parse(text), w=weight, bias=(4,))


def feeds_for(x, y):
    random = np.random.default_rng(0)
    return {"x": random.standard_normal(x, np.float32), "labels": random.standard_normal(y, "f4")}


def gathered(step, feeds):
    """How many elements each Gather of floats gives."""
    names = [n.outputs[0].name for n in step.model.graph if n.op_type == "Gather"]
    state = {name: tensor.numpy() for name, tensor in step.state.items()}
    arrays = Runner(step.cut(names), emulating()).run(state | feeds).values()
    return [array.size for array in arrays if array.dtype.kind == "f"]


@pytest.mark.parametrize("shape", ["6, 3, 9, 9", "n, 3, 9, 9", "n, 3, h, w"])
@pytest.mark.parametrize(
    ("options", "result"),
    [
        ({}, (4, 9, 9)),
        ({"attributes": "strides = [2, 1]", "weight": (4, 3, 3, 2)}, (4, 4, 8)),
        ({"attributes": "group = 1", "weight": (3, 4, 2, 2), "op": "ConvTranspose"}, (4, 10, 10)),
    ],
)
def test_patches_are_gathered_in_parts(limit, shape, options, result):
    model, feeds = convolution(shape, **options), feeds_for((6, 3, 9, 9), (6, *result))
    expected = gradients_of(compile_step(model, loss="mse:y", level="O0"), feeds)
    limit(gathered_elements=3500)
    step = compile_step(model, loss="mse:y", level="O0")
    assert relative_error(gradients_of(step, feeds), expected) < 1e-5
    sizes = gathered(step, feeds)
    assert len(sizes) > 1
    assert max(sizes) <= 3500


def test_grouped_patches_are_gathered_in_parts(limit):
    model = convolution("n, 4, 9, 9", "group = 2", (4, 2, 3, 3))
    feeds = feeds_for((3, 4, 9, 9), (3, 4, 7, 7))
    expected = gradients_of(compile_step(model, loss="mse:y", level="O0"), feeds)
    limit(gathered_elements=3000)
    step = compile_step(model, loss="mse:y", level="O0")
    assert relative_error(gradients_of(step, feeds), expected) < 1e-5
    assert [size for size in gathered(step, feeds) if size] == [2 * 588] * 4 + [588]


@pytest.mark.parametrize("shape", ["n, 3, 9, 9", "n, 3, h, w"])
def test_patches_that_no_parts_can_hold_fail_loudly(limit, shape):
    limit(gathered_elements=3000)
    step = compile_step(convolution(shape), loss="mse:y", level="O0")
    with pytest.raises(ampc.AmpcError, match="Reshape"):
        Run(step).step(feeds_for((40, 3, 9, 9), (40, 4, 9, 9)))


@pytest.mark.parametrize("batch", ["n", 9])
def test_the_provider_gathers_fewer_than_2_to_the_31(null_device, tmp_path, batch):
    model = convolution(f"{batch}, 16, 256, 256", "pads = [7, 7, 7, 7]", (4, 16, 15, 15))
    compile_step(model, loss="mse:y").save(tmp_path / "step.onnx")

    def gathers(rows):
        feeds = {"x": np.zeros((rows, 16, 256, 256), "f4")}
        feeds["labels"] = np.zeros((rows, 4, 256, 256), "f4")
        kernels = null_device.plan(tmp_path / "step.onnx", feeds)["kernels"]
        return sum(count for name, count in kernels.items() if "_GatherKernel" in name)

    assert 9 * 16 * 256**2 * 15**2 < 2**31 < 10 * 16 * 256**2 * 15**2
    assert gathers(9) == 1
    assert batch == 9 or gathers(10) == 2


def test_which_counts_miss_their_tail():
    random = np.random.default_rng(0)
    for count in (2 ** random.uniform(20, 31, 20000)).astype(int).tolist():
        threads = math.ceil(np.float32(count) / np.float32(256)) * 256
        assert misses_its_tail(count, 2**24) == (threads < count)


@pytest.mark.parametrize("shape", ["1, 3, 9, 9", "n, 3, 9, 9", "n, 3, h, w"])
def test_a_tail_that_could_be_missed_is_surplus(limit, shape):
    model, feeds = convolution(shape), feeds_for((1, 3, 9, 9), (1, 4, 9, 9))
    expected = gradients_of(compile_step(model, loss="mse:y", level="O0", target="onnx"), feeds)
    limit(exactly_counted=2)
    step = compile_step(model, loss="mse:y", level="O0")
    assert relative_error(gradients_of(step, feeds), expected) < 1e-6
    for node in nodes(step.model.graph):
        if node.op_type == "Pad" and shape[0] == "n":
            assert [reader.op_type for reader in node.outputs[0].consumers()] == ["Slice"]
    assert shape[0] != "n" or gathered(step, feeds)[-1] >= 3 * 81 * 9 + 64


def test_counts_that_are_always_safe_cost_nothing():
    model = convolution("n, 64, 14, 14", weight=(4, 64, 3, 3))
    padded = [n for n in compile_step(model, loss="mse:y").model.graph if n.op_type == "Pad"]
    assert [reader.op_type for reader in padded[0].outputs[0].consumers()] == ["Reshape"]


@pytest.mark.parametrize(("dtype", "channels_last"), [("float16", False), ("bfloat16", True)])
def test_sums_over_the_batch_are_not_atomic_in_16_bits(null_device, tmp_path, dtype, channels_last):
    text = """g (float[n, 4, 8, 8] x) => (float[n, 64, 16] y) <int64[3] flat = {0, 64, 8}> {
        c = Conv<pads = [1, 1, 1, 1]>(x, kernel, shift)
        t = Transpose<perm = [0, 2, 3, 1]>(c)
        rows = Reshape(t, flat)
        p = MatMul(rows, w)
        h = Add(p, bias)
        y = LayerNormalization(h, gain, offset)
    }"""
    text = text if channels_last else text.replace("0, 2, 3, 1", "0, 1, 3, 2")
    weights = {"kernel": (8, 4, 3, 3), "shift": (8,), "w": (8, 16)}
    model = with_weights(parse(text), **weights, bias=(16,), gain=(16,), offset=(16,))
    feeds = feeds_for((64, 4, 8, 8), (64, 64, 16))
    step = compile_step(model, loss="mse:y", level="O2", dtype=dtype)
    exact = gradients_of(compile_step(model, loss="mse:y", level="O0", target="onnx"), feeds)
    assert relative_error(gradients_of(step, feeds), exact) < 2e-2
    step.save(tmp_path / "step.onnx")
    plan = null_device.plan(tmp_path / "step.onnx", feeds)
    atomic = [name for name in plan["kernels"] if "reduce_matrix_rows" in name]
    assert not [name for name in atomic if "<float, float" not in name]
    assert "cudnnReduceTensor" not in plan["kernels"]
    summed = [n.inputs[0] for n in step.model.graph if n.op_type == "ReduceSum"]
    assert not [x for x in summed if x.dtype.name == "FLOAT" and len(x.shape) > 1]


def one_step(folder, feeds):
    ampc.Trainer(folder / "step.onnx", "cuda").step(feeds)


def test_a_norm_after_an_add_in_a_branch_runs(null_device, tmp_path):
    model = parse("""g (float[2, 4, 16] x, bool go) => (float[2, 4, 16] y) { y = If(go) <
        then_branch = a () => (float[2, 4, 16] t) {
            p = MatMul(x, w) s = Add(x, p) t = LayerNormalization(s, gain) },
        else_branch = b () => (float[2, 4, 16] e) { e = Identity(x) } > }""")
    step = compile_step(with_weights(model, w=(16, 16), gain=(16,)), loss="mse:y")
    step.save(tmp_path / "step.onnx")
    null_device.call(one_step, tmp_path, feeds_for((2, 4, 16), (2, 4, 16)) | {"go": np.array(True)})


@pytest.mark.parametrize("clip", [optim.ClipGradByGlobalNorm(1), optim.ClipGradByNorm(1)])
@pytest.mark.parametrize("size", [1e-3, 1e3, 1e25, 1e37, np.inf, np.nan])
def test_norms_need_no_float64(clip, size):
    model = with_fed_gradients({"a": [0, 0], "b": [0, 0, 0]})
    gradients = {"a": np.array([size, 0.5]), "b": np.array([0.1, -size, 0])}
    step = compile_step(model, optim.SGD(1, grad_clip=clip, bucket_size=3), level="O0")
    assert not any(n.outputs[0].dtype.name == "DOUBLE" for n in step.model.graph)
    run = Run(step)
    assert run.step(as_feeds(gradients)) == (not np.isfinite(size))
    norms = {name: np.linalg.norm(gradient) for name, gradient in gradients.items()}
    if clip.kind == "global_norm":
        norms = dict.fromkeys(norms, np.hypot(*norms.values()))
    for name, found in run.parameters().items():
        expected = -gradients[name] / max(norms[name], 1) if np.isfinite(size) else 0
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-37)
