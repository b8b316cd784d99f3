"""Users' passes and rules, from their own code, from files, or from installed packages."""

from __future__ import annotations

import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir

from ampc.graph.io.surgeon import edit_with_graphsurgeon
from ampc.graph.normalize import normalize
from ampc.graph.query import values
from ampc.graph.shapes.declared import forget_proofs
from ampc.passes.context import Context
from ampc.passes.registry import BUILT_IN, Pass, add_pass, summary_of
from ampc.precision.rules import Findings, RuleContext, rule
from ampc.precision.rules.added import BUILT_IN_RULES
from ampc.support.errors import AmpcError, one_line
from ampc.support.files import PathLike, existing_file
from ampc.support.options.model import Option
from ampc.support.scripts import run_script

ENTRY_POINTS = "ampc.plugins"

Function = TypeVar("Function", bound=Callable[..., Any])

_loaded: dict[Path, bytes] = {}


def ir_pass(name: str) -> Callable[[Function], Function]:
    """Register ``function(model: onnx_ir.Model, **options)``, which changes the model in place.

    It may return a new model instead. Afterwards the model is sorted, typed and verified.
    """

    def edit(function: Function, context: Context, options: Mapping[str, Any]) -> None:
        forget_proofs(context.model)
        for value in values(context.model.graph):  # shared, where `value.dtype = ...` would write
            value.type = copy.deepcopy(value.type)
        returned = function(context.model, **options)
        made = returned.model if isinstance(returned, ir.passes.PassResult) else returned
        if isinstance(made, ir.Model) and made is not context.model:
            made.meta.update(context.model.meta)
            context.model = made

    return functools.partial(_register_pass, _pass_name(name), edit)


def graphsurgeon_pass(name: str) -> Callable[[Function], Function]:
    """Register ``function(graph: gs.Graph, **options)``, which changes the graph in place.

    What GraphSurgeon drops is put back on whatever keeps its name; the rest is warned of.
    """

    def edit(function: Function, context: Context, options: Mapping[str, Any]) -> None:
        change = functools.partial(function, **options)
        context.model, lost = edit_with_graphsurgeon(context.model, change)
        for what in lost:
            context.warn(f"pass {name!r} lost {what}")

    return functools.partial(_register_pass, _pass_name(name), edit)


def _pass_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise AmpcError(f'a pass needs a name, as in @ampc.ir_pass("my-pass"), not {name!r}')
    if name.lower().replace("_", "-") in (*BUILT_IN, "all"):
        raise AmpcError(f"{name!r} is the name of a built-in pass; choose another")
    return name


def _register_pass(
    name: str, edit: Callable[[Function, Context, Mapping[str, Any]], None], function: Function
) -> Function:
    def run(context: Context, options: Mapping[str, Any]) -> bool:
        edit(function, context, options)
        normalize(context.model)
        return True  # it may have written into a weight, which nothing would show

    keywords = list(inspect.signature(function).parameters.values())[1:]
    options = {keyword.name: Option(keyword.default) for keyword in keywords}
    add_pass(Pass(name, summary_of(function), run, options))
    return function


def safety_rule(name: str) -> Callable[[Function], Function]:
    """Register ``function(node: onnx_ir.Node)``, which returns why to keep it in fp32, or None.

    It may also take ``dtype``, the 16-bit type, and ``peaks``, the largest magnitude that
    calibration saw in each tensor, by name.
    """
    if not isinstance(name, str) or not name or name in BUILT_IN_RULES:
        raise AmpcError(f"a safety rule needs a name that no built-in rule has, not {name!r}")

    def add(function: Function) -> Function:
        wanted = inspect.signature(function).parameters

        @rule(name)
        def apply(context: RuleContext) -> Findings:
            offered = {
                "dtype": context.site_graph.dtype,
                "peaks": context.ranges.peaks if context.ranges else {},
            }
            extras = {key: item for key, item in offered.items() if key in wanted}
            for node in context.site_graph.of_node:
                if why := _guarded(function, node, extras, name):
                    yield node, str(why)

        return function

    return add


def _guarded(function: Callable[..., Any], node: ir.Node, extras: dict[str, Any], name: str) -> Any:
    try:
        return function(node, **extras)
    except Exception as error:
        raise AmpcError(f"safety rule {name!r} failed on {node.name!r}: {_cause(error)}") from error


def load_plugins(paths: Iterable[PathLike] | None = None) -> None:
    """Import the installed packages' plugins, and run each of these Python files once."""
    _load_entry_points()
    for path in paths or ():
        file = existing_file(path, "plugin").resolve()
        source = file.read_bytes()
        if _loaded.get(file) != source:
            run_script(path, "plugin")
            _loaded[file] = source


@functools.cache
def _load_entry_points() -> None:
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            raise AmpcError(f"plugin {entry.value} failed to load: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(error)}"
