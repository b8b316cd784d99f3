"""Choosing an opset at which the target has the kernels, and writing out what it cannot run."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.custom_ops import is_named
from ampc.graph.opset import HIGHEST_REACHABLE, RENAMED, landing, obstacle, opset_of, raise_opset
from ampc.graph.query import attribute, describe, element_type, nodes, op_name
from ampc.graph.schemas import signature, type_name
from ampc.graph.tensors import FLOAT, LOW
from ampc.rewrite.driver import Driver
from ampc.rewrite.journal import Journal
from ampc.rewrite.pieces import limit_pieces
from ampc.rewrite.rule import DECOMPOSE, of_stage
from ampc.targets.target import Limits, Target

_FIRST_WITH_BFLOAT16 = 13  # in the standard
_FIRST_WITH_AXES_AS_OPERANDS = 18  # in which ONNX Runtime's norms are written out


def losing_kernels(model: ir.Model, target: Target, version: int) -> list[ir.Node]:
    """The nodes that the target runs at the model's opset, and would not at ``version``."""
    current, members = opset_of(model), [node for node in nodes(model.graph) if not node.domain]
    lost = {
        op
        for op in {node.op_type for node in members} - RENAMED.keys()
        if version > current
        and has_kernel(target, op, current)
        and not has_kernel(target, op, version)
    }
    return [node for node in members if node.op_type in lost]


def raise_for(model: ir.Model, target: Target, versions: Iterable[int]) -> None:
    """Raise the opset to the newest of these at which no node loses its kernel."""
    wanted = (v for v in versions if opset_of(model) < v <= HIGHEST_REACHABLE)
    for version in sorted(wanted, reverse=True):
        if not (
            _past_the_bound(model, target, version)
            or _leaving_the_cpu(model, version)
            or obstacle(model, version)
            or losing_kernels(model, target, version)
        ):
            raise_opset(model, version)
            return


def _past_the_bound(model: ir.Model, target: Target, version: int) -> str | None:
    if version <= opset_of(model) or target.opsets.allows(landing(model, version)):
        return None
    return f"they need opset {landing(model, version)}, and max_opset is {target.opsets.bound}"


def raise_for_float16(model: ir.Model, target: Target) -> None:
    """Raise the opset as far as that brings fp16 kernels to ops that have fp32 ones."""
    current, half = opset_of(model), ir.DataType.FLOAT16
    versions = range(current, target.opsets.complete + 1)
    firsts = (
        next((v for v in versions if has_kernel(target, op, v, half)), current)
        for op in {node.op_type for node in nodes(model.graph) if not node.domain}
        if has_kernel(target, op, current)
    )
    raise_for(model, target, set(firsts))


def raise_for_bfloat16(model: ir.Model, target: Target) -> str | None:
    """Raise the opset as far as that brings bf16 kernels. Returns what stopped it, if anything."""
    present = {node.op_type for node in nodes(model.graph) if not node.domain}
    current, policy = opset_of(model), target.opsets
    wanted = {_FIRST_WITH_BFLOAT16}
    for op in present:
        last = policy.bfloat16_products if op in ops.HEAVY else policy.complete
        versions = range(current, last + 1)
        wanted.add(
            next((v for v in versions if has_kernel(target, op, v, ir.DataType.BFLOAT16)), current)
        )
    stopped = None
    for version in sorted(wanted, reverse=True):
        losing = losing_kernels(model, target, version)
        replaceable = _decomposable(model, losing)
        stuck = [node for node in losing if node not in replaceable]
        # Nor may a node lose its only kernel.
        stuck += (
            n
            for n in _leaving_the_cpu(model, version)
            if not has_kernel(target, n.op_type, version)
        )
        why = _past_the_bound(model, target, version) or obstacle(model, version)
        if stuck and not why:
            why = f"the {describe(stuck[0])} would lose its kernel at opset {version}"
        if not why:
            raise_opset(model, version)
            break
        stopped = stopped or why
    return stopped


def lacking_kernels(model: ir.Model, target: Target) -> list[ir.Node]:
    """The nodes that have a decomposition, and whose kernels ended before the model's opset."""
    opset, complete = opset_of(model), target.opsets.complete
    ended = {
        op
        for op in _decomposed_ops()
        if has_kernel(target, op, complete) and not has_kernel(target, op, opset)
    }
    members = nodes(model.graph) if opset > complete else []
    return [node for node in members if op_name(node) in ended]


