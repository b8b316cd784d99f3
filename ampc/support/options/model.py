"""How an option is declared and checked. An options model is a frozen dataclass of them."""

from __future__ import annotations

import dataclasses
import functools
import os
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ampc.support.errors import AmpcError

Reader = Callable[[Any, str], Any]
"""Given a value and the option's name, returns the value in its one spelling, or refuses it."""

_KINDS = {bool: "true or false", str: "a string", float: "a number", int: "a whole number"}


@dataclass(frozen=True)
class Option:
    default: Any
    help: str = ""
    kind: Any = Any
    """The field's annotation, with any bounds, which pydantic holds a value to."""
    must: str | None = None
    """Completes "NAME must be ..." where the annotation has bounds."""
    read: Reader | None = None
    """Takes the place of that check, for an option that has several spellings."""
    files: Literal["one", "several"] | None = None
    """It names files. In a TOML file, they are relative to that file."""
    file_suffix: str | None = None
    """It names one file if it ends so, and something else if not."""
    flag: str | None = None
    """Where it is not the option's name."""
    metavar: str | None = None
    panel: str | None = None
    """The flag's heading in ``--help``."""

    @property
    def plain_type(self) -> Any:
        """The annotation without None, bounds or the types of its items."""
        kind = self.kind
        while (origin := typing.get_origin(kind)) not in (None, tuple, dict):
            kind = typing.get_args(kind)[0]
        return origin or kind

    def names_files(self, value: Any) -> bool:
        suffix, is_text = self.file_suffix, isinstance(value, str)
        is_file = isinstance(value, os.PathLike) or (
            is_text and value.lower().endswith(suffix or ())
        )
        return bool(self.files or (suffix and is_file))

    def check(self, value: Any, name: str) -> Any:
        """The value as a pass gets it. None stands for the default."""
        if self.kind is Any and self.read is None:
            return value
        if value is None:
            return self.default
        if getattr(value, "shape", None) == ():  # a NumPy scalar
            value = value.item()
        if self.read is not None:
            return self.read(value, name)
        if type(value) is type(self.default) and (value == self.default or self.kind is bool):
            return value  # so that a plain run does not wait for pydantic to load
        from pydantic import ValidationError

        try:
            return _validator(self.kind)(value)
        except ValidationError:
            expected = self.must or _KINDS[self.plain_type]
            raise AmpcError(f"{name} must be {expected}, not {value!r}") from None


@functools.cache
def _validator(kind: Any) -> Callable[[Any], Any]:
    from pydantic import ConfigDict, TypeAdapter

    return TypeAdapter(kind, config=ConfigDict(strict=True, allow_inf_nan=False)).validate_python


def option(default: Any, help: str, **details: Any) -> Any:
    """A field of an options model. ``details`` are those of ``Option``."""
    metadata = {Option: Option(default, help, **details)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@functools.cache
def options_of(*models: type) -> Mapping[str, Option]:
    """The options of these models, by name. Models share an option by inheriting it."""
    found: dict[str, Option] = {}
    for model in models:
        hints = typing.get_type_hints(model, include_extras=True)
        for field in dataclasses.fields(model):
            found[field.name] = dataclasses.replace(field.metadata[Option], kind=hints[field.name])
    return found


def checked(values: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """Those of ``values`` that ``options`` has, each checked."""
    return {
        name: options[name].check(value, name) for name, value in values.items() if name in options
    }


def chosen(values: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """Likewise, less those that are left at their defaults."""

    def is_default(value: Any, default: Any) -> bool:
        return type(value) is type(default) and value == default

    found = checked(values, options).items()
    return {name: value for name, value in found if not is_default(value, options[name].default)}
