"""Plans as JSON that people review, edit, and apply to a retrained model."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.edit import given_name
from ampc.graph.opset import RENAMED
from ampc.graph.query import describe, name_of
from ampc.graph.tensors import LOW_TYPES, dtype_name, finite_bounds, is_constant, largest
from ampc.precision.mask_fills import fills_a_mask
from ampc.precision.plan import Decision, Plan
from ampc.precision.sites import Site, SiteGraph, find_sites
from ampc.rewrite.attention.rewrites import unfused
from ampc.rewrite.journal import journal_of
from ampc.support.config import as_names, as_table, check_format, check_keys, read_json
from ampc.support.errors import AmpcError, did_you_mean
from ampc.support.files import PathLike
from ampc.support.options.model import chosen, options_of
from ampc.support.options.rewriting import KeepOpset, Normalize
from ampc.support.settings import Settings, choose_dtype
from ampc.targets import find_target

FORMAT = 1
_KEYS = ("format", "dtype", "level", "target", "low_io", "keep_opset", "nodes")
_NODE_KEYS = ("result", "node", "op", "precision", "planned", "cause", "detail")
_ONLY_IF_SET = ("fold_weights", "max_opset", "custom_ops")
_REWRITING = ("rescaled", "without_rewrites", "unfused")
_SHOWN = 3
_DROPPABLE = ops.REARRANGES | {"Cast"}  # a later release may find that they change nothing
_MOST_BITS = 24


def plan_text(plan: Plan, level: str, options: Mapping[str, Any]) -> str:
    """One node to a line, so that it reads and diffs well. ``options`` are those that were set."""
    keep_opset = bool(options.get("keep_opset"))
    site_graph, low = plan.site_graph, dtype_name(plan.site_graph.dtype)
    head = (FORMAT, low, level, site_graph.target.name, sorted(site_graph.low_io), keep_opset)
    rows = (
        (site.key, name_of(site.node), site.op, precision, precision, d.cause, d.detail)
        for site, d in zip(site_graph.sites, plan.decisions, strict=True)
        for precision in [low if d.low else "float32"]
    )
    settings = "".join(f'  "{k}": {json.dumps(v)},\n' for k, v in zip(_KEYS, head, strict=False))
    journal = journal_of(site_graph.model)
    done = (journal.shifts, sorted(journal.without), unfused(site_graph.model))
    optional = {name: item for name, item in zip(_REWRITING, done, strict=True) if item}
    optional |= {name: options[name] for name in _ONLY_IF_SET if name in options}
    for name, item in optional.items():
        settings += f'  "{name}": {json.dumps(item, ensure_ascii=False)},\n'
    lines = (
        json.dumps(dict(zip(_NODE_KEYS, row, strict=True)), ensure_ascii=False) for row in rows
    )
    return "{\n" + settings + '  "nodes": [\n    ' + ",\n    ".join(lines) + "\n  ]\n}\n"


@dataclass(frozen=True)
class PlanFile:
    """A plan that names its sites, so that it outlives the graph that it was made for."""

    title: str
    """What errors call it."""
    settings: Settings
    low_io: tuple[str, ...]
    options: dict[str, Any]
    """Those that shaped the graph that it was made for."""
    entries: dict[str, tuple[str, Decision]]
    """Each site's op and decision, by its key."""
    without_rewrites: tuple[str, ...] = ()
    rescaled: dict[str, int] = field(default_factory=dict)
    """As ``Journal.shifts``."""
    unfused: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: PathLike) -> PlanFile:
        where, table = f"plan {path}", read_json(path, "plan")
        check_format(table, FORMAT, where)
        check_keys(table, (*_KEYS, *_ONLY_IF_SET, *_REWRITING), where)
        if not isinstance(table.get("nodes"), list):
            raise AmpcError(f"{where} has no list of nodes")
        try:
            settings = Settings(**{k: table[k] for k in ("dtype", "level", "target") if k in table})
        except AmpcError as error:
            raise AmpcError(f"{where}: {error}") from None
        flags = {key: _flag(table, key, where) for key in ("keep_opset", "fold_weights")}
        try:
            options = chosen(table | flags, options_of(Normalize, KeepOpset))
        except AmpcError as error:
            raise AmpcError(f"{where}: {error}") from None
        entries: dict[str, tuple[str, Decision]] = {}
        for number, item in enumerate(table["nodes"], 1):
            key, entry = _entry(item, settings.dtype, f"{where}, node {number}")
            if entries.setdefault(key, entry) is not entry:
                raise AmpcError(f"{where} lists the result {key!r} twice")
        low_io = as_names(table.get("low_io"), f"{where}: low_io")
        without = as_names(table.get("without_rewrites"), f"{where}: without_rewrites")
        rescaled = as_table(table.get("rescaled", {}), f"{where}: rescaled")
        for name, bits in rescaled.items():
            if type(bits) is not int or not 0 < bits <= _MOST_BITS:
                wanted = f"a whole number from 1 to {_MOST_BITS}"
                raise AmpcError(f"{where}: rescaled[{name!r}] must be {wanted}, not {bits!r}")
        reasons = as_table(table.get("unfused", {}), f"{where}: unfused")
        softmaxes = {name: str(why) for name, why in reasons.items()}
        return cls(where, settings, low_io, options, entries, without, rescaled, softmaxes)

    @classmethod
    def of(cls, plan: Plan, settings: Settings, title: str) -> PlanFile:
        sites = zip(plan.site_graph.sites, plan.decisions, strict=True)
        entries = {site.key: (site.op, decision) for site, decision in sites}
        return cls(title, settings, tuple(plan.site_graph.low_io), {}, entries)

    def fitted(self, model: ir.Model) -> Plan:
        """The plan for this model, or an error that says where it does not fit."""
        return self._fitted(self._sites(model))

    def carried_over(self, model: ir.Model) -> Plan:
        """Likewise, for the same model after a change, in which 16-bit nodes may have gone.

        An fp32 node may not: it could have been merged into one that the plan lowers.
        """
        site_graph = self._sites(model)
        keys = {site.key for site in site_graph.sites}
        entries = {
            key: (op, decision)
            for key, (op, decision) in self.entries.items()
            if key in keys or not (decision.low or decision.cause == "cast")
        }
        return replace(self, entries=entries)._fitted(site_graph)

    def _sites(self, model: ir.Model) -> SiteGraph:
        dtype, target = LOW_TYPES[self.settings.dtype], find_target(self.settings.target)
        return find_sites(model, dtype, target, self.low_io)

    def _fitted(self, site_graph: SiteGraph) -> Plan:
        decisions = {site: self._decision(site) for site in site_graph.sites}
        if faults := list(self._misfits(site_graph, decisions)):
            more = f"; and {len(faults) - _SHOWN} more" if len(faults) > _SHOWN else ""
            raise AmpcError(f"{self.title} does not fit: {'; '.join(faults[:_SHOWN])}{more}")
        return Plan(site_graph, [found for found in decisions.values() if found], "file")

    def _decision(self, site: Site) -> Decision | None:
        """A node that a rewrite has made since the plan is low if all that it stands for were."""
        op, decision = self.entries.get(site.key, (None, None))
        if op is not None and site.op in (op, RENAMED.get(op)):
            return decision
        former = (self.entries.get(name) for name in _former_results(site))
        found = [entry[1] for entry in former if entry and entry[0] not in ("Cast", "Identity")]
        if found and (site.obstacle or marks.KEEP_FP32 in site.node.meta):
            return Decision(
                False, *(site.obstacle or ("training", site.node.meta[marks.KEEP_FP32]))
            )
        return min(found, key=lambda decision: decision.low, default=None)

    def _misfits(
        self, site_graph: SiteGraph, decisions: dict[Site, Decision | None]
    ) -> Iterator[str]:
        keys = {site.key for site in site_graph.sites}
        for site in decisions:
            if self.entries.get(site.key, (None,))[0] != site.op:
                keys.update(_former_results(site))
        for site, decision in decisions.items():
            op = self.entries.get(site.key, (None, None))[0]
            if decision is None and op is None:
                yield f"it has no entry for {site.key!r}, the result of the {describe(site.node)}"
            elif decision is None:
                yield f"it expects {op} where the model has the {describe(site.node)}"
            elif decision.low and site.obstacle:
                yield f"it lowers the {describe(site.node)}, but {site.obstacle[1]}"
            elif decision.low:
                for value in filter(is_constant, (read.value() for read in site.reads)):
                    peak = max(map(abs, finite_bounds(value)))
                    if peak > largest(site_graph.dtype) and not fills_a_mask(site.node, value):
                        yield f"it lowers {value.name!r}, which holds {peak:.3g} and would overflow"
        given = set(site_graph.model.meta.get(marks.GIVEN_TENSORS, ()))
        keys.update(k for k, (op, _) in self.entries.items() if op in _DROPPABLE and k in given)
        for number, key in enumerate(key for key in self.entries if key not in keys):
            hint = did_you_mean(key, keys - self.entries.keys()) if number < _SHOWN else ""
            yield f"the model has no result {key!r}{hint}"
        ends = {
            value.name
            for value in (*site_graph.model.graph.inputs, *site_graph.model.graph.outputs)
        }
        yield from (f"the model has no input or output {n!r}" for n in self.low_io if n not in ends)
        for sites, is_fixed in site_graph.sequence_ties():
            kinds = {found.low for site in sites if (found := decisions[site])}
            if len(kinds | ({False} if is_fixed else set())) > 1:
                yield f"the sequence at the {describe(sites[0].node)} would have two types"