def unsupported(model: ir.Model, target: Target, *, at_any_opset: bool = False) -> list[ir.Node]:
    """The nodes that have a decomposition, and that the target cannot run even in fp32.

    Unless ``at_any_opset``, a missing kernel counts only past the target's complete opset.
    """
    opset, known = opset_of(model), _decomposed_ops()
    if not target.falls_back:
        members = (node for node in nodes(model.graph) if op_name(node) in known)
        return [node for node in members if why_refused(model, target, node, is_cast=False)]
    missing = {op for op in known if "." not in op and not has_kernel(target, op, opset)}
    if opset <= target.opsets.complete and not at_any_opset:
        missing.clear()
    members = (node for node in nodes(model.graph) if op_name(node) in known)
    return [node for node in members if op_name(node) in missing or target.quirk(node, FLOAT)]


def why_refused(model: ir.Model, target: Target, node: ir.Node, is_cast: bool) -> str | None:
    """Why the target has no kernel for a node. Until the model ``is_cast``, any type will do."""
    op, opset = op_name(node), opset_of(model)
    if is_named(node):
        return None
    kinds = [dtype for dtype in (FLOAT, *LOW) if has_kernel(target, op, opset, dtype)]
    if not kinds:
        return "it has no such op"
    if is_cast and FLOAT not in kinds and element_type(node.outputs[0]) == FLOAT:
        return "it has the op only in 16 bits"
    return target.quirk(node, FLOAT)


def overlapping_pools(model: ir.Model) -> list[ir.Node]:
    """The MaxPools whose gradients add at repeated indices."""

    def overlaps(pool: ir.Node) -> bool:
        kernel = attribute(pool, "kernel_shape")
        strides = attribute(pool, "strides", [1] * len(kernel))
        return any(size > stride for size, stride in zip(kernel, strides, strict=True))

    return [node for node in nodes(model.graph) if op_name(node) == "MaxPool" and overlaps(node)]


def raise_to_write_out(model: ir.Model, target: Target) -> None:
    """Raise the opset to one in which the unsupported nodes can be written out."""
    versions = set(_decomposable(model, unsupported(model, target)).values())
    others = (node for node in nodes(model.graph) if node.domain and not is_named(node))
    if not target.falls_back and any(node.domain == "com.microsoft" for node in others):
        versions.add(_FIRST_WITH_AXES_AS_OPERANDS)
    raise_for(model, target, versions)


def write_out(
    model: ir.Model, target: Target, chosen: Iterable[ir.Node], journal: Journal | None = None
) -> int:
    """Write these nodes in other ops where that can be done, and each Split that would fail.

    Returns zero if nothing changed.
    """
    driver, pieces = Driver(model, of_stage(DECOMPOSE), journal), target.limits.split_pieces
    count = sum(driver.apply(node) is not None for node in chosen)
    return count + (pieces is not None and limit_pieces(model, Limits(split_pieces=pieces)))


def write_out_unsupported(model: ir.Model, target: Target, journal: Journal | None = None) -> int:
    """For a step, whose opset is settled: a node on the CPU would cost two copies in each run."""
    found = unsupported(model, target, at_any_opset=True)
    return write_out(model, target, [node for node in found if not ops.is_random(node)], journal)


def _decomposed_ops() -> set[str]:
    return {op for found in of_stage(DECOMPOSE) for op in found.roots}


def _decomposable(model: ir.Model, chosen: Collection[ir.Node]) -> dict[ir.Node, int]:
    """Those that can be written out, with the opset that each needs."""
    wanted, found = set(chosen), Driver(model, of_stage(DECOMPOSE)).find() if chosen else ()
    return {m.root: m.rewrite.opset for m in found if m.root in wanted}


def _leaving_the_cpu(model: ir.Model, version: int) -> list[ir.Node]:
    members = nodes(model.graph) if opset_of(model) < 22 <= version else []
    return [node for node in members if node.op_type in ops.NOT_ON_THE_CPU_FROM_22]


@functools.cache
def has_kernel(target: Target, op: str, opset: int, dtype: ir.DataType = FLOAT) -> bool:
    """Whether the op has a kernel with its data in ``dtype``."""
    domain, _, op_type = op.rpartition(".")
    found = signature(domain, op_type, 1 if domain else opset)
    if found is None:
        return False
    name = type_name(ir.TensorType(dtype)) or ""
    variables = (*found.outputs[:1], *found.inputs)
    data = [v for v in variables if "tensor(float)" in found.allowed.get(v, ())][:1]
    return target.runs(op, found, dict.fromkeys(data, name))
