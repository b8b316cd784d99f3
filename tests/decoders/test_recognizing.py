"""Finding a decoder's cache and the roles of its inputs, and feeding it from step to step."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ampc import AmpcError
from ampc.data.decoding.feeds import model_batches, next_scores, next_step
from ampc.data.decoding.roles import Role, find_decoder
from ampc.graph.caches import Update, find_caches
from ampc.graph.query import values
from ampc.passes.manager import load_normalized
from ampc.runtime.devices import emulating
from ampc.runtime.runner import Runner
from models import decoders, samples
from tests.helpers import parse

MASK = {"attention_mask": Role.MASK}
EXPECTED = {
    "separate": (Update.APPENDED, 2, MASK | {"position_ids": Role.POSITIONS}),
    "stacked": (Update.APPENDED, 3, MASK | {"position_ids": Role.POSITIONS}),
    "folded": (Update.APPENDED, 2, MASK),
    "buffer": (Update.OVERWRITTEN, None, {"cache_position": Role.POSITIONS}),
    "fused": (Update.APPENDED, 2, MASK),
    "crossed": (Update.APPENDED, 2, MASK),
    "merged": (Update.APPENDED, 2, MASK | {"use_cache_branch": Role.SWITCH}),
}


def anonymous(proto):
    """The model with names that say nothing, and the old name of each tensor by its new one."""
    model, old_names = ir.from_proto(proto), {}
    for number, value in enumerate(list(values(model.graph))):
        if value.const_value is None:
            old_names[f"v{number}"], value.name = value.name, f"v{number}"
    return load_normalized(model), old_names


def generated(model, given, steps):
    """Each step's scores, and the last step's feeds."""
    decoder, runner, scores = find_decoder(model), Runner(model, emulating()), []
    (feeds,) = model_batches(given, model)
    for _ in range(steps):
        outputs = runner.run(feeds)
        scores.append(next_scores(decoder, feeds, outputs))
        feeds = next_step(decoder, feeds, outputs)
    return np.stack(scores, axis=1), feeds


@pytest.mark.parametrize("style", decoders.STYLES)
def test_a_decoder_is_recognized_without_its_names(style):
    proto = decoders.decoder(style)
    model, old = anonymous(proto)
    decoder, (update, axis, roles) = find_decoder(model), EXPECTED[style]
    pairs = {old[c.past.name]: (old[c.present.name], c.update, c.axis) for c in decoder.caches}
    for name in (value.name for value in proto.graph.input if value.name.startswith("past")):
        grows = axis - 1 if style == "folded" and "value" in name else axis
        kind = (Update.HELD, None) if "encoder" in name else (update, grows)
        assert pairs.pop(name) == (name.replace("past", "present"), *kind)
    assert not pairs
    assert {old[control.value.name]: control.role for control in decoder.controls} == roles
    assert (old[decoder.lead.name], old[decoder.scores.name]) == ("input_ids", "logits")


@pytest.mark.parametrize("style", decoders.STYLES)
def test_steps_on_the_cache_score_as_one_run_on_the_whole_text(style):
    model, given = load_normalized(decoders.decoder(style)), decoders.prompt(style)
    scores, _ = generated(model, given, 4)
    text = np.concatenate([given["input_ids"], scores.argmax(-1)[:, :-1]], axis=1)
    (whole,) = model_batches(given | {"input_ids": text}, model)
    logits = Runner(model, emulating()).run(whole)["logits"]
    np.testing.assert_allclose(scores, logits[:, -4:], atol=1e-4)


@pytest.mark.parametrize("ends", [(2, 0), (0, 2)], ids=["left", "right"])
def test_padding_changes_nothing_that_is_generated(ends):
    model, ids = load_normalized(decoders.decoder()), decoders.prompt(rows=1)["input_ids"]
    padded = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    padded = {name: np.pad(array, ((0, 0), ends)) for name, array in padded.items()}
    plain, _ = generated(model, {"input_ids": ids}, 3)
    np.testing.assert_allclose(generated(model, padded, 3)[0], plain, atol=1e-4)


@pytest.mark.parametrize("style", ["separate", "stacked", "merged"])
def test_the_mask_and_positions_follow_from_a_filled_cache(style):
    model = load_normalized(decoders.decoder(style))
    _, step = generated(model, decoders.prompt(style), 2)
    controls = EXPECTED[style][2]
    (made,) = model_batches({name: step[name] for name in step if name not in controls}, model)
    np.testing.assert_equal(made, step)


@pytest.mark.parametrize(
    ("style", "left_out", "message"),
    [
        ("separate", "past_1_value", "a part of the cache, but lacks 'past_1_value'"),
        ("separate", "input_ids", "lacks the input 'input_ids'"),
        ("crossed", "past_0_encoder_key", "lacks the input 'past_0_encoder_key'"),
        ("buffer", "cache_position", "fixed length, so the data must also have 'cache_position'"),
    ],
)
def test_what_cannot_be_known_is_not_made_up(style, left_out, message):
    model = load_normalized(decoders.decoder(style))
    _, step = generated(model, decoders.prompt(style), 1)
    del step[left_out]
    with pytest.raises(AmpcError, match=message):
        list(model_batches(step, model))


@pytest.mark.parametrize(
    "body",
    [
        "y = Concat<axis = 1>(a, b)",  # nothing reads it
        "y = Identity(a) z = MatMul(a, w)",
        "c = Relu(a) y = Concat<axis = 1>(c, b) z = MatMul(y, w)",
        "big = Greater(a, b) y = Where(big, a, b) z = MatMul(y, w)",  # filling in an input
    ],
)
def test_an_input_that_merely_reaches_an_output_is_no_cache(body):
    outputs = "float[n, ?, 2] y" + ", float[n, ?, 2] z" * ("z =" in body)
    text = f"""g (float[n, s, 2] a, float[n, t, 2] b) => ({outputs})
        <float[2, 2] w = {{1, 2, 3, 4}}> {{ {body} }}"""
    assert find_caches(load_normalized(parse(text)).graph) == []


@pytest.mark.parametrize("name", samples.BUILDERS)
def test_an_ordinary_model_is_no_decoder(name):
    assert find_decoder(load_normalized(samples.BUILDERS[name]())) is None


def test_the_committed_sample_is_current():
    stale = "run `python -m models.decoders`"
    assert onnx.load(decoders.FOLDER / "decoder.onnx") == decoders.decoder(), stale
    with np.load(decoders.FOLDER / "decoder.npz") as saved:
        np.testing.assert_equal(dict(saved), decoders.prompt(), stale)
