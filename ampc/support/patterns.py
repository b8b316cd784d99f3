"""Globs over the names in a model."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Mapping

from ampc.support.errors import AmpcError, did_you_mean


def select(patterns: Iterable[str], names: Collection[str], setting: str, noun: str) -> set[str]:
    """The names that any pattern matches. A pattern that matches nothing is an error."""
    selected: set[str] = set()
    for pattern in patterns:
        matched = {name for name in names if fnmatch.fnmatchcase(name, pattern)}
        if pattern in names:  # names may hold brackets, which a glob reads as a class
            matched.add(pattern)
        if not matched:
            hint = did_you_mean(pattern.strip("*"), names)
            raise AmpcError(f"{setting} pattern {pattern!r} matches no {noun}{hint}")
        selected |= matched
    return selected


def select_aliased(
    patterns: Iterable[str], aliases: Mapping[str, Iterable[str]], setting: str, noun: str
) -> set[str]:
    """The keys of ``aliases`` that any pattern matches, by that name or by one of their others."""
    known = {label: None for name, others in aliases.items() for label in (*others, name)}
    matched = select(patterns, known, setting, noun)
    return {name for name, others in aliases.items() if not matched.isdisjoint((name, *others))}
