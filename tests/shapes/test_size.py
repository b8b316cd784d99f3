"""Arithmetic on sizes, held to arithmetic on numbers."""

import operator
import random

import pytest

from ampc.graph.shapes import size
from ampc.graph.shapes.size import at_least, broadcast_size, evaluate, parse, symbol

P, S = symbol("P"), symbol("S")
OPERATIONS = [
    (size.add, operator.add),
    (size.subtract, operator.sub),
    (size.multiply, operator.mul),
    (size.floor_divide, operator.floordiv),
    (size.remainder, operator.mod),
    (size.minimum, min),
    (size.maximum, max),
]


def test_equal_formulas_have_one_form():
    assert P + S == S + P == parse("S + P")
    assert (P + S) * 4 - 4 * P == 4 * S
    assert (P + S) * (P + 1) // (P + 1) == P + S
    assert (S + 1) // 2 // 2 == (S + 1) // 4
    assert size.maximum(S - 1, 0) == S - size.minimum(S, 1)
    assert (P + S) - P - S == 0
    assert str(2 * P * S + S - 3) == "2*P*S + S - 3"


def test_a_broadcast_of_two_symbols_is_neither():
    assert broadcast_size(P, S) not in (P, S)
    assert broadcast_size(P, S) == broadcast_size(S, broadcast_size(S, P), 1)
    assert broadcast_size(P, 3) == 3
    assert broadcast_size(P, 2 * S) == 2 * S
    assert broadcast_size(size.minimum(S, 512), S) == S
    assert broadcast_size(size.minimum(S, 1), S) != size.minimum(S, 1)


@pytest.mark.parametrize("text", ["", "a b", "f(x)", "1.5", "x**2", "Min()", "(" * 999, "\0"])
def test_other_text_is_no_size(text):
    assert parse(text) is None


def test_random_formulas_agree_with_numbers():
    rng, compared = random.Random(0), 0
    points = [{"P": p, "S": s} for p in (0, 1, 2, 7) for s in (0, 1, 3, 12)]
    for _ in range(150):
        pool = [(dim, [evaluate(dim, at) for at in points]) for dim in (P, S, 1, 2, 3, 4, -2)]
        for _ in range(8):
            symbolic, numeric = rng.choice(OPERATIONS)
            (left, lefts), (right, rights) = rng.choice(pool), rng.choice(pool)
            dim, pairs = symbolic(left, right), list(zip(lefts, rights, strict=True))
            if at_least(left, right):
                assert all(a >= b for a, b in pairs), (left, right)
            if dim is None or (0 in rights and numeric in (operator.floordiv, operator.mod)):
                continue
            numbers = [numeric(*pair) for pair in pairs]
            assert [evaluate(dim, at) for at in points] == numbers, (left, right, dim)
            assert [evaluate(parse(str(dim)), at) for at in points] == numbers, dim
            pool.append((dim, numbers))
            compared += 1
    assert compared > 800
