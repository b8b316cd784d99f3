"""What the driver does for every rewrite, seen through users' own."""

import json

import pytest

import ampc
from ampc.graph import marks
from ampc.passes.manager import load_normalized
from ampc.rewrite import rule
from ampc.rewrite.journal import Journal
from tests.conversion.judging import convert, decisions, normal, with_weights
from tests.helpers import parse
from tests.rewrites.applying import apply_stage, assert_same, model_of
from tests.rewrites.examples import CENTER, RMS, SPREAD

SOFTSIGN = "a = Abs(x) b = Add(one, a) y = Div(x, b)"


def softsign(op, x):
    return x / (op.Abs(x) + 1)


def register_softsign(**options):
    ampc.rewrite_rule("softsign", softsign, **options)(lambda m: m.b.Softsign(m.x))


def fused(body, prepare=None, **options):
    source, journal = model_of(body, **options), Journal()
    model = load_normalized(source)
    if prepare:
        prepare(model)
    apply_stage(model, rule.FUSE, journal)
    assert_same(source, model)
    return " ".join(node.op_type for node in model.graph), journal, model


@pytest.mark.parametrize(
    ("body", "outputs", "reason"),
    [
        ("a = Abs(x) b = Add(a, one) s = Div(x, b) y = Add(s, a)", "", "'a' is also read by"),
        (SOFTSIGN, ", float[] b", "'b' is an output of the graph"),
    ],
)
def test_a_value_that_is_needed_outside_refuses_the_match(body, outputs, reason):
    register_softsign()
    left, journal, _ = fused(body, outputs=f"float[] y{outputs}")
    assert "Softsign" not in left
    assert [(e.rewrite, reason in e.reason) for e in journal.refusals] == [("softsign", True)]


def test_names_marks_and_origins_are_handed_on():
    register_softsign()
    body = "u = Cast<to=1>(x) a = Abs(u) i = Identity(a) b = Add(one, i) s = Div(x, b) y = Neg(s)"
    _, journal, model = fused(body, lambda m: m.graph[1].meta.update({marks.KEEP_FP32: "why"}))
    (node,) = (node for node in model.graph if node.op_type == "Softsign")
    assert (node.outputs[0].name, node.meta[marks.KEEP_FP32]) == ("s", "why")
    assert [n.op_type for n in marks.lineage(node)[1:]] == ["Abs", "Identity", "Add", "Div"]
    assert [entry.rewrite for entry in journal.applied] == ["softsign"]


def test_a_number_that_adds_axes_is_no_match():
    ampc.rewrite_rule("tiny", lambda op, x: x + 1e-5)(lambda m: m.x - -1e-5)
    assert fused("y = Add(z, deep)")[0] == "Sub"
    assert fused("y = Add(x, deep)")[0] == "Add"


def test_named_sizes_and_attributes_must_agree():
    def pattern(op, left, right):
        return op.Gemm(left.shaped(..., "K"), right.shaped("K", "K"), transB=0, alpha=1)

    ampc.rewrite_rule("square", pattern)(lambda m: m.left @ m.right)
    assert fused("y = Gemm(x, w)")[0] == "MatMul"
    for miss in ("y = Gemm<transB=1>(x, w)", "y = Gemm<alpha=2.0>(x, w)", "y = Gemm(x, w, g)"):
        assert fused(miss)[0] == "Gemm"
    assert fused("t = Transpose(x) y = Gemm(x, t)")[0] == "Transpose Gemm"


def test_several_outputs_are_built_ahead_of_their_readers():
    def pattern(op, x, skip, scale):
        total = x + skip
        return total * scale, total

    @ampc.rewrite_rule("skip", pattern)
    def replace(m):
        total = m.b.Sum(m.x, m.skip)
        return m.b.PRelu(total * m.scale, 1.0), total

    body = "s = Add(x, g) early = Relu(s) n = Mul(s, %s) y = Sub(n, early)"
    assert fused(body % "g")[0] == "Sum Mul PRelu Relu Sub"
    left, journal, _ = fused(body % "early")
    assert left == "Add Relu Mul Sub"
    assert "needed before 'early'" in journal.refusals[0].reason


def test_outputs_may_be_siblings():
    @ampc.rewrite_rule("pack", lambda op, x, first, second: (x @ first, x @ second))
    def replace(m):
        packed = m.x @ m.b.Concat(m.first, m.second, axis=1)
        return m.b.multi("Split", 2, packed, num_outputs=2, axis=1)

    body = "v = Neg(w) q = MatMul(x, w) r = Relu(q) key = MatMul(x, v) y = Sub(r, key)"
    assert fused(body)[0] == "Neg Concat MatMul Split Relu Sub"


def test_rewrites_work_in_steps_and_still_end():
    ampc.rewrite_rule("there", lambda op, x: op.Relu(x))(lambda m: m.b.Max(m.x, 0.0))
    ampc.rewrite_rule("back", lambda op, x: op.Max(x, 0))(lambda m: m.b.Relu(m.x))
    left, journal, _ = fused("y = Relu(x)")
    assert (left, [entry.rewrite for entry in journal.applied]) == ("Relu", ["there", "back"])


def test_a_replacement_that_gives_up_leaves_nothing():
    @ampc.rewrite_rule("shy", softsign)
    def replace(m):
        m.b.Relu(m.x)

    assert fused(SOFTSIGN)[0] == "Abs Add Div"


