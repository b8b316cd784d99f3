"""The second half of a step: widen, unscale, check, clip, decay, update, and move the scale.

It is built after the cast pass, so every type here is explicit. Each op on a bucket is a trip
through memory, so all that can be is done on scalars, the skip included: it replaces the gradient
with zeros, and picks scalars with which the optimizer's formula changes nothing.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import hand_over_name, make_input
from ampc.graph.query import ancestors, name_of, nodes, reads, values_by_name
from ampc.graph.tensors import FLOAT, LOW_TYPES
from ampc.rewrite.legalize import unsupported, write_out
from ampc.rewrite.pieces import limit_pieces
from ampc.rewrite.tails import protect_tails
from ampc.step import schedules
from ampc.step.manifest import STEP_COUNT, Exchange, Manifest, Parameter, Span
from ampc.support.settings import Settings
from ampc.targets import find_target
from ampc.training.buckets import Member, fill_buckets, pack_gradients, packed_start, split, zeros
from ampc.training.draft import Draft
from ampc.training.gradient_norm import Gradient, norm_and_finite, shrunk_norm
from ampc.training.optim.clipping import ClipGradByGlobalNorm
from ampc.training.optim.optimizers import Factor, Optimizer
from ampc.training.scaling import Scaler, is_finite
from ampc.training.state import State


@dataclass(eq=False)
class _Bucket:
    name: str
    members: list[Member]
    settings: Optimizer
    master: Tensor | None
    low: Tensor | None
    """The 16-bit state: a copy of the master's first members, or all that there is."""
    scaled: Tensor
    gradient: Tensor

    @property
    def sizes(self) -> list[int]:
        return [member.size for member in self.members]

    @property
    def was_fp16(self) -> bool:
        return all(member.gradient.dtype == ir.DataType.FLOAT16 for member in self.members)


def keeps_masters(
    settings: Settings, master_weight: bool | None, warn: Callable[[str], None]
) -> bool:
    """Below O2 the parameters themselves are fp32, so there is nothing to choose."""
    if master_weight is None or master_weight:
        return True
    if settings.level == "O2":
        warn(
            f"without master weights, an update smaller than half a {settings.dtype} step "
            "of its weight is lost"
        )
    return settings.level != "O2"


