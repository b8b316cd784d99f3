"""Whatever the order of the passes, nothing stale is reported or acted on."""

import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ampc
from ampc.passes import facts
from ampc.passes.registry import BUILT_IN, find_pass, register
from models import samples
from tests.helpers import parse

pytestmark = pytest.mark.filterwarnings("ignore::ampc.AmpcWarning")

CONV, LOSS = samples.FOLDER / "conv.onnx", {"name": "loss", "loss": "cross_entropy:logits"}
FEEDS = {
    "a": np.ones((4, 8), np.float32),
    "b": np.random.default_rng(0).normal(0, 5e-4, (4, 8)).astype(np.float32),
}
CALIBRATE = {"name": "calibrate", "data": FEEDS, "device": "cpu"}


def fragile():
    """Rounding ``c`` loses ``b``, which ``f`` amplifies. No rule sees that: only a run does."""
    model = parse("""g (float[4, 8] a, float[4, 8] b) => (float[4, 8] y) {
        t = MatMul(a, e) c = Add(t, b) u = MatMul(c, f) idle = Neg(u) y = MatMul(u, e) }""")
    f = np.eye(8, dtype=np.float32)
    f[:2, 0] = 900, -900
    weights = {"e": np.eye(8, dtype=np.float32), "f": f}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def true_error(result):
    return ampc.check(fragile(), result.model, FEEDS, device="cpu").error


def ran(result):
    return [name for name, _ in result.report.timings]


@pytest.fixture(autouse=True)
def own_passes(forget_extensions):
    @ampc.ir_pass("idle")
    def idle(model):
        pass

    @ampc.ir_pass("amplify")
    def amplify(model, *, weight="e", factor=1.001):
        value = model.graph.initializers[weight]
        array = value.const_value.numpy()
        value.const_value = ir.tensor((array * factor).astype(array.dtype), name=weight)

    @ampc.ir_pass("subtract")
    def subtract(model):
        for node in model.graph:
            node.op_type = "Sub" if node.op_type == "Add" else node.op_type


@pytest.fixture
def apply_plan(tmp_path):
    """A user's plan that differs from the default one: it keeps the sum in fp32."""
    classify = {"name": "classify", "fp32_tensors": ["c"]}
    ampc.run_passes(fragile(), ["clean", classify, "place"]).save_plan(tmp_path / "plan.json")
    return {"name": "apply-plan", "plan": tmp_path / "plan.json"}


def test_a_measurement_expires_and_the_report_says_why():
    result = ampc.run_passes(fragile(), [CALIBRATE, "measure", "cast", "clean"])
    assert true_error(result) > 0.01
    assert result.report.error is None and result.report.to_dict()["outdated_by"] == "cast"
    assert "unchecked: 'cast' changed the model after 'measure'" in str(result.report)


def test_a_lowered_model_is_not_its_own_reference():
    with pytest.raises(ampc.AmpcError, match="must come before 'cast'"):
        ampc.run_passes(fragile(), ["cast", CALIBRATE, "measure"])


@pytest.mark.parametrize("between", ["simplify", CALIBRATE])
def test_repairs_are_carried_over(between):
    result = ampc.run_passes(fragile(), [CALIBRATE, "meet-tolerance", between, "cast", "measure"])
    assert result.report.error == true_error(result) < 0.01
    assert ran(result).count("place") == 1 and "tolerance" in result.report.fp32_causes


@pytest.mark.parametrize("between", ["simplify", "idle", CALIBRATE])
def test_a_given_plan_is_carried_over(apply_plan, between):
    result = ampc.run_passes(fragile(), ["clean", apply_plan, between, "cast"])
    assert "place" not in ran(result) and "user" in result.report.fp32_causes


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ("subtract", "'subtract' changed the graph, and now .* expects Add where the model has"),
        ({"name": "amplify", "factor": 1e6}, "lowers 'e', which holds 1e.06 and would overflow"),
        ("classify", "'classify' would replace .*plan"),
        ("place", "'place' would replace .*plan"),
    ],
)
def test_a_given_plan_is_never_replaced(apply_plan, later, message):
    with pytest.raises(ampc.AmpcError, match=message):
        ampc.run_passes(fragile(), ["clean", apply_plan, later, "cast"])


@pytest.mark.parametrize("later", ["subtract", "place"])
def test_repairs_are_never_replaced(later):
    with pytest.raises(ampc.AmpcError, match="the plan that 'meet-tolerance' repaired"):
        ampc.run_passes(fragile(), [CALIBRATE, "meet-tolerance", later, "cast"])


def test_a_search_that_changed_nothing_is_run_again_on_the_new_graph():
    result = ampc.run_passes(CONV, ["calibrate", "meet-tolerance", "idle", "cast"])
    assert ran(result)[-5:] == ["measure-ranges", "classify", "place", "meet-tolerance", "cast"]


def test_a_plan_follows_a_later_classification():
    result = ampc.run_passes(CONV, ["place", {"name": "classify", "fp32": ["Conv"]}, "cast"])
    assert result.report.ops["Conv"] == {"float32": 1}


