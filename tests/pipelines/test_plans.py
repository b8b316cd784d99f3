import codecs
import json

import numpy as np
import onnx
import pytest

import ampc
from models import samples
from tests.helpers import CASES, case_names


@pytest.fixture
def plan(tmp_path):
    path = tmp_path / "plan d'été.json"
    ampc.convert(samples.conv(), op_lists=ampc.OpLists(fp32=["Conv"])).save_plan(path)
    return path


def edit(plan, node=None, **changes):
    table = json.loads(plan.read_text())
    next((row for row in table["nodes"] if row["node"] == node), table).update(changes)
    plan.write_bytes(codecs.BOM_UTF8 + json.dumps(table, indent=1).replace("\n", "\r\n").encode())


@pytest.mark.filterwarnings("ignore::ampc.AmpcWarning")
@pytest.mark.parametrize("name", case_names())
def test_a_saved_plan_gives_the_same_model(name, tmp_path):
    first = ampc.convert(CASES / name / "model.onnx", probe=False)
    first.save_plan(tmp_path / "plan.json")
    again = ampc.convert(CASES / name / "model.onnx", plan=tmp_path / "plan.json")
    assert again.model == first.model


def test_a_plan_carries_its_settings(cli, tmp_path):
    model, plan = samples.FOLDER / "conv.onnx", tmp_path / "plan.json"
    flags = ("--dtype", "bf16", "--level", "O1", "--keep-opset", "--low-io", "image", "--no-probe")
    cli("convert", model, "-o", tmp_path / "a.onnx", *flags, "--save-plan", plan)
    assert cli("convert", model, "-o", tmp_path / "b.onnx", "--plan", plan).status == 0
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    for flags, message in [
        (("--dtype", "fp16"), "is for the dtype bfloat16"),
        (("--level", "O2"), "is for the level O1"),
        (("--fp32", "Add"), "a plan fixes"),
        (("--save-plan", plan), "refusing to write over"),
    ]:
        outcome = cli("convert", model, "-o", tmp_path / "c.onnx", "--plan", plan, *flags)
        assert (outcome.status, message in outcome.stderr) == (2, True), outcome.stderr


def test_retrained_weights_need_no_calibration(plan):
    retrained = samples.conv(seed=1)
    result = ampc.convert(retrained, plan=plan)
    assert "calibrate" not in dict(result.report.timings) and result.report.error is None
    assert result.report.ops["Conv"] == {"float32": 1}
    new, old = (
        next(onnx.numpy_helper.to_array(t) for t in m.graph.initializer if t.name == "fc.weight")
        for m in (result.model, retrained)
    )
    np.testing.assert_array_equal(new, old.astype(np.float16), strict=True)
    assert 0 < ampc.convert(retrained, plan=plan, data=samples.feeds("conv")).report.error < 1e-2


def test_an_edit_is_obeyed_and_given_as_the_reason(plan):
    edit(plan, "fc/matmul", precision="FP32")
    rows = {row.name: row for row in ampc.convert(samples.conv(), plan=plan).report.nodes}
    assert rows["fc/matmul"][2:5] == ("float32", "user", "the plan file says so")
    assert rows["conv"].precision == "float32" and "fp32 list" in rows["conv"].detail


def other_op(model):
    model.graph.node[2].op_type = "Tanh"


def renamed(model):
    model.graph.node[2].output[0] = model.graph.node[3].input[0] = "activated"


def huge_weight(model):
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "fc.weight")
    weight.CopyFrom(onnx.numpy_helper.from_array(np.full((216, 10), 1e5, "float32"), weight.name))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (other_op, "expects Relu where the model has the Tanh node 'relu'"),
        (renamed, "no entry for 'activated'.*no result 'active'; did you mean 'activated'"),
        (huge_weight, "lowers 'fc.weight', which holds 1e\\+05 and would overflow"),
    ],
)
def test_a_misfit_says_where(plan, change, message):
    model = samples.conv()
    change(model)
    with pytest.raises(ampc.AmpcError, match=f"does not fit: .*{message}"):
        ampc.convert(model, plan=plan)


@pytest.mark.parametrize(
    ("node", "changes", "message"),
    [
        ("cast", {"precision": "half"}, "lowers the Cast node 'cast', but"),
        ("relu", {"precision": "bf16"}, "asks for bfloat16 in a float16 plan"),
        ("relu", {"precision": "flaot32"}, "did you mean 'float32'"),
        ("relu", {"precison": "float32"}, "did you mean 'precision'"),
        ("relu", {"result": "flat"}, "lists the result 'flat' twice"),
        ("relu", {"op": None}, "needs a string for 'op'"),
        (None, {"low_io": ["imag"]}, "no input or output 'imag'"),
        (None, {"keep_opset": "no"}, "must be true or false"),
        (None, {"format": 2}, "upgrade ampc"),
        (None, {"nodes": {}}, "no list of nodes"),
    ],
)
def test_a_bad_edit_is_refused(plan, node, changes, message):
    edit(plan, node, **changes)
    with pytest.raises(ampc.AmpcError, match=message):
        ampc.convert(samples.conv(), plan=plan)


def test_a_plan_leaves_out_the_rewrites_that_it_was_made_without(tmp_path):
    source = CASES / "layernorm_tiny_eps" / "model.onnx"
    made = ampc.convert(source, probe=False, without_rewrites=["layer-norm"])
    made.save_plan(tmp_path / "plan.json")
    assert "LayerNormalization" in ampc.convert(source, probe=False).report.ops
    assert ampc.convert(source, plan=tmp_path / "plan.json").report.ops == made.report.ops
    assert "LayerNormalization" not in made.report.ops