class Update:
    """Adds the update to a model whose gradients are outputs."""

    def __init__(self, model: ir.Model, draft: Draft, settings: Settings, scaler: Scaler) -> None:
        self.model, self.draft, self.settings, self.scaler = model, draft, settings, scaler
        self.target = find_target(settings.target)
        self.named = values_by_name(model.graph)
        notes = {marks.ROLE: marks.Role.UPDATE}
        self.b = Builder(model, prefix="update", notes=notes)
        self.ahead = Builder(model, before=model.graph[0], prefix="parameters", notes=notes)
        self.state = State(self.b)
        self.scale = None
        if draft.scale is not None:
            start = ir.Tensor(np.array(scaler.initial, np.float32))
            self.scale = self.state.adopt(self.named[draft.scale], start)

    def with_optimizer(self, optimizer: Optimizer, master_weight: bool) -> Manifest:
        b, state = self.b, self.state
        buckets = self._buckets(optimizer, master_weight)
        finite, norm, clipped = self._clipped(buckets)
        steps = self._count(finite)
        rate = state.add("learning_rate", np.float32(optimizer.first_rate))
        state.advance(rate)
        applied_rate = b.Where(finite, rate, 0.0)
        rule = functools.cache(
            lambda group: group.rule(b, applied_rate * float(group.first_rate), steps, finite)
        )
        # A skip needs a gradient of -0.0. A Where on the CPU cannot give that, but a product can.
        safe_factor = functools.cache(lambda factor: b.Where(finite, factor, -1.0))
        parameters: dict[str, Parameter] = {}
        # ONNX Runtime starts from the last, and so frees the other gradients before the largest.
        pairs = sorted(zip(buckets, clipped, strict=True), key=lambda pair: -sum(pair[0].sizes))
        for bucket, (grad, factor) in pairs:
            group, stored = bucket.settings, bucket.master or bucket.low
            assert stored is not None
            start = zeros(sum(bucket.sizes))
            slots = [state.add(f"{bucket.name}/{slot}", start) for slot in group.slots]
            weights = b.wrap(stored).cast(FLOAT)
            grad, factor = group.regularized(b, weights, self._naming(bucket, grad), factor)
            safe = b.Where(finite, grad, 0.0)
            updated, next_slots = rule(group)(weights, safe, safe_factor(factor), slots)
            if bucket.master is None:  # rounding makes weights of -0.0, which a skip would change
                updated = b.Where(finite, updated, weights)
            self._store(bucket, updated)
            for slot, next_slot in zip(slots, next_slots, strict=True):
                state.advance(slot, next_slot)
            parameters |= _describe(bucket, stored, slots)
        schedule = optimizer.learning_rate
        is_built_in = type(schedule) in schedules.KINDS.values()
        return self._finish(
            finite,
            norm,
            [bucket.scaled.name for bucket in buckets],
            {name: parameters[name] for name in self.draft.parameters},
            learning_rate=rate.name,
            optimizer=optimizer.kind,
            schedule=schedules.to_table(schedule) if is_built_in else None,  # type: ignore[arg-type]
        )

    def around_own_update(self) -> Manifest:
        """For a model that updates its parameters itself, from gradients that are now unscaled."""
        draft = self.draft
        flat = (
            self.b.Reshape(self.named[gradient], [draft.parameters[name].size])
            for name, gradient in draft.own_update.items()
        )
        gradients = [Gradient(tensor, False) for tensor in flat]
        norm, finite = norm_and_finite(self.b, gradients, backs_off=False)
        self._count(finite)
        parameters = {
            name: Parameter(name, 0, start.shape.numpy(), gradient=Span(draft.own_update[name]))
            for name, start in draft.parameters.items()
        }
        return self._finish(finite, norm, list(draft.gradients.values()), parameters)

    def _clipped(
        self, buckets: Sequence[_Bucket]
    ) -> tuple[Tensor, Tensor, list[tuple[Tensor, Factor]]]:
        """Whether all gradients are finite, their norm, and each bucket's, unscaled and clipped.

        Each is a tensor and a scalar to multiply it by.
        """
        b, scale = self.b, self.scale
        if scale is None or self.scaler.unscaling_may_overflow:
            scale, gradients = None, [Gradient(bucket.gradient, False) for bucket in buckets]
        else:
            gradients = [Gradient(bucket.scaled, bucket.was_fp16) for bucket in buckets]
        unscale: Factor = 1.0 if scale is None else 1.0 / scale
        shrink, shrunk = None, [gradient.tensor for gradient in gradients]
        if any(isinstance(bucket.settings.grad_clip, ClipGradByGlobalNorm) for bucket in buckets):
            norm, shrink, shrunk = shrunk_norm(b, gradients)
            finite = is_finite(norm)
        else:
            norm, finite = norm_and_finite(b, gradients, self.scaler.dynamic)
        norm = norm * unscale

        @functools.cache
        def factor(clip: ClipGradByGlobalNorm, is_shrunk: bool) -> Tensor:
            if shrink is not None and not is_shrunk:
                return factor(clip, True) * shrink
            return clip.factor(b, norm, shrink) * unscale

        clipped: list[tuple[Tensor, Factor]] = []
        for bucket, gradient, tensor in zip(buckets, gradients, shrunk, strict=True):
            clip = bucket.settings.grad_clip
            if clip is None:
                clipped.append((gradient.tensor, unscale))
            elif isinstance(clip, ClipGradByGlobalNorm):
                clipped.append((tensor, factor(clip, tensor is not gradient.tensor)))
            else:
                clipped.append((clip.apply(b, bucket.gradient, bucket.sizes), 1.0))
        return finite, norm if shrink is None else norm / shrink, clipped

    def _naming(self, bucket: _Bucket, grad: Tensor) -> Tensor:
        """``grad``, read so that the step keeps the unscaled gradient, which its manifest names.

        Only its shape is read. That is a constant, so a runtime that optimizes never computes it.
        """
        if bucket.gradient is grad or bucket.gradient.value.uses():
            return grad
        return self.b.Reshape(grad, self.b.Shape(bucket.gradient))

    def _buckets(self, optimizer: Optimizer, master_weight: bool) -> list[_Bucket]:
        draft = self.draft
        groups: dict[tuple[Optimizer, bool], list[Member]] = {}
        aliases = {name: origin.aliases for name, origin in draft.origins.items()}
        for name, group in optimizer.by_parameter(draft.parameters, aliases).items():
            given = self.named[draft.gradients[name]]
            member = Member(self.named[name], given, draft.parameters[name])
            has_master = master_weight or not member.is_low
            groups.setdefault((group, has_master), []).append(member)
        capacity = optimizer.bucket_size if optimizer.use_multi_tensor else 0
        buckets: list[_Bucket] = []
        for (group, has_master), members in groups.items():
            for packed in fill_buckets(members, capacity):
                name = packed[0].name if len(packed) == 1 else f"bucket{len(buckets)}"
                master, low = self._unpack(name, packed, has_master)
                scaled = pack_gradients(self.b, packed)
                gradient = scaled if self.scale is None else scaled / self.scale
                buckets.append(_Bucket(name, packed, group, master, low, scaled, gradient))
        return buckets

    def _unpack(
        self, name: str, members: list[Member], has_master: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Make a bucket's state, and have the graph read each parameter from it."""
        b, dtype = self.ahead, LOW_TYPES[self.settings.dtype]
        narrow = [member for member in members if member.is_low]
        wide = members[len(narrow) :]
        boundary = sum(member.size for member in narrow)
        master = low = None
        if has_master:
            master = b.wrap(self.state.add(f"{name}/master", packed_start(members, FLOAT)))
        if narrow and self.settings.level == "O2":
            low = b.wrap(self.state.add(f"{name}/low", packed_start(narrow, dtype)))
        wide_sizes = [member.size for member in wide]
        head, pieces = low, []
        if master is not None and low is None:
            pieces = split(b, master, [boundary] * bool(narrow) + wide_sizes)
            head = pieces.pop(0).cast(dtype) if narrow else None
        elif wide:
            pieces = split(b, b.Slice(master, [boundary], [boundary + sum(wide_sizes)]), wide_sizes)
        if head is not None:
            pieces = split(b, head, [member.size for member in narrow]) + pieces
        graph = self.model.graph
        for member, piece in zip(members, pieces, strict=True):
            old, new = member.value, b.Reshape(piece, list(member.start.shape.numpy())).value
            make_input(graph, old).replace_all_uses_with(new, replace_graph_outputs=True)
            graph.inputs.remove(old)
            new.name = old.name
        return master, low

    def _store(self, bucket: _Bucket, weights: Tensor) -> None:
        if bucket.master is not None:
            self.state.advance(bucket.master, weights)
        if bucket.low is not None:
            if bucket.low.shape != (sum(bucket.sizes),):
                weights = self.b.Slice(weights, [0], list(bucket.low.shape))
            self.state.advance(bucket.low, weights.cast(bucket.low.dtype))

    def _count(self, finite: Tensor) -> Tensor:
        """Count the step if it is applied. Returns its number, from 1."""
        count = self.state.counter(STEP_COUNT, np.int64(0))
        number = count + 1
        self.state.advance(count, self.b.Where(finite, number, count))
        return number

    def _finish(
        self,
        finite: Tensor,
        norm: Tensor,
        scaled: list[str],
        parameters: dict[str, Parameter],
        **more: object,
    ) -> Manifest:
        draft = self.draft
        statistics = self._gate_model_state(finite)
        if self.scale is not None:
            self.scaler.advance(self.state, self.scale, finite)
        self._fit()
        return Manifest(
            state=self.state.outputs,
            loss=draft.loss,
            found_inf=self.b.output(~finite, "found_inf").name,
            grad_norm=self.b.output(norm, "grad_norm").name,
            loss_scale=draft.scale,
            parameters=parameters,
            dtype=self.settings.dtype,
            level=self.settings.level,
            target=self.settings.target,
            master_grad=draft.master_grad,
            counters=self.state.counters,
            statistics={name: name for name in draft.state if name not in parameters},
            exchange=Exchange(tuple(scaled), tuple(statistics)),
            denominator=draft.denominator,
            objective=draft.objective,
            terms=draft.terms,
            unsplittable=draft.unsplittable,
            **more,  # type: ignore[arg-type]
        )

    def _fit(self) -> None:
        """Last, so that nothing simplifies these forms away, and no cast falls inside one."""
        model, target = self.model, self.target
        lacking = unsupported(model, target, at_any_opset=True)
        write_out(model, target, [n for n in lacking if marks.role(n) is marks.Role.UPDATE])
        built = [node for node in nodes(model.graph) if marks.ORIGINS in node.meta]
        protect_tails(model, built, target.limits)
        limit_pieces(model, target.limits)

    def _gate_model_state(self, finite: Tensor) -> list[str]:
        """Keep the model's own state on a skipped step. Returns what comes from the first half."""
        draft, b = self.draft, self.b
        data = {
            value
            for value in self.model.graph.inputs
            if value.name not in self.state.starts and value.name not in draft.state
        }
        statistics = []
        for name, output in draft.state.items():
            now = self.state.adopt(self.named[name], draft.starts[name])
            pending = self.named[output]
            if now.dtype == ir.DataType.BOOL:  # which CUDA's Where does not take
                gated = (finite & pending) | (~finite & now)
            else:
                gated = b.Where(finite, pending, now)
            gated = self.state.advance(now, gated)
            hand_over_name(self.model, pending, gated.value, "/pending")
            self.state.outputs[name] = gated.name
            if pending.dtype == FLOAT and _comes_from_the_batch(pending, data):
                statistics.append(name_of(pending))
        return statistics


def _comes_from_the_batch(value: ir.Value, data: set[ir.Value]) -> bool:
    node = value.producer()
    if node is None or marks.role(node) is marks.Role.UPDATE:
        return False
    return any(read in data for source in ancestors([value]) for read in reads(source))


def _describe(bucket: _Bucket, stored: Tensor, slots: Sequence[Tensor]) -> dict[str, Parameter]:
    copy = bucket.low if bucket.master is not None else None
    names = dict(zip(bucket.settings.slots, slots, strict=True))
    return {
        member.name: Parameter(
            stored.name,
            offset,
            member.start.shape.numpy(),
            low=Span(copy.name, offset) if copy is not None and member.is_low else None,
            slots={slot: Span(tensor.name, offset) for slot, tensor in names.items()},
            gradient=Span(bucket.gradient.name, offset),
        )
        for member, offset in zip(
            bucket.members, itertools.accumulate(bucket.sizes, initial=0), strict=False
        )
    }
