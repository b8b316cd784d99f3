"""LSTM, GRU and RNN, rewritten as their cells: unrolled if the length is static, else in a Scan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ampc.autodiff.shapes import positions, size, transpose, unsqueeze, zeros
from ampc.autodiff.table import Forward, Gradients, expansion
from ampc.graph.builder import Builder, Tensor
from ampc.graph.query import describe
from ampc.graph.tensors import INT64
from ampc.support.errors import AmpcError

LONGEST_UNROLLED = 1024

Activation = Callable[[Tensor], Tensor]
_DEFAULT_ACTIVATIONS = {
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}
_ACTIVATION_SETTINGS: dict[str, tuple[float, ...]] = {
    "Affine": (1.0, 0.0), "Elu": (1.0,), "HardSigmoid": (0.2, 0.5), "LeakyRelu": (0.01,),
    "Relu": (), "ScaledTanh": (1.0, 1.0), "Sigmoid": (), "Softplus": (), "Softsign": (),
    "Tanh": (), "ThresholdedRelu": (1.0,),
}  # fmt: skip
"""The default alpha and beta of each, as far as it takes them."""


@dataclass
class _Cell:
    """One direction's weights, but for those that are applied to all inputs at once."""

    op: Forward
    recurrence: list[Tensor]
    hidden_bias: Tensor | None
    peepholes: list[Tensor]
    activations: list[Activation]

    def step(
        self, b: Builder, state: list[Tensor], fed: Tensor, live: Tensor | None
    ) -> list[Tensor]:
        """The next state, then the step's output. ``live`` says which sequences have not ended."""
        advance: Callable[..., list[Tensor]] = getattr(self, f"_{self.op.node.op_type.lower()}")
        following = advance(b, b.wrap(fed), *map(b.wrap, state))
        if live is None:
            return [*following, following[0]]
        kept = [b.Where(live, new, old) for new, old in zip(following, state, strict=True)]
        return [*kept, b.Where(live, following[0], 0)]

    def _gate(self, which: int, x: Tensor) -> Tensor:
        limit = self.op.attribute("clip")
        return self.activations[which](x if limit is None else x.builder.Clip(x, -limit, limit))

    def _rnn(self, b: Builder, fed: Tensor, h: Tensor) -> list[Tensor]:
        return [self._gate(0, b.Gemm(h, self.recurrence[0], fed, transB=1))]

    def _gru(self, b: Builder, fed: Tensor, h: Tensor) -> list[Tensor]:
        width = size(self.recurrence[1], 0)
        fed_gates, fed_hidden = b.multi("Split", 2, fed, b.vector(2 * width, width), axis=1)
        gates = self._gate(0, b.Gemm(h, self.recurrence[0], fed_gates, transB=1))
        update, reset = _split(gates, 2, axis=1)
        if self.op.attribute("linear_before_reset"):
            recalled = reset * b.Gemm(h, self.recurrence[1], self.hidden_bias, transB=1)
        else:
            recalled = b.Gemm(reset * h, self.recurrence[1], self.hidden_bias, transB=1)
        proposed = self._gate(1, fed_hidden + recalled)
        return [proposed + update * (h - proposed)]

    def _lstm(self, b: Builder, fed: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        i, o, f, g = _split(b.Gemm(h, self.recurrence[0], fed, transB=1), 4, axis=1)
        if self.peepholes:
            i, f = i + c * self.peepholes[0], f + c * self.peepholes[2]
        i = self._gate(0, i)
        f = 1 - i if self.op.attribute("input_forget") else self._gate(0, f)
        c = f * c + i * self._gate(1, g)
        o = self._gate(0, o + c * self.peepholes[1] if self.peepholes else o)
        return [o * self.activations[2](c), c]


def _split(x: Tensor, parts: int, axis: int = 0) -> list[Tensor]:
    return [x] if parts == 1 else x.builder.multi("Split", parts, x, axis=axis, num_outputs=parts)


def _unstack(x: Tensor, parts: int, axis: int = 0) -> list[Tensor]:
    return [x.builder.Squeeze(part, [axis]) for part in _split(x, parts, axis)]


def _stack(b: Builder, parts: list[Tensor], axis: int) -> Tensor:
    raised = [b.Unsqueeze(part, [axis]) for part in parts]
    return raised[0] if len(raised) == 1 else b.Concat(*raised, axis=axis)


def _activations(op: Forward, directions: int) -> Iterator[Activation]:
    spelled = {name.lower(): name for name in _ACTIVATION_SETTINGS}
    given = [iter(op.attribute(f"activation_{key}", ())) for key in ("alpha", "beta")]
    for name in op.attribute("activations", _DEFAULT_ACTIVATIONS[op.node.op_type] * directions):
        if name.lower() not in spelled:
            raise AmpcError(f"its activation {name!r} is unknown")
        defaults = _ACTIVATION_SETTINGS[spelled[name.lower()]]
        settings = [next(values, d) for values, d in zip(given, defaults, strict=False)]
        yield _activation(spelled[name.lower()], *settings)


def _activation(name: str, alpha: float | None = None, beta: float | None = None) -> Activation:
    if name == "Affine":
        return lambda x: x * alpha + beta
    if name == "ScaledTanh":
        return lambda x: x.builder.Tanh(x * beta) * alpha
    return lambda x: x.builder.op(name, x, alpha=alpha, beta=beta)


@expansion("LSTM", "GRU", "RNN")
def recurrent(op: Forward) -> Gradients:
    b, kind, batch_first = op.b, op.node.op_type, op.attribute("layout", 0)
    x = transpose(op.x, [1, 0, 2]) if batch_first else op.x
    backwards = {"reverse": [True], "bidirectional": [False, True]}.get(
        op.attribute("direction"), [False]
    )
    width = op.attribute("hidden_size") or size(op.inputs[2], 2)

    def by_direction(index: int, axis: int = 0) -> list[Tensor]:
        found = op.optional(index)
        return [] if found is None else _unstack(found, len(backwards), axis)

    weights, recurrences, biases, peepholes = map(by_direction, (1, 2, 3, 7))
    blank = [zeros(b, b.vector(size(x, 1), width), x.dtype)] * len(backwards)
    initial = [by_direction(i, batch_first) or blank for i in ((5, 6) if kind == "LSTM" else (5,))]
    live = None
    if (lengths := op.optional(4)) is not None:
        live = unsqueeze(positions(b, size(x, 0)), [1, 2]) < unsqueeze(lengths.cast(INT64), [1])
    activations, runs = _activations(op, len(backwards)), []
    for n, is_reversed in enumerate(backwards):
        fed, recurrence, hidden_bias = x @ transpose(weights[n], [1, 0]), [recurrences[n]], None
        if kind == "GRU":
            recurrence = b.multi("Split", 2, recurrences[n], [2 * width, width])
        if biases:
            bias, other = _split(biases[n], 2)
            if kind == "GRU":  # the reset gate may scale this part
                gates, hidden_bias = b.multi("Split", 2, other, [2 * width, width])
                other = b.Pad(gates, [0, width])
            fed = fed + (bias + other)
        chosen = [next(activations) for _ in _DEFAULT_ACTIVATIONS[kind]]
        cell = _Cell(
            op, recurrence, hidden_bias, _split(peepholes[n], 3) if peepholes else [], chosen
        )
        runs.append(_run(cell, [states[n] for states in initial], fed, live, is_reversed))
    *finals, outputs = ([*parts] for parts in zip(*runs, strict=True))
    if lengths is not None:  # an empty sequence ends in zeros, not in its initial state
        is_empty = unsqueeze(b.Equal(lengths, 0), [1])
        finals = [[b.Where(is_empty, 0, part) for part in parts] for parts in finals]
    y = transpose(_stack(b, outputs, 1), [2, 0, 1, 3] if batch_first else [0, 1, 2, 3])
    return [y, *(_stack(b, parts, batch_first) for parts in finals)]


def _run(
    cell: _Cell, state: list[Tensor], fed: Tensor, live: Tensor | None, is_reversed: bool
) -> list[Tensor]:
    """The final state, then all steps' outputs."""
    b, length = cell.op.b, fed.shape[0]
    if isinstance(length, int) and length > LONGEST_UNROLLED:
        cell.op.warn(f"the {describe(cell.op.node)} has {length} steps, so it trains in a Scan")
    if not isinstance(length, int) or not 0 < length <= LONGEST_UNROLLED:
        return _scan(cell, state, [fed] if live is None else [fed, live], is_reversed)
    inputs, lives = _unstack(fed, length), live and _unstack(live, length)
    outputs = {}
    for t in reversed(range(length)) if is_reversed else range(length):
        *state, outputs[t] = cell.step(b, state, inputs[t], lives[t] if lives else None)
    return [*state, _stack(b, [outputs[t] for t in range(length)], 0)]


def _scan(
    cell: _Cell, state: list[Tensor], scanned: list[Tensor], is_reversed: bool
) -> list[Tensor]:
    b = cell.op.b
    body = b.nested("step")
    carried = [body.input(f"{b.prefix}/state", part.dtype, part.shape) for part in state]
    fed, *live = (body.input(f"{b.prefix}/item", whole.dtype, whole.shape[1:]) for whole in scanned)
    for result in cell.step(body, carried, fed, live[0] if live else None):
        body.output(result)
    return b.multi(
        "Scan",
        len(state) + 1,
        *state,
        *scanned,
        body=body.graph,
        num_scan_inputs=len(scanned),
        scan_input_directions=[int(is_reversed)] * len(scanned),
        scan_output_directions=[int(is_reversed)],
    )
