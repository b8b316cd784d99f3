"""Pipelines as text: a list of names, or a TOML file with options."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from ampc.passes.manager import Call
from ampc.passes.registry import find_pass
from ampc.support.config import as_names, as_table, check_format, check_keys, read_toml
from ampc.support.errors import AmpcError
from ampc.support.files import PathLike
from ampc.support.settings import Settings

FORMAT = 1
_SETTINGS = ("dtype", "level", "target")


@dataclass(frozen=True)
class Pipeline:
    settings: Settings
    calls: Sequence[Call]
    plugins: Sequence[PathLike] = ()

    def to_toml(self) -> str:
        """Paths are made absolute, since where the text will be saved is not known."""
        head: dict[str, Any] = {"format": FORMAT, **asdict(self.settings)}
        if self.plugins:
            head["plugins"] = _located(list(self.plugins), Path.cwd())
        text = tomli_w.dumps(head)
        for call in self.calls:
            options = {key: item for key, item in call.options.items() if item is not None}
            table = {"name": call.name, **_with_paths(call.name, options, Path.cwd())}
            text += "\n[[passes]]\n" + "".join(f"{k} = {_inline(v)}\n" for k, v in table.items())
        return text


def checked_call(name: str, options: Mapping[str, Any]) -> Call:
    """A call under the pass's own spelling. Where a flag is due, "no" would count as true."""
    found = find_pass(name)
    check_keys(options, found.options, f"pass {found.name!r}")
    for key, item in options.items():
        if isinstance(found.options[key].default, bool) and not isinstance(item, bool):
            raise AmpcError(f"pass {found.name!r}: {key} must be true or false, not {item!r}")
    return Call(found.name, options)


def call_with(name: str, values: Mapping[str, Any]) -> Call:
    """A call that is given those of a command's ``values`` that are options of the pass."""
    options = find_pass(name).options
    return Call(name, {key: item for key, item in values.items() if key in options})


def parse_calls(items: Iterable[Any], where: str = "the pipeline") -> list[Call]:
    """Each item is a pass's name, or a table of its ``name`` and options."""
    calls = []
    for number, item in enumerate(items, 1):
        options = (
            {"name": item} if isinstance(item, str) else as_table(item, f"{where}, pass {number}")
        )
        if not isinstance(options.get("name"), str):
            raise AmpcError(f"{where}, pass {number} has no name")
        try:
            calls.append(checked_call(options.pop("name"), options))
        except AmpcError as error:
            raise AmpcError(f"{where}: {error}") from None
    return calls


def read_pipeline(
    path: PathLike, load_plugins: Callable[[list[str]], None], defaults: Settings
) -> Pipeline:
    """``load_plugins`` is called with the file's plugins, before its passes are looked up."""
    where, table, folder = f"pipeline {path}", read_toml(path, "pipeline"), Path(path).parent
    check_format(table, FORMAT, where)
    check_keys(table, ("format", *_SETTINGS, "plugins", "passes"), where)
    if not isinstance(table.get("passes"), list) or not table["passes"]:
        raise AmpcError(f"{where} lists no passes")
    plugins = _located(list(as_names(table.get("plugins"), f"{where}: plugins")), folder)
    load_plugins(plugins)
    calls = [
        Call(call.name, _with_paths(call.name, call.options, folder))
        for call in parse_calls(table["passes"], where)
    ]
    try:
        return Pipeline(
            replace(defaults, **{k: table[k] for k in _SETTINGS if k in table}), calls, plugins
        )
    except AmpcError as error:
        raise AmpcError(f"{where}: {error}") from None


def _with_paths(name: str, options: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    known = find_pass(name).options
    paths = [key for key, found in known.items() if found.names_files(options.get(key))]
    return {key: _located(item, folder) if key in paths else item for key, item in options.items()}


def _located(item: Any, folder: Path) -> Any:
    if isinstance(item, list | tuple):
        return [_located(part, folder) for part in item]
    return str(folder / item) if isinstance(item, str | os.PathLike) else item


def _inline(item: Any) -> str:
    if isinstance(item, Mapping):
        pairs = (f"{_inline(k)} = {_inline(v)}" for k, v in item.items() if v is not None)
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(item, list | tuple):
        return "[" + ", ".join(map(_inline, item)) + "]"
    try:
        return tomli_w.dumps({"key": item}).removeprefix("key = ").strip()
    except TypeError:
        raise AmpcError(f"a pipeline file cannot hold a {type(item).__name__}") from None
