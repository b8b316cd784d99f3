"""The user's own measure: tolerances, ignored outputs, a metric and validation data."""

import json

import numpy as np
import onnx
import pytest

import ampc
from ampc.passes.manager import load_normalized
from ampc.runtime.criterion import Criterion
from ampc.support.options.precision import Tolerances
from tests.conversion.judging import convert, lowered, normal, with_weights
from tests.helpers import parse

SCORES = """g (float[%s, 16] x) => (float[%s, 200] logits, int64[%s] token) {
    logits = MatMul(x, w) token = ArgMax<axis = -1, keepdims = 0>(logits) }"""
METRIC = """
def flipped(reference, outputs, feeds):
    assert set(feeds) == {"x"}
    return (reference["token"] != outputs["token"]).mean()
"""


def scores(batch="N"):
    return with_weights(parse(SCORES % ((batch,) * 3)), w=(16, 200))


ROWS = {"x": normal(3000, 16)}


def by_name(check):
    return {found.name: found for found in check.outputs}


def test_an_integer_output_is_exact_unless_given_a_share():
    strict = convert(scores(), data=ROWS).report
    assert (strict.low_share, strict.passed) == (0, True)
    relaxed = convert(scores(), data=ROWS, tolerances={"tok*": 0.01}).report
    assert (relaxed.low_share, relaxed.passed) == (1, True)
    assert not [warning for warning in relaxed.warnings if "token" in warning]
    assert 0 < by_name(relaxed.check)["token"].error < 0.01


def test_a_failure_is_traced_only_behind_the_outputs_that_fail():
    text = "g (float[4] x) => (float[4] a, float[4] b) { a = %s(x) b = %s(x) }"
    models = parse(text % ("Sin", "Sin")), parse(text % ("Cos", "Cos"))
    for options in ({"ignore_outputs": ["a"]}, {"tolerances": {"a": 100}}):
        assert ampc.check(*models, **options).first_divergence["result"] == "b"


def test_a_share_is_of_all_the_rows_of_a_model_with_a_fixed_batch():
    whole = convert(scores(), data=ROWS, tolerances={"token": 0.01}).report
    split = convert(scores(10), data=ROWS, tolerances={"token": 0.01}).report
    assert (split.check.batches, split.low_share) == (300, 1)
    assert by_name(split.check)["token"].error == by_name(whole.check)["token"].error
    assert "(least " in str(split)


def test_rows_that_fill_no_batch_are_noted_and_what_fits_is_repeated():
    model = parse("g (float[2, 4] x, float[1, 4] h, float[N] s) => (float[2, 4] y, float[N] t) {"
                  " y = Add(x, h) t = Neg(s) }")  # fmt: skip
    seen = []

    def record(reference, outputs, feeds):
        seen.append((feeds["x"][0, 0], feeds["h"].shape, feeds["s"].tolist()))
        return 0

    data = {"x": np.arange(20).reshape(5, 4), "h": normal(1, 4), "s": np.arange(5)}
    notes = ampc.check(model, model, data, metric=record).notes
    assert seen[-2:] == [(0, (1, 4), [0, 1]), (8, (1, 4), [2, 3])]
    assert "1 of 5 rows were left out" in notes[1]
    with pytest.raises(ampc.AmpcError, match=r"shape \[6, 3\]"):
        ampc.check(model, model, data | {"x": normal(6, 3)})


def test_a_tighter_tolerance_binds_one_output_and_its_name_outranks_a_glob():
    text = """g (float[N, 16] x) => (float[N, 16] a, float[N, 16] b) {
        a = MatMul(x, w) b = MatMul(x, v) }"""
    model = with_weights(parse(text), w=(16, 16), v=(16, 16))
    result = convert(model, data={"x": normal(8, 16)}, tolerances={"*": 0.02, "b": 1e-5})
    assert lowered(result) == {"a"}
    assert [found.tolerance for found in result.report.check.outputs] == [0.02, 1e-5]


def test_outputs_are_listed_worst_for_their_tolerance_first():
    report = convert(scores(), data=ROWS, tolerances={"token": 0.01, "logits": 1}).report
    assert report.check.worst.name == "token"
    assert str(report).index("token:") < str(report).index("logits:")


def test_an_ignored_output_decides_nothing_and_may_be_missing():
    result = convert(scores(), data=ROWS, ignore_outputs=["token"])
    assert (result.report.low_share, list(by_name(result.report.check))) == (1, ["logits"])
    candidate = result.model
    assert not ampc.check(scores(), candidate, ROWS).passed
    del candidate.graph.output[1]
    assert ampc.check(scores(), candidate, ROWS, ignore_outputs="token").passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerances": {"tokn": 0.1}}, "matches no output; did you mean 'token'"),
        ({"tolerances": {"token": -1}}, "at least 0"),
        ({"tolerances": 0.1}, "must be a table"),
        ({"ignore_outputs": ["*"]}, "no output to compare"),
        ({"metric": "flipped"}, "FILE.py:NAME"),
        ({"metric": lambda *_: 1.0}, "0 for equal outputs"),
        ({"metric": lambda *_: None}, "one number, not NoneType"),
        ({"metric": lambda a, b, feeds: a["lost"]}, "failed: KeyError"),
        ({"validate": "nowhere.npz"}, "nowhere.npz"),
        ({"validate": {"y": 0}}, "validate: the data lacks the input 'x'"),
        ({"validate": ROWS, "probe": False}, "--validate"),
    ],
)
def test_a_bad_measure_is_refused(options, message):
    with pytest.raises(ampc.AmpcError, match=message):
        ampc.convert(scores(), **options)


