import numpy as np
import pytest

from ampc.step.schedules import Cosine, Linear, StepDecay, Warmup, from_table, to_table
from ampc.support.errors import AmpcError

RATES = [
    (Warmup(0.8, 4), [0.2, 0.4, 0.6, 0.8, 0.8, 0.8]),
    (Linear(0.8, 4), [0.8, 0.6, 0.4, 0.2, 0.0, 0.0]),
    (Linear(0.8, 4, 0.2, warmup_steps=2), [0.4, 0.8, 0.8, 0.5, 0.2, 0.2]),
    (Cosine(0.8, 3), [0.8, 0.6, 0.2, 0.0, 0.0, 0.0]),
    (StepDecay(0.8, 2, 0.5, warmup_steps=1), [0.8, 0.8, 0.8, 0.4, 0.4, 0.2]),
]


@pytest.mark.parametrize(("schedule", "rates"), RATES)
def test_rates_and_tables(schedule, rates):
    np.testing.assert_allclose([schedule(step) for step in range(6)], rates, atol=1e-12)
    assert from_table(to_table(schedule)) == schedule


def test_defaults_fill_only_the_gaps_that_a_kind_has():
    defaults = {"learning_rate": 0.1, "total_steps": 9}
    assert from_table({"kind": "cosine"}, defaults=defaults) == Cosine(0.1, 9)
    assert from_table({"kind": "constant", "learning_rate": 2}, defaults=defaults) == Warmup(2)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({}, "needs a kind"),
        ({"kind": "cosin"}, "did you mean 'cosine'"),
        ({"kind": "step", "learning_rate": 1}, "needs step_size"),
        ({"kind": "linear", "learning_rate": 1, "total_steps": 2, "gamma": 1}, "key 'gamma'"),
        ({"kind": "linear", "learning_rate": 1, "total_steps": 2, "warmup_steps": 2}, "below"),
        ({"kind": "warmup", "learning_rate": float("nan")}, "learning_rate must be"),
        ({"kind": "step", "learning_rate": 1, "step_size": 1, "gamma": 2}, "gamma must be"),
    ],
)
def test_bad_tables(table, words):
    with pytest.raises(AmpcError, match=words):
        from_table(table)