def test_the_opset_is_raised_or_named_as_the_reason():
    register_softsign(opset=22)
    source = model_of(SOFTSIGN)
    assert ampc.run_passes(source, ["fuse"]).model.opset_import[0].version == 22
    kept = ampc.run_passes(source, [{"name": "fuse", "keep_opset": True}])
    assert any("0 of 1" in note and "needs opset 22" in note for note in kept.report.notes)


def between_products(body):
    text = f"g (float[N,4] p) => (float[N,4] out) {{ x = MatMul(p, w) {body} out = MatMul(y, w) }}"
    numbers = {"one": 1.0, "two": 2.0, "eps": 1e-5, "last": [-1], "huge": 1e5}
    return with_weights(parse(text), w=(4, 4), g=(4,), **numbers)


def test_the_standard_pipelines_run_a_plugins_rewrite(cli, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(
        "import ampc\n"
        'ampc.rewrite_rule("softsign", lambda op, x: x / (op.Abs(x) + 1))'
        "(lambda m: m.b.Softsign(m.x))\n"
    )
    (path := tmp_path / "m.onnx").write_bytes(between_products(SOFTSIGN).SerializeToString())
    command = ("convert", path, "-o", tmp_path / "out.onnx", "--plugin", plugin, "--no-probe")
    assert "'softsign' replaced 1 of 1" in cli(*command).stdout
    assert "softsign" not in cli(*command, "--without-rewrite", "softsign").stdout
    step = ampc.decorate(ampc.optim.SGD(0.1)).minimize(between_products(SOFTSIGN), "mse:out")
    assert "Softsign" in {node.op_type for node in step.model.graph}


def test_a_new_value_inherits_the_measured_range():
    ampc.rewrite_rule("twice", lambda op, x: x + x)(lambda m: m.x * 2.0)
    source = between_products("s = Add(x, x) y = Tanh(s)")
    result = convert(source, data={"p": normal(3, 4) * 1e5})
    assert result.report.ops["Mul"] == {"float32": 1}
    assert decisions(result)["y"] == ("float32", "overflow")


def test_a_rewrite_is_left_out_by_name(tmp_path):
    source = between_products(f"{RMS} y = Div(x, r)")
    assert "RMSNormalization" in convert(source, probe=False).report.ops
    result = convert(source, probe=False, without_rewrites=["rms-norm"])
    assert "RMSNormalization" not in result.report.ops
    assert result.model.opset_import[0].version == 21
    result.save_plan(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["without_rewrites"] == ["rms-norm"]
    with pytest.raises(ampc.AmpcError, match=r"no rewrite 'rmsnorm'.*rms-norm"):
        convert(source, probe=False, without_rewrites=["rmsnorm"])


def test_a_plan_from_before_a_rewrite_still_applies(tmp_path):
    source = between_products(f"{CENTER} q = Pow(d, two) {SPREAD} y = Div(d, r)")
    convert(source, probe=False, without_rewrites=["layer-norm"]).save_plan(tmp_path / "plan.json")
    plan = json.loads((tmp_path / "plan.json").read_text())
    del plan["without_rewrites"]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    ops = convert(source, plan=tmp_path / "plan.json").report.ops
    assert (ops["LayerNormalization"], ops["MatMul"]) == ({"float32": 1}, {"float16": 2})


@pytest.mark.parametrize(
    ("replace", "check", "message"),
    [
        (lambda m: 1 / 0, None, "its replacement raised ZeroDivisionError"),
        (lambda m: m.z, None, "no value 'z'"),
        (lambda m: "x", None, "not a tensor"),
        (lambda m: (m.x, m.x), None, "2 results for 1"),
        (lambda m: [None], None, "nothing for 'y'"),
        (lambda m: m.x > 0, None, r"a tensor\(bool\) for a tensor\(float\)"),
        (lambda m: m.b.ReduceSum(m.x), None, "the shape"),
        (lambda m: m.b.Relu(m.root.inputs[1]), None, "uses 'b', which it replaces"),
        (lambda m: m.x, lambda m: True, "a reason or None"),
        (lambda m: m.x, lambda m: m.x + 1, "its check built a node"),
    ],
)
def test_a_rewrite_that_misbehaves_is_named(replace, check, message):
    ampc.rewrite_rule("mine", softsign, check=check)(replace)
    with pytest.raises(ampc.AmpcError, match=f"rewrite 'mine' failed on the Div node.*{message}"):
        ampc.run_passes(model_of(SOFTSIGN), ["fuse"])


@pytest.mark.parametrize(
    ("name", "pattern", "message"),
    [
        ("gelu", softsign, "built-in"),
        (softsign, softsign, "needs a name"),
        ("mine", lambda op, x: x, "the result of an op"),
        ("mine", lambda op, x: op.Rellu(x), "unknown op 'Rellu'"),
        ("mine", lambda op, x: op.Relu("x"), "neither a pattern nor a number"),
        ("mine", lambda op, x, b: x + b, "cannot be named 'b'"),
    ],
)
def test_a_bad_registration_is_refused(name, pattern, message):
    with pytest.raises(ampc.AmpcError, match=message):
        ampc.rewrite_rule(name, pattern)
