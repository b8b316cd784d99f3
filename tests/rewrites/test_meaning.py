"""Every rewrite keeps the fp32 meaning of its source."""

import random
import re

import numpy as np
import pytest

from ampc.graph.verify import verify
from ampc.passes.manager import load_normalized
from ampc.rewrite import rule
from ampc.rewrite.driver import Driver
from ampc.rewrite.journal import Journal
from tests.autodiff import cases
from tests.autodiff.checking import normalized, run
from tests.rewrites.applying import apply_stage, assert_same, model_of, rewritten_by
from tests.rewrites.examples import EXAMPLES

FOR_GRADIENTS = [found.name for found in rule.of_stage(rule.GRADIENT)]


def test_every_rewrite_has_an_example_and_a_near_miss():
    built_in = {name for name, found in rule.REWRITES.items() if found.is_built_in}
    in_tests_of_attention = {found.name for found in rule.of_stage(rule.ATTENTION)}
    in_tests_of_attention.add("packed-projections")
    assert built_in - set(FOR_GRADIENTS) - in_tests_of_attention == set(EXAMPLES)
    assert all(example.hits and example.misses for example in EXAMPLES.values())


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_rewrite_applies_to_its_examples_alone(name):
    example = EXAMPLES[name]
    for body in (*example.hits, *example.misses):
        source = model_of(body)
        model, applied = rewritten_by(name, source, example.prepare)
        assert applied == (body in example.hits), body
        assert_same(source, model, tolerance=example.tolerance)


@pytest.mark.parametrize("name", FOR_GRADIENTS)
def test_a_decomposition_for_gradients_keeps_the_forward_result(name):
    found, compared = rule.REWRITES[name], 0
    ops = found.roots or ["HardSwish", "MeanVarianceNormalization"]
    for case in (c for c in cases.ALL if any(f"= {op}" in c.text for op in ops)):
        model = normalized(case.proto(dynamic=True))
        expected = run(model, case.feeds())
        if compared < 3 and Driver(model, [found]).sweep():
            verify(model)
            for key, array in run(model, case.feeds()).items():
                np.testing.assert_allclose(array, expected[key], rtol=1e-4, atol=1e-5)
            compared += 1
        if compared == 3:
            break
    assert compared


# Steps of a random chain: each reads a [N, 4] tensor {a}, and some any earlier one, {b}.
STEPS = [
    "{y} = Add({a}, {b})", "{y} = Mul({b}, {a})", "{y} = Mul({a}, g)", "{y} = Add(g, {a})",
    "{y} = Mul(one, {a})", "{y} = Neg({a})", "{y} = Cast<to=1>({a})", "{y} = Identity({a})",
    "{y} = Tanh({a})", "{y} = Elu({a})", "{y} = LogSoftmax({a})", "{y} = Mean({a}, {b})",
    "{y}t = Transpose({a}) {y}p = Gemm(w, {y}t) {y} = Transpose({y}p)",
    "{y}s = Shape({b}) {y}f = Reshape({a}, pairs) {y} = Reshape({y}f, {y}s)",
    "{y}s = Shape({b}) {y}e = Expand(g, {y}s) {y} = Sub({a}, {y}e)",
    "{y}a = Div({a}, [root|root|two]) {y}_e = Erf({y}a) {y}p = Add([one|one|half], {y}_e)"
    " {y}_q = Mul([{a}|{a}|{b}], {y}p) {y} = Mul({y}_q, half)",
    "{y}m = ReduceMean({a}, [last|last|a0]) {y}_d = Sub({a}, {y}m)"
    " {y}q = [Pow({y}_d, two)|Mul({y}_d, {y}_d)|Abs({y}_d)] {y}v = ReduceMean({y}q, last)"
    " {y}e = Add(half, {y}v) {y}r = Sqrt({y}e) {y} = Div([{y}_d|{y}_d|{b}], {y}r)",
    "{y}_q = Mul({a}, {a}) {y}v = ReduceMean({y}_q, [last|last|a0]) {y}e = Add({y}v, half)"
    " {y}r = Pow({y}e, [back|back|half]) {y} = Mul({y}r, [{a}|{a}|{b}])",
    "{y}f = Cast<to=1>(given) {y}o = Sub(one, {y}f) {y}m = Mul({y}o, [billion|least])"
    " {y}s = [Identity({a})|Add({a}, causal)|Add({a}, {y}m)] {y}a = Add({y}s, {y}m)"
    " {y}p = Softmax({y}a) {y}n = IsNaN({y}p) {y} = Where({y}n, three, {y}p)",
]  # fmt: skip


def random_chain(rng):
    """A name with an underscore is inside a pattern, and later steps may read it too."""
    names, text = ["x"], ""
    for number in range(8):
        step = rng.choice(STEPS + STEPS[-4:])
        step = re.sub(r"\[(.*?)\]", lambda found: rng.choice(found[1].split("|")), step)
        step = step.format(y=f"v{number}", a=names[-1], b=rng.choice(names))
        names += [*dict.fromkeys(re.findall(rf"v{number}_\w", step)), f"v{number}"]
        text += f" {step}"
    outputs = dict.fromkeys([names[-1], rng.choice(names[1:])])
    return model_of(text, outputs=", ".join(f"float[] {name}" for name in outputs))


def test_random_chains_keep_their_meaning_through_every_stage():
    applied = set()
    for seed in range(60):
        source, journal = random_chain(random.Random(seed)), Journal()
        model = load_normalized(source)
        for stage in (rule.FUSE, rule.MASKS, rule.DECOMPOSE, rule.SIMPLIFY, rule.CLEAN):
            apply_stage(model, stage, journal)
            verify(model)
        assert_same(source, model, seed, tolerance=2e-4)
        applied.update(entry.rewrite for entry in journal.applied)
    assert {"gelu", "layer-norm", "rms-norm", "select-mask", "view-of-view"} < applied