def test_a_metric_cannot_hide_an_overflow():
    criterion = Criterion.of(load_normalized(scores()), "float16", Tolerances(metric=lambda *_: 0))
    expected = {"logits": np.ones(2), "token": np.zeros(1, int)}
    assert criterion.worst(criterion.compare(expected, expected | {"logits": np.zeros(3)}, {})) == 0
    errors = criterion.compare(expected, expected | {"logits": np.full(2, np.nan)}, {})
    assert criterion.worst(errors) == np.inf


def test_the_weights_give_the_error_that_the_search_is_held_to():
    model = parse("g (float[N] x) => (float[N] a, float[N] p) { a = Neg(x) p = Sigmoid(x) }")
    criterion = Criterion.of(load_normalized(model), "float16", Tolerances(tolerances={"a": 1e-3}))
    expected, change = {"a": normal(9), "p": np.full(9, 1e-3)}, normal(9, seed=2) * 1e-4
    for name, weight in criterion.weights(expected).items():
        errors = criterion.compare(expected, expected | {name: expected[name] + change}, {})
        assert criterion.worst(errors) == pytest.approx(weight * np.linalg.norm(change), rel=1e-2)


def test_the_measure_is_a_flag_and_a_key_of_pipelines_and_suites(cli, tmp_path):
    model, data, out = tmp_path / "m.onnx", tmp_path / "d.npz", tmp_path / "out.onnx"
    onnx.save(scores(), model)
    np.savez(data, **ROWS)
    (tmp_path / "own.py").write_text(METRIC)
    flags = ["--data", data, "--metric", f"{tmp_path}/own.py:flipped", "--validate", data, data]
    flags += ["--tolerances", "logits=2e-3"]
    check = cli("convert", model, "-o", out, *flags, "--json").json["check"]
    assert [found["name"] for found in check["outputs"]] == ["logits", "flipped()"]
    assert check["outputs"][1]["error"] > 0
    assert (check["passed"], check["validation"]["batches"]) == (True, 2)
    assert cli("check", model, out, *flags).status == 0
    assert cli("check", model, out, *flags, "--tolerance", "1e-5").status == 1

    (tmp_path / "p.toml").write_text(cli("convert", model, *flags, "--print-pipeline").stdout)
    (tmp_path / "s.toml").write_text(
        '[[models]]\nmodel = "m.onnx"\ndata = "d.npz"\nvalidate = "d.npz"\n'
        'metric = "own.py:flipped"\ntolerances = { logits = 2e-3 }\nignore_outputs = ["token"]\n'
        '[[models]]\nname = "piped"\nmodel = "m.onnx"\npipeline = "p.toml"\n'
    )
    assert cli("regress", tmp_path / "s.toml", "--update").status == 0
    recorded = json.loads((tmp_path / "s.baseline.json").read_text())["models"]
    assert recorded["m"] == recorded["piped"]
    assert recorded["m"]["ops"]["MatMul"] == {"float16": 1}


def test_validation_data_is_checked_and_never_tuned_to():
    model = with_weights(
        parse("g (float[N, 8] x) => (float[N, 8] y) { y = MatMul(x, w) }"), w=(8, 8)
    )
    data, loud = {"x": normal(4, 8)}, {"x": normal(4, 8) * 1e6}
    result = convert(model, data=data, validate=iter([data, loud]))
    assert result.model == convert(model, data=data).model
    assert not result.report.passed
    assert "on the validation data" in result.report.check.failure
    assert ampc.check(model, result.model, data, validate=loud).first_overflow


@pytest.mark.parametrize(
    ("tail", "scale"),
    [
        ("y = Sigmoid(e)", "probability"),
        ("s = Sigmoid(e) y = Transpose(s)", "probability"),
        ("c = Concat<axis = 1>(x, e) s = Softmax(c) y = Gather<axis = 1>(s, last)", "probability"),
        ("y = Exp(e)", "relative"),
    ],
)
def test_only_probabilities_near_zero_are_judged_by_their_logarithms(tail, scale):
    text = f"g (float[N, 16] x) => (float[A, B] y) {{ p = MatMul(x, w) e = Add(p, bias) {tail} }}"
    model = with_weights(parse(text), w=(16, 16), bias=-17.0, last=np.array([-1]))
    report = convert(model, data={"x": normal(64, 16)}).report
    assert (report.check.worst.scale, report.low_share) == (scale, 1)


def test_a_small_probability_that_is_twice_as_large_still_fails():
    def detector(bias):
        text = "g (float[4] x) => (float[4] y) { e = Add(x, bias) y = Sigmoid(e) }"
        return with_weights(parse(text), bias=bias)

    assert ampc.check(detector(-8.0), detector(-7.98), {"x": normal(4)}).passed
    assert not ampc.check(detector(-8.0), detector(-7.3), {"x": normal(4)}).passed


def test_one_batch_is_called_thin_evidence_only_where_it_is():
    few, options = {"x": normal(3, 16)}, {"ignore_outputs": ["token"]}
    assert "thin evidence: 'token' has only 3 values" in str(convert(scores(), data=few).report)
    assert convert(scores(), data=[few, few]).report.check.doubt is None
    roomy = convert(scores(), data=few, **options).report
    assert roomy.check.doubt is None
    close = convert(scores(), data=few, tolerance=2 * roomy.error, **options).report
    assert close.check.doubt is not None
