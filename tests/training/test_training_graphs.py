"""Graphs that come with a backward pass: from PyTorch, onnxruntime-training, or by hand."""

import shutil

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import ampc
from ampc import optim
from ampc.graph.query import nodes
from ampc.graph.tensors import LOW_TYPES
from ampc.runtime.devices import emulating
from ampc.runtime.runner import Runner
from ampc.training.importers.ort_checkpoint import read_ort_checkpoint
from models import samples
from tests.helpers import parse, relative_error
from tests.training.compiling import (
    NETWORKS,
    Reference,
    Run,
    compile_step,
    gradients_of,
    with_weights,
)

TOLERANCE = {"float16": 1e-2, "bfloat16": 5e-2}


def count(step, *ops):
    return sum(node.op_type in ops for node in nodes(step.model.graph))


@pytest.mark.parametrize("network", NETWORKS)
def test_a_joint_graph_is_exact_at_o0(network):
    reference = Reference("torch_joint", network)
    model, weights = reference.folder / "joint.onnx", reference.folder / "reference.npz"
    step = compile_step(model, weights=weights, level="O0")
    assert relative_error(gradients_of(step, reference.feeds), reference.gradients) < 1e-5


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("level", ["OD", "O1", "O2"])
@pytest.mark.parametrize("network", NETWORKS)
def test_a_joint_graph_in_16_bits(network, level, dtype, null_device, tmp_path):
    reference = Reference("torch_joint", network)
    model = reference.folder / "joint.onnx"
    step = compile_step(model, optim.AdamW(), weights=reference.weights, level=level, dtype=dtype)
    error = relative_error(gradients_of(step, reference.feeds), reference.gradients)
    assert 1e-5 < error < TOLERANCE[dtype]
    products = [node for node in step.model.graph if node.op_type in ("MatMul", "Gemm")]
    assert {node.outputs[0].dtype for node in products} == {LOW_TYPES[dtype]}
    given = sum(node.op_type in ("MatMul", "Gemm") for node in onnx.load(model).graph.node)
    assert len(products) == given  # scaling left no unscaled copy behind
    step.save(tmp_path / "step.onnx")
    state = {name: tensor.numpy() for name, tensor in step.state.items()}
    assert null_device.plan(tmp_path / "step.onnx", reference.feeds | state)["cpu_float_ops"] == {}


@pytest.mark.parametrize(("level", "tolerance"), [("O0", 1e-4), ("O1", 1e-2), ("O2", 1e-2)])
@pytest.mark.parametrize("file", ["forward.onnx", "training_model.onnx"])
@pytest.mark.parametrize("network", NETWORKS)
def test_onnxruntime_training_networks(network, file, level, tolerance):
    reference = Reference("ort_training", network)
    if file == "forward.onnx":
        options = {"loss": "cross_entropy:logits"}
    else:
        options = {"weights": reference.folder / "checkpoint"}
    optimizer = optim.AdamW(reference.learning_rate)
    step = compile_step(reference.folder / file, optimizer, level=level, **options)
    run = Run(step)
    assert not run.step(reference.feeds)
    assert relative_error(run.gradients(), reference.gradients) < tolerance
    assert run.loss == pytest.approx(reference.loss, rel=tolerance)
    for name, held in step.manifest.statistics.items():
        assert relative_error(run.state[held], reference.after_one_step[name]) < tolerance
    assert set(step.model.opset_imports) == {""}
    forward = step.forward_model().graph
    assert [v.name for v in (*forward.inputs, *forward.outputs)] == ["input", "logits"]


def test_the_checkpoint_reader():
    reference = Reference("ort_training", "conv")
    arrays = read_ort_checkpoint(reference.folder / "checkpoint")
    assert relative_error(arrays, reference.weights) == 0


def test_a_damaged_checkpoint_is_refused(tmp_path):
    whole = (Reference("ort_training", "conv").folder / "checkpoint").read_bytes()
    for length in range(9, len(whole) - 16, 97):
        (tmp_path / "cut").write_bytes(whole[:length])
        with pytest.raises(ampc.AmpcError, match="truncated or damaged"):
            read_ort_checkpoint(tmp_path / "cut")


def test_artifacts_need_their_checkpoint(tmp_path):
    model = shutil.copy(Reference("ort_training", "mlp").folder / "training_model.onnx", tmp_path)
    with pytest.raises(ampc.AmpcError, match=r"no starting value for 'fc1\.weight'.*--weights"):
        compile_step(model)


def regression(gradient, outputs="", ending="", inputs="", declared=True):
    """Least squares, in which the error is a forward value and the seed is folded into 0.25."""
    output = f', float[3, 2] "{gradient}"' if declared else ""
    text = f"""g (float[4, 3] x, float[4, 2] t {inputs}) => (float loss {output} {outputs})
        <float factor = {{0.25}}, float rate = {{0.1}}, float mu = {{0.5}}> {{
        p = MatMul(x, w)
        e = Sub(p, t)
        squares = Mul(e, e)
        loss = ReduceMean<keepdims = 0>(squares)
        xt = Transpose(x)
        product = MatMul(xt, e)
        "{gradient}" = Mul(product, factor)
        {ending}
    }}"""
    model = with_weights(parse(text), w=(3, 2))
    random = np.random.default_rng(1)
    x, t = (random.standard_normal(shape, np.float32) for shape in ((4, 3), (4, 2)))
    w = onnx.numpy_helper.to_array(model.graph.initializer[-1])
    return model, {"x": x, "t": t}, w, lambda w: x.T @ (x @ w - t) / 4


