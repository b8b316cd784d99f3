"""Gradients through quantization, against those of the float model that it stands for."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import ampc
from ampc.graph.query import constant_nodes
from tests.autodiff.checking import run, with_gradients
from tests.conversion.judging import run_fp32
from tests.finetuning.bases import (
    batch,
    classifier,
    compiled,
    cross_entropy,
    exported,
    logits_of,
    normal,
    trained,
    weights_of,
    with_arrays,
)
from tests.helpers import parse, relative_error

X, DY = normal(4, 6), normal(4, 6, seed=1)
STEP = np.float32(0.01)
BY_ROW = np.array([0.002, 0.01, 0.02, 0.005], np.float32)
BY_BLOCK = np.abs(normal(4, 2, seed=2)) / 5 + np.float32(0.05)
ROUND_TRIPS = {
    "signed": ("", "", STEP, np.int8(-20), STEP),
    "unsigned": ("", "", STEP, np.uint8(30), STEP),
    "by row": ("", "<axis=0>", BY_ROW, np.array([0, 9, -9, 3], np.int8), BY_ROW[:, None]),
    "in blocks": ("", "<axis=1, block_size=4>", BY_BLOCK, np.zeros((4, 2), ml_dtypes.int4),
                  BY_BLOCK.repeat(4, 1)[:, :6]),
    "the runtime's": ("com.microsoft.", "", STEP / 400, np.int16(0), STEP / 400),
}  # fmt: skip


def gradient(body, arrays, x=X, dy=DY):
    """Of the sum of ``y * dy``. Returns ``y`` too, which must be the model's own."""
    source = with_arrays(parse(f"g (float{list(x.shape)} x) => (float[] y) {{ {body} }}"), arrays)
    got = run(with_gradients(source, ["x"]), {"x": x, "w_y": dy})
    np.testing.assert_allclose(got["y"], run_fp32(source, {"x": x})["y"], rtol=1e-4, atol=1e-4)
    return got["d_x"]


@pytest.mark.parametrize("form", ROUND_TRIPS)
def test_a_gradient_passes_straight_through_rounding_and_stops_at_clipping(form):
    domain, attributes, scale, zero, spread = ROUND_TRIPS[form]
    body = f"""q = {domain}QuantizeLinear{attributes}(x, s, z)
        y = {domain}DequantizeLinear{attributes}(q, s, z)"""
    shift = zero.astype(np.float32)
    level = np.round(X / spread) + (shift[:, None] if shift.ndim == 1 else shift.flat[0])
    limits = ml_dtypes.iinfo(zero.dtype)
    inside = (level >= limits.min) & (level <= limits.max)
    assert 0 < inside.sum() < inside.size
    np.testing.assert_allclose(gradient(body, {"s": scale, "z": zero}), DY * inside)


def test_another_scale_on_the_way_back_scales_the_gradient():
    body = "q = QuantizeLinear(x, s, z) c = Cast<to=3>(q) y = DequantizeLinear(c, t, z)"
    arrays = {"s": np.float32(0.05), "t": np.float32(0.15), "z": np.int8(0)}
    np.testing.assert_allclose(gradient(body, arrays), DY * 3, rtol=1e-6)


QUANTIZE = "q, scale, zero = DynamicQuantizeLinear(x)"
DYNAMIC = [
    f"""{QUANTIZE} p = MatMulInteger(q, w, zero, z) f = Cast<to=1>(p) both = Mul(s, scale)
        y = Mul(f, both)""",
    "y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z)",
    f"{QUANTIZE} y = com.microsoft.MatMulIntegerToFloat(q, w, scale, s, zero, z)",
]


@pytest.mark.parametrize("body", DYNAMIC)
@pytest.mark.parametrize("columns", [(), (6,)])
def test_a_dynamically_quantized_product_has_the_gradient_of_its_weight(body, columns):
    random = np.random.default_rng(0)
    w, z = random.integers(0, 255, (6, 6), np.uint8), random.integers(99, 140, columns, np.uint8)
    s = np.asarray(random.uniform(0.01, 0.02, columns), np.float32)
    expected = DY @ ((w.astype(np.float32) - z) * s).T
    assert relative_error(gradient(body, {"w": w, "s": s, "z": z}), expected) < 1e-5


def test_quantized_convolution_and_attention_follow_their_float_forms():
    x, s = normal(1, 3, 4), np.float32(0.005)
    forms = [
        ("p = ConvInteger<pads=[1,0]>(q, w, zero) f = Cast<to=1>(p)"
         " t = Mul(scale, s) y = Mul(f, t)",
         "y = Conv<pads=[1,0]>(x, w)", (3, 3, 2)),
        ('y = com.microsoft.QAttention<num_heads=2>(q, w, c, scale, s, "", zero)',
         "y = com.microsoft.Attention<num_heads=2>(x, w, c)", (4, 12)),
    ]  # fmt: skip
    for body, reference, shape in forms:
        w, dy = np.random.default_rng(0).integers(0, 120, shape, np.uint8), normal(1, 3, 4, seed=1)
        arrays = {"w": w, "s": s, "c": normal(12)}
        expected = gradient(reference, arrays | {"w": w * s}, x, dy)
        assert relative_error(gradient(f"{QUANTIZE} {body}", arrays, x, dy), expected) < 0.02


