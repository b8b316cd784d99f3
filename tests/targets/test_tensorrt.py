"""What is made for TensorRT builds in its own builder, and is right in emulation."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ampc
from ampc.data.decoding.feeds import next_step, whole_prompt
from ampc.data.decoding.roles import find_decoder
from ampc.graph.tensors import FLOAT, LOW_TYPES
from ampc.passes.manager import load_normalized
from ampc.runtime.devices import emulating, resolve_device
from ampc.runtime.kernel_check.probes import Drawn, Probe
from ampc.runtime.runner import Runner
from ampc.targets import find_target
from models import decoders
from scripts import update_tensorrt_table
from tests import engines
from tests.conversion.judging import (
    DTYPES,
    TOLERANCE,
    convert,
    run_fp32,
    run_independently,
    with_weights,
    worst_error,
)
from tests.helpers import CASES, case_names, parse, relative_error
from tests.targets.networks import attending
from tests.training.compiling import NETWORKS, Reference, Run, compile_step

TARGET = find_target("tensorrt")
NOT_BUILT_IN_FP32 = {
    "contrib_ops", "int4_fused_residual", "loop_nested", "ml_ops", "nms", "range_positions",
    "resize_scales_roi", "sequence_ops",
}  # fmt: skip
builds = pytest.mark.tensorrt


def converted(model, dtype="float16", **options):
    return convert(model, dtype, target="tensorrt", **options)


def emulated(model, feeds):
    return Runner(load_normalized(model), emulating("tensorrt")).run(feeds)


def error_of(model, feeds, expected):
    return max(worst_error(run(model, feeds), expected) for run in (emulated, run_independently))


def refusal(model, feeds):
    return engines.refusal(model, {name: array.shape for name, array in feeds.items()})


def nodes_of(model, op):
    return [node for node in ir.from_proto(model).graph if node.op_type == op]


@builds
@pytest.mark.slow
def test_the_table_is_what_the_builder_takes():
    stored = json.loads(update_tensorrt_table.TABLE.read_text())["ops"]
    assert update_tensorrt_table.table() == stored, "run make tables"


def attention(*shapes, **attributes):
    return Probe("Attention", [shape and Drawn(shape) for shape in shapes], attributes, opset=23)


HEADS, IMAGE = (2, 4, 8, 16), Drawn((2, 8, 6, 6))
FORMS = [
    *(attention(*[("batch", 4, "length", size)] * 3) for size in (8, 16, 24, 256, 264)),
    attention(*[(1, 1, 8, 16)] * 3),
    attention(HEADS, HEADS, (2, 4, 8, 32)),
    attention(HEADS, (2, 2, 8, 16), (2, 2, 8, 16), (2, 1, 1, 8)),
    attention(HEADS, HEADS, HEADS, is_causal=1),
    attention(HEADS, HEADS, HEADS, (2, 1, 8, 8), is_causal=1),
    attention(HEADS, HEADS, HEADS, None, HEADS, HEADS),
    attention(HEADS, HEADS, HEADS, softcap=3.0),
    Probe("RotaryEmbedding", [Drawn(HEADS), *[Drawn((1, 8, 8))] * 2], opset=23),
    Probe("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "dilations": [2, 2]}),
    Probe("ScatterND", [Drawn((2, 4)), np.array([[0]]), Drawn((1, 4))], {"reduction": "add"}),
    Probe("ScatterElements", [Drawn((2,)), np.array([0]), Drawn((1,))], {"reduction": "add"}),
    Probe(
        "GRU",
        [Drawn((5, 2, 8)), *[Drawn((1, 24, 8))] * 2, None, np.array([5, 3], np.int32)],
        {"hidden_size": 8},
    ),
]


@builds
@pytest.mark.slow
@pytest.mark.parametrize("probe", FORMS, ids=lambda probe: probe.op)
def test_a_quirk_is_what_the_builder_refuses(probe):
    half = LOW_TYPES["float16"]
    model = probe.model(half)
    assert bool(TARGET.quirk(model.graph[-1], half)) == bool(engines.refusal(ir.to_proto(model)))


@builds
@pytest.mark.slow
@pytest.mark.parametrize("name", case_names())
def test_a_case_that_builds_in_fp32_builds_in_16_bits_and_is_right(name):
    path = CASES / name / "model.onnx"
    feeds, expected = (
        dict(np.load(CASES / name / f"{kind}.npz")) for kind in ("feeds", "expected")
    )
    assert bool(refusal(path, feeds)) == (name in NOT_BUILT_IN_FP32)
    for dtype in DTYPES:
        model = converted(path, dtype, data=feeds).model
        assert error_of(model, feeds, expected) <= TOLERANCE[dtype]
        if name == "contrib_ops" or name not in NOT_BUILT_IN_FP32:
            assert refusal(model, feeds) is None


@builds
@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "dtype"), [("O1", "float16"), ("O2", "float16"), ("O2", "bfloat16")]
)
@pytest.mark.parametrize("network", NETWORKS)
def test_a_step_builds_as_one_engine_and_its_gradients_hold(network, level, dtype):
    reference = Reference("ort_training", network)
    step = compile_step(
        reference.folder / "forward.onnx", ampc.optim.AdamW(), loss="cross_entropy:logits",
        level=level, dtype=dtype, target="tensorrt",
    )  # fmt: skip
    assert refusal(ir.to_proto(step.model), reference.feeds) is None
    run = Run(step, "tensorrt")
    assert not run.step(reference.feeds)
    assert 1e-5 < relative_error(run.gradients(), reference.gradients) < TOLERANCE[dtype]


@builds
@pytest.mark.slow
def test_a_step_with_repeated_tokens_dropout_and_overlapping_pools_builds():
    model = parse(
        """g (int64[N,6,6] tokens) => (float[N,3] logits) <float rate = {0}, bool on = {1}> {
            e = Gather(table, tokens) image = Transpose<perm=[0,3,1,2]>(e)
            c = Conv<pads=[1,1,1,1]>(image, kernel)
            p = MaxPool<kernel_shape=[3,3], strides=[2,2]>(c) d = Dropout(p, rate, on)
            f = Flatten(d) logits = MatMul(f, w) }""",
        21,
    )
    model = with_weights(model, table=(5, 4), kernel=(4, 4, 3, 3), w=(16, 3))
    feeds = {"tokens": np.random.default_rng(0).integers(-5, 5, (2, 6, 6)), "labels": np.arange(2)}
    runs = {}
    for target in ("cuda", "tensorrt"):
        step = compile_step(model, loss="cross_entropy:logits", level="O0", target=target)
        runs[target] = Run(step, target)
        runs[target].step(feeds)
    assert refusal(ir.to_proto(step.model), feeds) is None
    assert relative_error(runs["tensorrt"].gradients(), runs["cuda"].gradients()) < 1e-5


@builds
@pytest.mark.slow
def test_a_graph_with_its_own_backward_pass_builds():
    reference = Reference("torch_joint", "transformer")
    model = reference.folder / "joint.onnx"
    step = compile_step(model, weights=reference.weights, target="tensorrt")
    assert refusal(ir.to_proto(step.model), reference.feeds) is None
    run = Run(step, "tensorrt")
    assert not run.step(reference.feeds)
    assert relative_error(run.gradients(), reference.gradients) < TOLERANCE["float16"]


@builds
@pytest.mark.parametrize(
    ("features", "options", "fused"),
    [
        (16, {}, 1),
        (8, {}, 0),
        (16, {"max_opset": 22}, 0),
        (16, {"op_lists": ampc.OpLists(fp32=["Attention"])}, 0),
    ],
)
def test_attention_is_one_layer_only_where_there_is_a_kernel(features, options, fused):
    """The builder refuses an Attention for which it has no fused kernel, as in fp32."""
    source, feeds = attending(features)
    model = converted(source, data=feeds, **options).model
    assert len(nodes_of(model, "Attention")) == fused
    assert refusal(model, feeds) is None
    assert error_of(model, feeds, run_fp32(source, feeds)) < 1e-2


@builds
@pytest.mark.slow
@pytest.mark.parametrize("style", ["separate", "fused"])
def test_a_decoder_builds_with_its_cache(style):
    source = decoders.decoder(style)
    decoder = find_decoder(load_normalized(source))
    feeds = whole_prompt(decoder, decoders.prompt(style))
    feeds = next_step(decoder, feeds, run_fp32(source, feeds))
    result = converted(source, data=feeds, low_io=["past*", "present*"])
    assert result.report.check.passed
    assert refusal(result.model, feeds) is None


def test_a_product_is_taken_to_add_up_in_fp16_but_not_in_bf16():
    probe = Probe("MatMul", [Drawn((16, 4096)), Drawn((4096, 16))])
    for name, dtype in LOW_TYPES.items():
        _, feeds = next(probe.stimuli(dtype))
        exact = feeds["x0"] @ feeds["x1"]
        cuda, tensorrt = (
            relative_error(Runner(probe.model(dtype), emulating(target)).run(feeds)["y"], exact)
            for target in ("cuda", "tensorrt")
        )
        assert tensorrt > 5 * cuda if name == "float16" else tensorrt == cuda


def test_a_long_product_adds_in_fp32_what_it_reads_in_fp16():
    source = parse("g (float[N,9000] x) => (float[N,8] y) { y = MatMul(x, w) }", 21)
    result = converted(with_weights(source, w=(9000, 8)), probe=False)
    assert (result.report.low_share, result.report.warnings) == (1, [])
    (product,) = nodes_of(result.model, "MatMul")
    for factor in product.inputs:
        assert factor.producer().op_type == "Cast"
        assert (factor.producer().inputs[0].dtype, factor.dtype) == (LOW_TYPES["float16"], FLOAT)


def test_auto_emulates_even_beside_a_gpu(monkeypatch):
    monkeypatch.setattr("ampc.runtime.providers.cuda_obstacle", lambda index=0: None)
    assert resolve_device("auto", "cuda").name == "cuda"
    assert resolve_device("auto", "tensorrt") == emulating("tensorrt")


QUANTIZED = """g (float[N,16] x) => (float[N,16] y) <float s = {0.05}, int8 z = {0}> {
    a = MatMul(x, first) q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z)
    wq = QuantizeLinear(w, s, z) wd = DequantizeLinear(wq, s, z) wt = Transpose(wd)
    p = MatMul(d, wt) b = Add(p, bias) r = Relu(b)
    q2 = QuantizeLinear(r, s, z) d2 = DequantizeLinear(q2, s, z)
    only = QuantizeLinear(v, s, z) vd = DequantizeLinear(only, s, z)
    h = MatMul(d2, last) y = MatMul(h, vd) }"""


@builds
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_cast_parts_a_quantized_pattern(dtype):
    weights = dict.fromkeys(("first", "w", "v", "last"), (16, 16))
    source = with_weights(parse(QUANTIZED, 21), bias=(16,), **weights)
    model = converted(source, dtype, probe=False).model
    readers = {name: node.op_type for node in model.graph.node for name in node.input}
    kept = ("q", "d", "wd", "wt", "p", "b", "r", "q2", "vd")
    assert "Cast" not in [readers[name] for name in kept]
    assert nodes_of(model, "MatMul")[0].outputs[0].dtype == LOW_TYPES[dtype]
    assert engines.refusal(model) is None


def with_plugin():
    model = parse(
        """g (float[N,8] x, int64[N] n) => (float[N,8] y, int32[N] count) {
            a = MatMul(x, w) b, count = trt.Sparse(a, gain, n) y = MatMul(b, w) }""",
        21,
    )
    model.opset_import.append(onnx.helper.make_opsetid("trt", 1))
    return with_weights(model, w=(8, 8), gain=(8,))


@pytest.mark.parametrize(
    ("types", "operands", "casts"),
    [
        ("fp16", ["FLOAT16", "FLOAT16", "INT64"], 2),
        ("fp16,fp32,int32:fp16,int32", ["FLOAT16", "FLOAT", "INT32"], 3),
        ("fp32", ["FLOAT", "FLOAT", "INT64"], 4),
    ],
)
def test_a_plugin_has_the_types_that_are_named(types, operands, casts, cli, tmp_path):
    source, out, plan = tmp_path / "model.onnx", tmp_path / "out.onnx", tmp_path / "plan.json"
    onnx.save(with_plugin(), source)
    command = ["convert", source, "-o", out, "--target", "tensorrt"]
    outcome = cli(*command, "--custom-op", f"Sparse={types}", "--save-plan", plan)
    assert outcome.status == 0 and "does not take" not in outcome.stderr
    model = onnx.load(out)
    (plugin,) = nodes_of(model, "Sparse")
    assert [value.dtype.name for value in plugin.inputs] == operands
    assert [value.dtype.name for value in plugin.outputs] == [operands[0], "INT32"]
    assert {node.outputs[0].dtype.name for node in nodes_of(model, "MatMul")} == {"FLOAT16"}
    assert len(nodes_of(model, "Cast")) == casts
    assert convert(source, plan=plan).model.graph.node == model.graph.node


@pytest.mark.parametrize(
    ("named", "words"),
    [
        ({"Sparce": "fp16"}, "no custom op of the model.*Sparse"),
        ({"MatMul": "fp16"}, "no custom op of the model"),
        ({"Sparse": "fp61"}, "unknown type 'fp61'"),
        ({"Sparse": "fp16,fp16"}, "must be one float type"),
        ({"trt.Sparse": "fp16:fp16"}, "3 operands and 2 results"),
    ],
)
def test_a_slip_in_a_plugins_types_is_refused(named, words):
    with pytest.raises(ampc.AmpcError, match=words):
        converted(with_plugin(), custom_ops=named)


def test_what_tensorrt_will_refuse_is_named():
    warnings = converted(with_plugin(), probe=False).report.warnings
    assert any("trt.Sparse" in text and "--custom-op" in text for text in warnings)
    warnings = converted(CASES / "sequence_ops/model.onnx", probe=False).report.warnings
    assert any("does not take the SequenceAt" in text for text in warnings)
