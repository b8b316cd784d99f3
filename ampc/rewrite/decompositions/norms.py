"""Norms that take their statistics from the data."""

from __future__ import annotations

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.opset import opset_of
from ampc.graph.query import results
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT
from ampc.rewrite.decompositions.checks import is_ranked_fp32
from ampc.rewrite.match import Match
from ampc.rewrite.rule import decomposition


@decomposition("instance-norm", "InstanceNormalization", check=is_ranked_fp32, opset=18)
def instance_norm(m: Match) -> list[Tensor]:
    b, (x, scale, bias) = m.b, m.operands
    spatial, per_channel = list(range(2, x.rank)), [-1] + [1] * (x.rank - 2)
    centered = x - b.ReduceMean(x, spatial)
    variance = b.ReduceMean(centered * centered, spatial)
    normal = centered / b.Sqrt(variance + m.attribute("epsilon", 1e-5))
    return [normal * b.Reshape(scale, per_channel) + b.Reshape(bias, per_channel)]


def _check_statistics(m: Match) -> str | None:
    return is_ranked_fp32(m) if len(results(m.root)) > 1 else "it gives no statistics"


@decomposition("norm-statistics", "LayerNormalization", check=_check_statistics, opset=18)
def norm_statistics(m: Match) -> list[Tensor]:
    """The mean and the inverse deviation, beside a norm that gives only its first result."""
    exact = m.b.noting({marks.KEEP_FP32: "it computes a norm's statistics"})
    x = exact.wrap(m.operands[0])
    axes = list(range(m.attribute("axis", -1) % x.rank, x.rank))
    mean = exact.ReduceMean(x, axes)
    centered = x - mean
    variance = exact.ReduceMean(centered * centered, axes)
    inverse = exact.Reciprocal(exact.Sqrt(variance + m.attribute("epsilon", 1e-5)))
    return [m.b.LayerNormalization(*m.operands, **m.root.attributes), mean, inverse]


def _check_plain(m: Match) -> str | None:
    return is_ranked_fp32(m) if len(results(m.root)) == 1 else "it gives its statistics"


@decomposition("layer-norm-in-parts", "LayerNormalization", check=_check_plain, opset=17)
def layer_norm_in_parts(m: Match) -> Tensor:
    """As exporters spell it, which runtimes fuse. The standard's own variance can cancel."""
    b, (x, scale, *bias) = m.b, m.operands
    axes = list(range(m.attribute("axis", -1) % x.rank - x.rank, 0))

    def mean(terms: Tensor) -> Tensor:
        is_operand = opset_of(b.model) >= 18
        return b.ReduceMean(terms, axes) if is_operand else b.ReduceMean(terms, axes=axes)

    centered = x - mean(x)
    y = centered / b.Sqrt(mean(b.Pow(centered, 2.0)) + m.attribute("epsilon", 1e-5)) * scale
    return y + bias[0] if bias else y


def _check_training(m: Match) -> str | None:
    if dims_of(m.root.inputs[0]) is None:
        return "its rank is unknown"
    return None if m.attribute("training_mode") else "it is not in training mode"


@decomposition("batch-norm", "BatchNormalization", check=_check_training, opset=18)
def batch_norm(m: Match) -> list[Tensor]:
    return normalize_batch(m, m.operands[3:])


def normalize_batch(m: Match, running: list[Tensor]) -> list[Tensor]:
    """The result in training mode, and what becomes of this running mean and variance."""
    b, exact = m.b, m.b.noting({marks.KEEP_FP32: "it computes batch statistics"})
    x, scale, bias, *stored = (exact.wrap(operand) for operand in m.operands)
    axes, per_channel = [0, *range(2, x.rank)], [-1] + [1] * (x.rank - 2)

    wide = x.cast(FLOAT)
    mean = exact.ReduceMean(wide, axes, keepdims=0)
    centered = wide - exact.Reshape(mean, per_channel)
    variance = exact.ReduceMean(centered * centered, axes, keepdims=0)
    gain = scale.cast(FLOAT) / exact.Sqrt(variance + m.attribute("epsilon", 1e-5))
    y = b.Mul(centered, exact.Reshape(gain, per_channel))
    y = y + exact.Reshape(bias.cast(FLOAT), per_channel)

    outputs, momentum = [y.cast(x.dtype)], m.attribute("momentum", 0.9)
    for statistic, before, batch in zip(stored, running, (mean, variance), strict=True):
        producer = batch.value.producer()
        assert producer is not None
        producer.meta[marks.AT_INFERENCE] = statistic.name
        outputs.append(exact.wrap(before) * momentum + batch.cast(before.dtype) * (1 - momentum))
    return outputs
