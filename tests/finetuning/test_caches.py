"""Decoders train on whole sequences, and keep their caches for generating."""

import numpy as np
import pytest

import ampc
from ampc.data.decoding.feeds import model_batches
from ampc.graph.query import nodes
from ampc.passes.manager import load_normalized
from models.decoders import decoder, prompt
from tests.finetuning.bases import compiled, cross_entropy, exported, logits_of, trained

LOSS = "causal_lm:logits"
SLOW = pytest.mark.slow


def whole(model, style):
    (feeds,) = model_batches(prompt(style), load_normalized(model))
    return feeds | {"labels": feeds["input_ids"]}


def loss_of(model, feeds):
    return cross_entropy(logits_of(model, feeds)[:, :-1], feeds["labels"][:, 1:])


@pytest.mark.parametrize(
    "style",
    ["separate", "fused", *(pytest.param(s, marks=SLOW) for s in ("stacked", "folded", "merged"))],
)
def test_a_decoder_trains_with_an_empty_cache_and_is_exported_with_it(style, tmp_path):
    model = decoder(style, layers=1)
    feeds, step = whole(model, style), compiled(model, LOSS, level="O1", lora=["query0", "value0"])
    inputs = {value.name for value in step.data_inputs}
    assert not any("past" in name or "cache" in name for name in inputs)
    assert not {node.op_type for node in nodes(step.model.graph)} & {"If", "NonZero"}
    trainer = trained(step, {name: feeds[name] for name in inputs}, 3)

    result = exported(trainer, tmp_path)
    for side in ("input", "output"):
        assert getattr(result.graph, side) == getattr(model.graph, side)
    assert trainer.evaluate(feeds).loss == pytest.approx(loss_of(result, feeds), rel=2e-3)
    in_fp32 = trainer.evaluate(feeds, use_fp16_test=False).loss
    assert in_fp32 == pytest.approx(loss_of(result, feeds), rel=1e-5)


def test_a_cache_in_the_batch_is_refused_unless_the_step_keeps_it():
    model = decoder(layers=1)
    feeds = whole(model, "separate") | {"attention_mask": np.ones((2, 8), np.int64)}
    feeds |= dict.fromkeys(("past_0_key", "past_0_value"), np.ones((2, 2, 2, 16), np.float32))
    with pytest.raises(ampc.AmpcError, match=r"the batch has a cache.*keep_cache"):
        ampc.Trainer(compiled(model, LOSS, train=["head"]), "cpu").step(feeds)
    trainer = ampc.Trainer(compiled(model, LOSS, train=["head"], keep_cache=True), "cpu")
    assert trainer.step(feeds).loss == pytest.approx(loss_of(model, feeds), rel=1e-5)
