"""TOML and JSON files as people save them, and checks on the tables inside."""

from __future__ import annotations

import codecs
import json
import tomllib
from collections.abc import Collection, Mapping
from typing import Any

from ampc.support.errors import AmpcError, did_you_mean
from ampc.support.files import PathLike, existing_file


def read_text(path: PathLike, what: str) -> str:
    """UTF-8 or UTF-16 text, without its byte-order mark and with plain line ends."""
    raw = existing_file(path, what).read_bytes()
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise AmpcError(
            f"{what} {path} is not UTF-8 text (line {line}); save it as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: PathLike, what: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, what))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise AmpcError(f"{what} {path} is not valid TOML: {error}") from None


def read_json(path: PathLike, what: str) -> dict[str, Any]:
    return parse_json(read_text(path, what), f"{what} {path}")


def parse_json(text: str, where: str) -> dict[str, Any]:
    try:
        return as_table(json.loads(text), where)
    except (json.JSONDecodeError, RecursionError) as error:
        raise AmpcError(f"{where} is not valid JSON: {error}") from None


def as_table(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise AmpcError(f"{where} must be a table of keys and values, not {type(value).__name__}")
    return dict(value)


def as_names(value: Any, where: str) -> tuple[str, ...]:
    """One string, or several, as a tuple."""
    if value is None:
        return ()
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise AmpcError(f"{where} must be a list of strings, not {value!r}")
    return tuple(sorted(names) if isinstance(names, set | frozenset) else names)


def check_keys(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise AmpcError(f"{where}: unknown key {key!r}{did_you_mean(str(key), known)}")


def check_format(table: Mapping[str, Any], newest: int, where: str) -> None:
    """Refuse a stored format that this release cannot read. No ``format`` key means 1."""
    version = table.get("format", 1)
    if isinstance(version, bool) or not isinstance(version, int) or version < 1:
        raise AmpcError(f"{where}: format must be a whole number from 1, not {version!r}")
    if version > newest:
        raise AmpcError(
            f"{where} is in format {version}, newer than this ampc reads ({newest}); upgrade ampc"
        )
