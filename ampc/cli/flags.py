"""Flags that are made from the options of passes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from ampc.support.errors import AmpcError
from ampc.support.options.model import Option

Command = TypeVar("Command", bound=Callable[..., None])

_OP_TYPES = ("low", "fp32", "gray")


def with_flags(*offered: Mapping[str, Option]) -> Callable[[Command], Command]:
    """Give a command a flag for each option. Its ``**options`` get None for those not given."""

    def add(command: Command) -> Command:
        signature = inspect.signature(command, eval_str=True)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        made = [_parameter(*pair) for options in offered for pair in options.items()]
        vars(command)["__signature__"] = signature.replace(parameters=[*own, *made])
        command.__annotations__ = {p.name: p.annotation for p in (*own, *made)}
        return command

    return add


def _parameter(name: str, option: Option) -> inspect.Parameter:
    kind: Any = option.plain_type
    if option.files:
        kind = Path if option.files == "one" else list[Path]
    elif kind in (tuple, dict):
        kind = list[str]
    flag = typer.Option(
        *filter(None, [option.flag]),
        help=_help(option),
        metavar=option.metavar,
        show_default=False,
        rich_help_panel=option.panel,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag]
    )


def _help(option: Option) -> str:
    default = option.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif isinstance(default, float | int):
        default = f"{default:g}"
    return f"{option.help[:-1]} ({default})." if isinstance(default, str) else option.help


def given(flags: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """The values of those of ``options`` that were given, as their keywords take them."""
    found = {name: flags[name] for name in options if flags.get(name) not in (None, [])}
    for name, words in found.items():
        if options[name].plain_type is dict:
            flag = options[name].flag or name.replace("_", "-")
            found[name] = _pairs(words, flag.removeprefix("--"), options[name].metavar)
        elif name in _OP_TYPES:  # no op's name has a comma, so it can separate them
            found[name] = [op.strip() for word in words for op in word.split(",") if op.strip()]
    return found


def _pairs(words: Sequence[str], flag: str, form: str | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        left, _, right = word.partition("=")
        if not left or not right:
            raise AmpcError(f"--{flag} takes two parts joined by '=', as in {form}, not {word!r}")
        if pairs.setdefault(left, right) != right:
            raise AmpcError(f"--{flag} names {left!r} twice")
    return pairs