def test_integer_arithmetic_with_no_gradient_is_refused_and_not_passed_over():
    body = """q = QuantizeLinear(x, s, z) p = QLinearMatMul(q, s, z, w, s, z, s, z)
        d = DequantizeLinear(p, s, z) y = Add(x, d)"""
    with pytest.raises(ampc.AmpcError, match=r"QLinearMatMul node .* computes with its integers"):
        gradient(body, {"s": STEP, "z": np.uint8(9), "w": np.ones((6, 6), np.uint8)})


def test_weights_behind_fake_quantization_train_and_stay_behind_it(tmp_path):
    model = parse("""g (float[n, 3, 32] x) => (float[n, 5] logits) {
        q = QuantizeLinear<axis=0>(w, scales, zeros) d = DequantizeLinear<axis=0>(q, scales, zeros)
        flat = Flatten(x) logits = Gemm<transB=1>(flat, d) }""")
    arrays = {"w": normal(5, 96, spread=0.1), "scales": np.linspace(4e-3, 6e-3, 5, dtype="f")}
    step = compiled(with_arrays(model, arrays | {"zeros": np.zeros(5, np.int8)}), level="O1")
    assert list(step.manifest.parameters) == ["w"]
    result = exported(trained(step, batch()), tmp_path)
    assert [node.op_type for node in result.graph.node[:2]] == [
        "QuantizeLinear",
        "DequantizeLinear",
    ]


def in_four_bits(model, _):
    quantizer = MatMulNBitsQuantizer(model, block_size=16)
    quantizer.process()
    return quantizer.model.model


def in_eight_bits(model, folder):
    quantize_dynamic(model, folder / "int8.onnx", weight_type=QuantType.QUInt8, per_channel=True)
    return onnx.load(folder / "int8.onnx")


@pytest.mark.parametrize(("quantize", "error"), [(in_four_bits, 0.2), (in_eight_bits, 0.03)])
def test_lora_on_a_quantized_base_follows_the_float_one(quantize, error, tmp_path):
    base, feeds = quantize(classifier(), tmp_path), batch()
    lora = ampc.LoRA(rank=2, targets=["body.*"])
    step = compiled(base, lora=lora)
    got, expected = (
        ampc.Trainer(each, "cpu").gradients(feeds)
        for each in (step, compiled(classifier(), lora=lora))
    )
    assert relative_error(got, expected) < error
    assert set(step.manifest.lora.modules) == {"body.up", "body.down"}

    trainer = trained(compiled(base, lora=lora, level="O1"), feeds)
    result = exported(trainer, tmp_path)
    loss = cross_entropy(logits_of(result, feeds), feeds["labels"])
    assert loss == pytest.approx(trainer.evaluate(feeds).loss, rel=0.05)
    kept, given = weights_of(result), weights_of(base)
    assert "body.up.lora_B.weight" in kept
    assert all(np.array_equal(kept[n], a) for n, a in given.items() if a.dtype == np.uint8)


def test_the_runtime_does_not_unpack_a_four_bit_weight_when_it_loads_the_step(tmp_path):
    step = compiled(in_four_bits(three_layers(), tmp_path), "mse:y", "O2", lora=["first*"])
    _, unpacking = (n for n in step.model.graph if n.op_type == "GatherBlockQuantized")
    assert unpacking not in constant_nodes(step.model.graph)
    assert unpacking.outputs[0].dtype == onnx.TensorProto.FLOAT16
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(step.to_proto().SerializeToString(), options)
    stored = weights_of(onnx.load(tmp_path / "run.onnx")).values()
    assert [array.dtype for array in stored if array.size >= 64 * 32] == [np.uint8] * 3


def three_layers():
    model = parse("""g (float[2, 64] x) => (float[2, 64] y) {
        h = MatMul(x, first) k = MatMul(h, second) y = MatMul(k, third) }""")
    names = ("first", "second", "third")
    return with_arrays(model, {name: normal(64, 64, seed=i) / 8 for i, name in enumerate(names)})


def test_module_paths_outlive_the_quantizer():
    """PyTorch's default exporter leaves a weight's path only on what the quantizer replaces."""
    model = parse("g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, val_1) }")
    path = "model.layers.0.q_proj.weight"
    signature = f"p_weight: PARAMETER target='{path}'"
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value=signature
    )
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("val_1", 1, [64, 64]))
    model.graph.value_info[0].metadata_props.add(
        key="pkg.onnxscript.optimizer.folded_from", value=f"['{path}']"
    )
    step = compiled(
        in_four_bits(with_arrays(model, {"val_1": normal(64, 64)}), None), "mse:y", lora=["q_proj"]
    )
    assert list(step.manifest.lora.modules) == ["model.layers.0.q_proj"]
    assert not any("does not use" in note for note in step.report.notes)