@pytest.mark.parametrize("given_as", [list, iter])
def test_ranges_are_measured_again_after_a_users_pass(given_as):
    calibrate = CALIBRATE | {"data": given_as([FEEDS])}
    result = ampc.run_passes(fragile(), [calibrate, {"name": "amplify", "factor": 500}, "cast"])
    assert "overflow" in result.report.fp32_causes


def test_a_stock_conversion_measures_its_result_once(monkeypatch):
    from ampc.runtime.calibration import Baseline

    runs, errors = [], Baseline.errors
    monkeypatch.setattr(Baseline, "errors", lambda *both: runs.append(1) or errors(*both))
    assert ampc.convert(CONV, device="cpu").report.error > 0 and len(runs) == 1


def test_any_order_reports_the_true_error_or_is_refused(apply_plan):
    rng, outcomes = random.Random(0), []
    pool = [
        "fuse", "select-masks", "legalize", "simplify", "clean", "normalize", "idle", "classify",
        "place", "measure-ranges", CALIBRATE, apply_plan, "cast", "cast", "meet-tolerance",
        "meet-tolerance", "measure", "measure",
    ]  # fmt: skip
    for _ in range(14):
        passes = [CALIBRATE, *rng.choices(pool, k=rng.randint(2, 5))]
        passes += rng.choice([[], ["measure"], ["amplify", "measure"], ["measure", "amplify"]])
        try:
            result = ampc.run_passes(fragile(), passes)
        except ampc.AmpcError as error:
            assert type(error) is ampc.AmpcError, passes  # a refusal, not a pass that broke
            outcomes.append("refused")
            continue
        said, true, order = result.report.error, true_error(result), ran(result)
        assert said is None or said == pytest.approx(true, abs=1e-6), passes
        assert (said is not None) or order[-1] != "measure", passes
        if "meet-tolerance" in order and "amplify" not in order:
            is_late = "cast" in order[: order.index("meet-tolerance")]
            assert true < 0.01 or is_late, passes
        outcomes.append("unchecked" if said is None else "failed" if said > 0.01 else "passed")
    assert {*outcomes} == {"refused", "unchecked", "failed", "passed"}


def rename(context):
    context.model.graph[0].outputs[0].name = "renamed"


@pytest.mark.parametrize(
    ("body", "declared", "message"),
    [
        (lambda context: None, {}, "did not say whether it modified"),
        (lambda context: bool(rename(context)), {}, "modified the graph, and said that it had not"),
        (lambda context: True, {"analysis": True}, "is an analysis, but modified"),
        (lambda context: bool(context.put(facts.ORIGINAL_SIZE, -1)), {}, "without declaring it"),
    ],
)
def test_a_pass_is_held_to_its_declaration(body, declared, message):
    register("careless", **declared)(body)
    with pytest.raises(ampc.AmpcError, match=message):
        ampc.run_passes(fragile(), "place,careless")


def test_each_fact_is_provided_by_the_pass_that_it_names():
    for fact in vars(facts).values():
        if isinstance(fact, facts.Fact) and fact.provider:
            assert fact in find_pass(fact.provider).provides
    assert all(fact.provider for name in BUILT_IN for fact in find_pass(name).needs)


@pytest.mark.parametrize(
    "passes",
    [
        [LOSS, "update", "finish-step", "finish-step"],
        [LOSS | {"name": "import-training"}, "update"],
        [LOSS | {"name": "import-training"}, "choose-parameters", "attach-loss", "finish-step"],
    ],
)
def test_the_parts_of_a_step_can_be_listed_or_implied(passes):
    expected = ampc.run_passes(CONV, [LOSS, "update"])
    assert ran(expected)[-1] == "finish-step" and expected.report.is_step
    assert ampc.run_passes(CONV, passes).model == expected.model


def test_a_step_is_finished_again_after_a_late_change(tmp_path):
    result = ampc.run_passes(CONV, [LOSS, "finish-step", "idle", "clean"])
    assert ran(result).count("finish-step") == 2
    result.save(tmp_path / "step.onnx")
    assert ampc.Trainer(tmp_path / "step.onnx", "cpu").step(samples.labelled_feeds("conv")).loss > 0


def test_parameters_are_chosen_again_after_a_change(tmp_path):
    amplify = {"name": "amplify", "weight": "conv.weight", "factor": 2}
    choice = {"name": "choose-parameters", "freeze": ["fc.*"]}
    parts = [LOSS | {"name": "import-training"}, choice, amplify, "update"]
    for name, passes in (("early", [amplify, choice | LOSS, "update"]), ("between", parts)):
        ampc.run_passes(CONV, passes).save(tmp_path / f"{name}.onnx")
    early, between = (
        ampc.Trainer(tmp_path / f"{name}.onnx", "cpu") for name in ("early", "between")
    )
    np.testing.assert_equal(between.parameters(), early.parameters())


@pytest.mark.parametrize("again", [LOSS, "choose-parameters", "attach-loss"])
def test_the_loss_is_attached_once(again):
    with pytest.raises(ampc.AmpcError, match=r"only once|attached already"):
        ampc.run_passes(CONV, [LOSS, again])
