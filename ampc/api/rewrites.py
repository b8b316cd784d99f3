"""Users' rewrites."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

import ampc.autodiff  # noqa: F401  (its decompositions have names too)
from ampc.graph.builder import Tensor
from ampc.graph.query import describe
from ampc.graph.schemas import onnx_schema, runtime_op_names
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Pattern, op_names, trace
from ampc.rewrite.rule import FUSE, REWRITES, Results, Rewrite
from ampc.support.errors import AmpcError, one_line

Function = TypeVar("Function", bound=Callable[..., Any])

_ANY_OPSET = 2**15


def rewrite_rule(
    name: str,
    pattern: Callable[..., Any],
    *,
    check: Callable[[Match], str | None] | None = None,
    opset: int = 1,
) -> Callable[[Function], Function]:
    """Register ``function(m)``, which builds what replaces a match of ``pattern(op, *variables)``.

    ``check(m)`` returns why to leave a match as it is, or None. ``opset`` is the oldest in which
    the replacement can be written. The ``fuse`` pass tries these ahead of its own rewrites.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise AmpcError(f'a rewrite needs a name, as in "my-rewrite", not {name!r}')
    if name in REWRITES and REWRITES[name].is_built_in:
        raise AmpcError(f"{name!r} is the name of a built-in rewrite; choose another")
    if type(opset) is not int or opset < 1:
        raise AmpcError(f"rewrite {name!r}: opset must be a positive integer, not {opset!r}")
    if check is not None and not callable(check):
        raise AmpcError(f"rewrite {name!r}: check must be a function, not {check!r}")
    outputs = _traced(name, pattern)

    def checked(m: Match) -> str | None:
        why = _guarded(check, m, "check") if check else None
        if m.built:
            raise _failure(m, 'its check built a node; read values as m["x"] there')
        if why is not None and not isinstance(why, str):
            raise _failure(m, f"its check gave {why!r}, where a reason or None was expected")
        return why

    def add(function: Function) -> Function:
        def replace(m: Match) -> Results:
            given = _guarded(function, m, "replacement")
            items = given if isinstance(given, list | tuple) else [given]
            if not all(item is None or isinstance(item, Tensor) for item in items):
                raise _failure(m, f"it gave {given!r}, which is not a tensor of m.b")
            return None if given is None else items

        REWRITES[name] = Rewrite(name, FUSE, outputs, replace, checked, opset, is_built_in=False)
        return function

    return add


def _traced(name: str, pattern: Callable[..., Any]) -> tuple[Pattern, ...]:
    try:
        outputs = trace(pattern)
    except Exception as error:
        raise AmpcError(f"the pattern of rewrite {name!r} failed: {_cause(error)}") from error
    if not outputs or any(output.roots() is None for output in outputs):
        raise AmpcError(f"the pattern of rewrite {name!r} must return the result of an op")
    for op in sorted({op for output in outputs for op in op_names(output)}):
        if "." not in op and not onnx_schema("", op, _ANY_OPSET) and op not in runtime_op_names():
            raise AmpcError(f"the pattern of rewrite {name!r} has the unknown op {op!r}")
    for variable in list(inspect.signature(pattern).parameters)[1:]:
        if hasattr(Match, variable) or variable in Match.__annotations__:
            raise AmpcError(f"a variable of rewrite {name!r} cannot be named {variable!r}")
    return outputs


def _guarded(function: Callable[[Match], Any], m: Match, part: str) -> Any:
    try:
        return function(m)
    except Exception as error:
        raise _failure(m, f"its {part} raised {_cause(error)}") from error


def _failure(m: Match, what: str) -> AmpcError:
    return AmpcError(f"rewrite {m.rewrite.name!r} failed on the {describe(m.root)}: {what}")


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(error)}"