@pytest.mark.parametrize("name", ["w_grad", "w.grad", "grad_w", "w@GRAD", "dw"])
def test_gradient_names(name):
    model, feeds, w, gradient = regression(name)
    step = compile_step(model, grad={"w": "dw"} if name == "dw" else None, init_loss_scaling=64)
    assert count(step, "MatMul", "Gemm") == 2
    assert name not in [value.name for value in step.model.graph.outputs]
    assert relative_error(gradients_of(step, feeds)["w"], gradient(w)) < 2e-3


@pytest.mark.parametrize(
    "ending",
    [
        "w_grad = Tanh(dw)",
        "w_grad = Mul(dw, dw)",
        "w_grad = Add(dw, w)",
        "w_grad = Div(w, dw)",
        "small = Less(dw, rate) w_grad = Where(small, rate, dw)",
        "a, b = Split<num_outputs = 2, axis = 1>(dw) w_grad = Concat<axis = 1>(b, a)",
        "w_grad = Gemm<beta = 2.0>(xt, e, dw)",
        'w_grad = Einsum<equation = "ij,ik,jk->jk">(x, e, w)',
    ],
)
def test_scaling_never_changes_what_a_gradient_is(ending):
    model, feeds, _, _ = regression("dw", ", float[3, 2] w_grad", ending, declared=False)
    plain, scaled = (
        gradients_of(compile_step(model, level="O0", init_loss_scaling=scale), feeds)
        for scale in (1, 1024)
    )
    assert relative_error(scaled, plain) < 1e-6


OWN_UPDATE = {
    "inputs": ", float[3, 2] v",
    "outputs": ", float[3, 2] w_next, float[3, 2] v_next",
    "ending": """slowed = Mul(mu, v) v_next = Add(slowed, w_grad)
                 change = Mul(rate, v_next) w_next = Sub(w, change)""",
    "declared": False,
}
OWN_STATE = {"state": {"w": "w_next", "v": "v_next"}, "weights": {"v": np.zeros((3, 2))}}


@pytest.mark.parametrize("options", [{"level": "O2"}, {"level": "O0"}, {"dtype": "bfloat16"}])
def test_a_graph_keeps_its_own_update(options):
    model, feeds, w, gradient = regression("w_grad", **OWN_UPDATE)
    scaling = {"init_loss_scaling": 256} if options == {"level": "O2"} else {}
    step = compile_step(model, optim.AdamW(), **OWN_STATE, **options, **scaling)
    assert step.manifest.learning_rate is None
    assert step.manifest.state.items() >= OWN_STATE["state"].items()
    run, v = Run(step), 0
    for _ in range(3):
        assert not run.step(feeds)
        v = 0.5 * v + gradient(w)
        w = w - 0.1 * v
        before = run.all_but_the_scaler()
        assert run.step(feeds | {"t": feeds["t"] * np.inf})
        assert run.all_but_the_scaler() == before
    assert relative_error(run.parameters()["w"], w) < 1e-2
    update = step.update_graph().graph
    assert {value.name for value in update.inputs}.isdisjoint(feeds)
    assert not any(node.outputs[0].dtype in LOW_TYPES.values() for node in update)


def test_an_update_that_is_not_declared_is_left_out_with_a_warning():
    model, *_ = regression("w_grad", **OWN_UPDATE)
    with pytest.warns(ampc.AmpcWarning, match="'w_next', 'v_next' left out.*--state"):
        step = compile_step(model)
    assert step.manifest.optimizer == "sgd"


def test_other_outputs_are_kept_and_frozen_gradients_are_not():
    step = compile_step(samples.digits(), freeze=["fc1.*"])
    outputs = [value.name for value in step.model.graph.outputs]
    assert "logits" in outputs
    assert not [name for name in outputs if name.endswith("_grad")]
    assert list(step.manifest.parameters) == ["fc2.weight", "fc2.bias"]
    assert count(step, "Gemm", "MatMul") == 3


def test_a_graphsurgeon_graph_compiles():
    reference = Reference("torch_joint", "mlp")
    graph = gs.import_onnx(onnx.load(reference.folder / "joint.onnx"))
    graph.outputs[0].name = "objective"
    step = compile_step(graph, loss="objective", weights=reference.weights)
    assert relative_error(gradients_of(step, reference.feeds), reference.gradients) < 1e-2


def test_the_count_that_a_joint_loss_divides_by_is_found():
    reference = Reference("torch_joint", "mlp")
    step = compile_step(reference.folder / "joint.onnx", weights=reference.weights)
    labels = np.where(np.arange(8) < 3, -100, reference.feeds["labels"])
    state = {name: tensor.numpy() for name, tensor in step.state.items()}
    outputs = Runner(step.gradient_graph(), emulating()).run(
        state | reference.feeds | {"labels": labels}
    )
    assert outputs[step.manifest.denominator] == 5
