"""Comparing two decoders by what they generate, each on its own cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ampc.data.decoding.feeds import greedy, next_scores, next_step
from ampc.data.decoding.roles import Decoder, find_decoder
from ampc.graph.query import name_of
from ampc.graph.shapes.declared import declared_dims
from ampc.graph.tensors import Array
from ampc.runtime.devices import Device
from ampc.runtime.runner import Feeds, Runner
from ampc.support.errors import AmpcError


@dataclass(frozen=True)
class Continuation:
    """What two models generated from one prompt."""

    expected: list[int]
    actual: list[int]
    """Up to the first token that differs, which is left out if there is a ``problem``."""
    margins: list[float]
    """How far the reference's best score was ahead at each token: of the candidate's choice if
    that differs, and otherwise of the second best. Empty if the model does not give its scores."""
    problem: str | None = None

    @property
    def parts_at(self) -> int | None:
        """The index of the first token that differs."""
        pairs = enumerate(itertools.zip_longest(self.expected, self.actual))
        return next((index for index, (want, have) in pairs if want != have), None)


@dataclass(frozen=True)
class Generation:
    tokens: int
    prompts: list[Continuation]
    """One for each row of each batch."""

    @property
    def passed(self) -> bool:
        return all(prompt.parts_at is None for prompt in self.prompts)

    def to_dict(self) -> dict[str, object]:
        prompts = [vars(prompt) | {"parts_at": prompt.parts_at} for prompt in self.prompts]
        return {"tokens": self.tokens, "passed": self.passed, "prompts": prompts}


def generating_decoder(reference: ir.Model, candidate: ir.Model) -> Decoder:
    """How to drive both, or an error that says why they cannot generate."""
    if (decoder := find_decoder(reference)) is None:
        raise AmpcError(
            "generate needs a decoder with a cache, but no input of the reference comes back "
            "as an output"
        )
    if decoder.lead is None or decoder.scores is None:
        raise AmpcError(
            "generate needs an input of token ids and an output of scores for them, "
            "but the reference has only a cache"
        )
    length = (*(declared_dims(decoder.lead) or ()), None, None)[1]
    if isinstance(length, int) and length > 1:
        raise AmpcError(
            f"generate feeds one token a step, but {decoder.lead.name!r} takes {length}"
        )
    offered = set(map(name_of, candidate.graph.outputs))
    for value in (decoder.scores, *(cache.present for cache in decoder.caches)):
        if value.name not in offered:
            raise AmpcError(f"generate needs the output {value.name!r}, which the candidate lacks")
    return decoder


def compare_generations(
    decoder: Decoder,
    reference: ir.Model,
    candidate: ir.Model,
    batches: Iterable[Feeds],
    tokens: int,
    device: Device,
) -> Generation:
    """Each model takes its own best token and its own cache, so its errors add up as in use."""
    runners = Runner(reference, device.for_reference()), Runner(candidate, device)
    prompts = []
    for feeds in batches:
        wanted, got = (_scores(decoder, runner, feeds) for runner in runners)
        prompts += _continuations(_checked(wanted, tokens), got)
    return Generation(tokens, prompts)


def _scores(decoder: Decoder, runner: Runner, feeds: Feeds) -> Iterator[Array]:
    while True:
        outputs = runner.run(feeds)
        yield next_scores(decoder, feeds, outputs)
        feeds = next_step(decoder, feeds, outputs)


def _checked(steps: Iterator[Array], tokens: int) -> Iterator[Array]:
    for number in range(1, tokens + 1):
        try:
            scores = next(steps)
        except AmpcError as error:
            raise AmpcError(f"the reference cannot generate token {number}: {error}") from error
        if not np.isfinite(scores.max(axis=1)).all():
            raise AmpcError(f"the reference's scores for token {number} are not finite")
        yield scores


def _continuations(wanted: Iterator[Array], got: Iterator[Array]) -> list[Continuation]:
    found: list[Continuation] = []
    problems: dict[int, str] = {}
    for expected in wanted:
        found = found or [Continuation([], [], []) for _ in expected]
        alike = [row for row, so_far in enumerate(found) if so_far.parts_at is None]
        for so_far, token in zip(found, greedy(expected).tolist(), strict=True):
            so_far.expected.append(token)
        try:
            actual = next(got) if alike else expected
        except AmpcError as error:
            problems |= dict.fromkeys(alike, str(error))
            continue
        for row in alike:
            if not math.isfinite(actual[row].max()):  # an argmax would hide it
                problems[row] = "its scores are not finite"
                continue
            found[row].actual.append(token := int(greedy(actual)[row]))
            if expected.dtype.kind == "f" and expected.shape[1] > 1:
                second, best = np.partition(expected[row], -2)[-2:]
                rival = second if token == found[row].expected[-1] else expected[row, token]
                found[row].margins.append(float(best - rival))
    return [
        Continuation(item.expected, item.actual, item.margins, problems.get(row))
        for row, item in enumerate(found)
    ]
