"""A new last layer, in place of a classifier's or on top of an encoder."""

import numpy as np
import pytest

import ampc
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
from tests.finetuning.test_quantized import in_eight_bits
from tests.helpers import parse

ENDINGS = {
    "sum": """h = MatMul(x, w) s = Add(c, h) first = Constant<value_int=0>()
        logits = Gather<axis=1>(s, first)""",
    "convolution": """k = Constant<value_ints=[-1, 5]>() h = Conv(x, kernel, c)
        p = GlobalAveragePool(h) logits = Reshape(p, k)""",
}


def model_with(body):
    arrays = {"w": normal(32, 5), "c": normal(5), "kernel": normal(5, 3, 2)}
    model = parse(f"g (float[n, 3, 32] x) => (float[n, 5] logits) {{ {body} }}")
    return with_arrays(
        model, {n: a for n, a in arrays.items() if f" {n}" in body or f"({n}" in body}
    )


def check(step, classes, folder):
    feeds = batch(classes, rows=8)
    trainer = trained(step, feeds)
    result = exported(trainer, folder)
    (output,) = (value for value in result.graph.output if value.name == "logits")
    assert [d.dim_param or d.dim_value for d in output.type.tensor_type.shape.dim] == ["n", classes]
    loss = cross_entropy(logits_of(result, feeds), feeds["labels"])
    assert loss == pytest.approx(trainer.evaluate(feeds).loss, rel=1e-3)
    return result


def test_the_new_layer_takes_the_old_one_s_names_and_trains_with_any_choice(tmp_path):
    step = compiled(classifier(), new_head={"logits": 7}, train=["body.up.*"])
    shapes = {name: parameter.shape for name, parameter in step.manifest.parameters.items()}
    assert shapes == {"body.up.weight": (32, 48), "head.weight": (7, 32), "head.bias": (7,)}
    assert weights_of(check(step, 7, tmp_path)).keys() == weights_of(classifier()).keys()


@pytest.mark.parametrize("ending", ENDINGS)
def test_other_endings(ending, tmp_path):
    step = compiled(model_with(ENDINGS[ending]), new_head={"logits": 7})
    assert list(step.manifest.parameters) == ["logits.weight", "logits.bias"]
    assert not {"w", "c", "kernel"} & weights_of(check(step, 7, tmp_path)).keys()


def test_a_quantized_classifier_gets_a_float_head(tmp_path):
    step = compiled(in_eight_bits(classifier(), tmp_path), new_head={"logits": 2}, train=["head.*"])
    check(step, 2, tmp_path)


def test_an_encoder_gets_a_head_on_its_first_token(tmp_path):
    model = parse("g (float[n, t, 32] x) => (float[n, t, 8] states) { states = MatMul(x, w) }")
    step = compiled(
        with_arrays(model, {"w": normal(32, 8)}), new_head={"logits": 4}, head_on="states"
    )
    result = check(step, 4, tmp_path)
    held, x = weights_of(result), batch()["x"]
    expected = x[:, 0] @ held["w"] @ held["head.weight"].T + held["head.bias"]
    np.testing.assert_allclose(logits_of(result, {"x": x}), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"new_head": {"logit": 3}}, "no output 'logit'; did you mean 'logits'"),
        ({"new_head": {"logits": 0}}, "number of classes .* at least 1, not 0"),
        ({"new_head": {"logits": 3}}, "comes from the Tanh node .*--head-on logits"),
        ({"new_head": {"logits": 3}, "head_on": "h"}, "has 'logits' already"),
        ({"new_head": {"classes": 3}, "head_on": "k"}, "no tensor 'k'"),
        ({"head_on": "h"}, "head_on needs new_head"),
    ],
)
def test_a_head_that_cannot_be_made_is_refused(options, message):
    model = model_with("h = MatMul(x, w) m = ReduceMean<keepdims=0>(h, one) logits = Tanh(m)")
    with pytest.raises(ampc.AmpcError, match=message):
        compiled(with_arrays(model, {"one": [1]}), **options)
