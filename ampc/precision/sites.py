"""The units that a plan decides on.

A site is a set of operands and results that change type together: those of a node that share its
main type variable, or one value's way in and out of a subgraph. Float operands outside any site,
such as Resize's scales, stay fp32.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.control_flow import Read, Tie, ties
from ampc.graph.query import element_type, is_float_cast, op_name, operands, results, subgraphs
from ampc.graph.schemas import Signature, signature, signature_of, type_name
from ampc.graph.tensors import FLOAT, dtype_name, is_constant
from ampc.targets import Target
from ampc.targets.arithmetic import IN_FP32, Arithmetic

_FIRST_OPERAND_IS_NOT_DATA = {"Cast", "OneHot", "MelWeightMatrix"}
# The CPU provider runs an fp16 node by widening its operands, so it cannot load one that has none.
_NEVER_LOWERED = {
    "BitCast": "it reads the bits of its operand",
    "MelWeightMatrix": "in 16 bits the model would not load on the CPU provider",
    "Optional": "optional values keep their type",
    "OptionalGetElement": "optional values keep their type",
    "OptionalHasElement": "optional values keep their type",
}

Operands = tuple[tuple[str, str, str] | None, ...]
"""Per operand, if it is fp32: its type variable, its type, and that type lowered."""


@dataclass(eq=False, slots=True)
class Site:
    index: int
    node: ir.Node
    op: str
    reads: tuple[Read, ...]
    writes: tuple[ir.Value, ...]
    inputs: tuple[ir.Value, ...]
    """Every fp32 value that flows in, whether or not it changes type with the site."""
    obstacle: tuple[str, str] | None = None
    """The kind of thing that makes lowering impossible, and what it is."""
    carried: bool = False
    key: str = ""
    """Names the site in stored plans: a result's name is unique, where a node's need not be."""


@dataclass
class SiteGraph:
    """The sites of a model, in running order, and how fp32 values connect them."""

    model: ir.Model
    dtype: ir.DataType
    target: Target
    low_io: frozenset[str] = frozenset()
    """Inputs and outputs that the user wants in 16 bits."""
    sites: list[Site] = field(default_factory=list)
    of_node: dict[ir.Node, list[Site]] = field(default_factory=dict)
    of_op: dict[str, list[Site]] = field(default_factory=dict)
    writer: dict[ir.Value, Site] = field(default_factory=dict)
    readers: dict[ir.Value, list[Site]] = field(default_factory=dict)
    """The sites that have the value among their ``inputs``."""
    reads: dict[ir.Value, list[tuple[Read, Site | bool]]] = field(default_factory=dict)
    """Each read that cares about type: the site it follows, or whether it wants 16 bits."""

    @functools.cached_property
    def arithmetic(self) -> dict[Site, Arithmetic]:
        """Of the sites whose 16-bit kernels do not simply work in fp32 inside."""
        found = ((site, self.target.arithmetic(site.node)) for site in self.sites)
        return {site: arithmetic for site, arithmetic in found if arithmetic is not IN_FP32}

    def is_parameter(self, value: ir.Value) -> bool:
        return value.is_graph_input() and value.name in self.model.meta.get(marks.PARAMETERS, ())

    def enters_low(self, value: ir.Value) -> bool:
        return value.is_graph_input() and value.name in self.low_io

    def with_op(self, *names: str) -> Iterator[Site]:
        found = (site for name in names for site in self.of_op.get(name, ()))
        return iter(sorted(found, key=lambda site: site.index))

    def sequence_ties(self) -> Iterator[tuple[list[Site], bool]]:
        """A sequence cannot be cast: the sites that share one, and whether it must stay fp32."""
        for value in {**self.reads, **self.writer}:
            if type(value.type) is not ir.TensorType:
                ends = [self.writer.get(value), *(end for _, end in self.reads.get(value, ()))]
                sites = [end for end in ends if isinstance(end, Site)]
                yield sites, len(sites) < len(ends)


def find_sites(
    model: ir.Model, dtype: ir.DataType, target: Target, low_io: Collection[str] = ()
) -> SiteGraph:
    site_graph = SiteGraph(model, dtype, target, frozenset(low_io))
    _Finder(site_graph).graph(model.graph)
    any_type = model.meta.get(marks.ANY_TYPE_OUTPUTS, ())
    for index, value in enumerate(model.graph.outputs):
        if _is_fp32(value) and value.name not in any_type:
            end = (Read(model.graph, index), value.name in low_io)
            site_graph.reads.setdefault(value, []).append(end)
    return site_graph


def _is_fp32(value: ir.Value | None) -> bool:
    return element_type(value) == FLOAT


class _Form(NamedTuple):
    """What nodes of one op and one set of types have in common, by position."""

    is_site: bool
    floats: tuple[int, ...] = ()
    follows: tuple[int, ...] = ()
    kept: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    obstacle: tuple[str, str] | None = None


class _Finder:
    def __init__(self, site_graph: SiteGraph) -> None:
        self.site_graph = site_graph
        self.opsets = site_graph.model.opset_imports
        self._forms: dict[Hashable, _Form] = {}
        cast = signature("", "Cast", self.opsets[""])
        self.can_cast = cast is not None and cast.allows("T2", self._lowered(ir.TensorType(FLOAT)))

    def _lowered(self, kind: object) -> str:
        return type_name(kind, self.site_graph.dtype) or ""

    def graph(self, graph: ir.Graph) -> None:
        for node in graph:
            if subgraphs(node):
                self._control_flow(node)
            elif (op := op_name(node)) != "Constant" and op not in ops.SHAPE_READERS:
                self._plain(node, op)

    def _add(self, site: Site) -> None:
        site_graph = self.site_graph
        site.key = (site.writes or results(site.node) or site.node.outputs)[0].name or ""
        site_graph.of_op.setdefault(site.op, []).append(site)
        site_graph.sites.append(site)
        site_graph.of_node.setdefault(site.node, []).append(site)
        for value in site.writes:
            site_graph.writer[value] = site
        for value in dict.fromkeys(site.inputs):
            site_graph.readers.setdefault(value, []).append(site)
        for read in site.reads:
            site_graph.reads.setdefault(read.value(), []).append((read, site))

    def _keep(self, read: Read) -> None:
        if _is_fp32(read.value()):
            self.site_graph.reads.setdefault(read.value(), []).append((read, False))

    def _no_kernel(self, op: str) -> tuple[str, str]:
        name, opset = dtype_name(self.site_graph.dtype), self.opsets[""]
        return "kernel", f"target {self.site_graph.target.name} has no {name} {op} at opset {opset}"

    def _plain(self, node: ir.Node, op: str) -> None:
        inputs, outputs = node.inputs, node.outputs
        kinds = tuple([v and (type_name(v.type) or v.type is None) for v in inputs])
        kinds += tuple([(type_name(v.type) or v.type is None) if v.name else None for v in outputs])
        quirk = self.site_graph.target.quirk(node, self.site_graph.dtype)
        key = (op, len(inputs), kinds, quirk)
        form = self._forms.get(key) or self._forms.setdefault(key, self._form(node, op, quirk))
        kept, follows = form.kept, form.follows
        if op == "Cast" and not is_constant(operands(node)[0]):  # takes whichever type it is given
            kept = follows = ()
        for index in kept:
            self._keep(Read(node, index))
        if form.is_site:
            reads = tuple([Read(node, index) for index in follows])
            writes = tuple([outputs[index] for index in form.writes])
            floats = tuple([value for index in form.floats if (value := inputs[index])])
            self._add(
                Site(len(self.site_graph.sites), node, op, reads, writes, floats, form.obstacle)
            )

    def _form(self, node: ir.Node, op: str, quirk: str | None) -> _Form:
        floats = tuple(index for index, value in enumerate(node.inputs) if _is_fp32(value))
        writes = tuple(i for i, value in enumerate(node.outputs) if value.name and _is_fp32(value))
        found = signature_of(node, self.opsets)
        if not floats and not writes:
            return _Form(is_site=False)
        if found is None:
            obstacle = ("unknown", f"{op} is not an op that ampc knows")
        elif op in _NEVER_LOWERED or quirk:
            obstacle = ("kernel", quirk or _NEVER_LOWERED[op])
        elif is_float_cast(node) and writes:
            obstacle = ("cast", "the model's own Cast keeps its type")
        elif any(value.type is None for value in (*operands(node), *results(node))):
            obstacle = ("unknown", "the type of an operand cannot be inferred")
        else:
            inputs = self._operands(node.inputs, found.input_variable)
            outputs = self._operands(node.outputs, found.output_variable)
            main_is_fp32, lowered = _lowering(self.site_graph.target, op, found, inputs, outputs)
            if not main_is_fp32 or (lowered and self.can_cast):
                follows = tuple(index for index in floats if found.input_variable(index) in lowered)
                kept = tuple(index for index in floats if index not in follows)
                writes = tuple(i for i in writes if found.output_variable(i) in lowered)
                return _Form(main_is_fp32, floats, follows, kept, writes)
            obstacle = self._no_kernel(op)
        return _Form(True, floats, floats, (), writes, obstacle)

    def _operands(
        self, values: Sequence[ir.Value | None], variable_of: Callable[[int], str]
    ) -> Operands:
        return tuple(
            [
                (variable_of(index), type_name(value.type) or "", self._lowered(value.type))
                if value is not None and value.name and _is_fp32(value)
                else None
                for index, value in enumerate(values)
            ]
        )

    def _control_flow(self, node: ir.Node) -> None:
        found = ties(node)
        op, signature = op_name(node), signature_of(node, self.opsets)
        entering = [tie for tie in found if tie.reads[0].owner is node]

        def add(group: list[Tie]) -> None:
            for tie in group:
                if not all(map(_is_fp32, tie.values())):
                    for read in tie.reads:
                        self._keep(read)
                    continue
                runs = signature is not None and all(
                    self.site_graph.target.runs(op, signature, {"V": self._lowered(value.type)})
                    for value in tie.values()
                )
                obstacle = None if runs and self.can_cast else self._no_kernel(op)
                inputs = tuple(read.value() for read in tie.reads)
                index = len(self.site_graph.sites)
                self._add(
                    Site(index, node, op, tie.reads, tie.defined, inputs, obstacle, tie.carried)
                )

        add(entering)
        for graph in subgraphs(node):
            self.graph(graph)
        add([tie for tie in found if tie.reads[0].owner is not node])
        tied = {read for tie in found for read in tie.reads}
        others = [Read(node, i) for i, value in enumerate(node.inputs) if value is not None]
        others += [Read(g, i) for g in subgraphs(node) for i in range(len(g.outputs))]
        for read in others:
            if read not in tied:
                self._keep(read)


def _lowering(
    target: Target, op: str, found: Signature, inputs: Operands, outputs: Operands
) -> tuple[bool, frozenset[str]]:
    """Whether the op's data is fp32, and the fewest type variables whose lowering has a kernel."""
    if op == "Cast":
        inputs = ()
    present = {item[0]: item for item in (*inputs, *outputs) if item is not None}
    data = inputs[1 if op == "Where" else 0 :] if op not in _FIRST_OPERAND_IS_NOT_DATA else ()
    main = {item[0] for item in (*data[:1], *outputs[:1]) if item is not None}
    if op == "SequenceInsert":
        main = set(present)
    if not main:
        return False, frozenset()
    rest = [variable for variable in present if variable not in main]
    choices = [set(c) for size in range(len(rest) + 1) for c in itertools.combinations(rest, size)]
    # Every operand of a matrix product is data; elsewhere the others are settings and statistics.
    for extra in reversed(choices) if op in ops.HEAVY else choices:
        lowered = main | extra
        types = {v: item[2] if v in lowered else item[1] for v, item in present.items()}
        if target.runs(op, found, types):
            return True, frozenset(lowered)
    return True, frozenset()