def _former_results(site: Site) -> list[str]:
    origins = site.node.meta.get(marks.ORIGINS, ())
    return [given_name(value) for origin in origins for value in origin.outputs]


def _flag(table: dict[str, Any], key: str, where: str) -> bool:
    if not isinstance(found := table.get(key, False), bool):
        raise AmpcError(f"{where}: {key} must be true or false, not {found!r}")
    return found


def _entry(item: Any, dtype: str, where: str) -> tuple[str, tuple[str, Decision]]:
    table = as_table(item, where)
    check_keys(table, _NODE_KEYS, where)
    for key in ("result", "op", "precision"):
        if not isinstance(table.get(key), str):
            raise AmpcError(f"{where} needs a string for {key!r}")
    try:
        precision = choose_dtype(table["precision"], or_float32=True)
        planned = choose_dtype(table.get("planned", precision), or_float32=True)
    except AmpcError as error:
        raise AmpcError(f"{where}: {error}") from None
    if precision not in (dtype, "float32"):
        raise AmpcError(f"{where} asks for {precision} in a {dtype} plan")
    reason = table if precision == planned else {}  # an edit outdates the reason that was saved
    cause, detail = reason.get("cause", "user"), reason.get("detail", "the plan file says so")
    decision = Decision(precision == dtype, str(cause), str(detail))
    return table["result"], (table["op"], decision)
