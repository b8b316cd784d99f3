"""Users' Python files."""

from __future__ import annotations

import os
import runpy
import traceback
from collections.abc import Callable
from typing import Any

from ampc.support.errors import AmpcError, did_you_mean, one_line
from ampc.support.files import PathLike, existing_file


def split_reference(text: str) -> tuple[str, str]:
    """The two parts of ``FILE.py:NAME``."""
    file, _, name = text.rpartition(":")
    return file, name


def run_script(path: PathLike, what: str) -> dict[str, Any]:
    """Run a file, and return what it defines. ``what`` names it in errors."""
    file = existing_file(path, what).resolve()
    try:
        return runpy.run_path(str(file), run_name=f"ampc_{what}_{file.stem}")
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {f.lineno}" for f in frames if f.filename == str(file)]
        failed = f"{what} {path} failed to load{''.join(lines[-1:])}"
        raise AmpcError(f"{failed}: {type(error).__name__}: {one_line(error)}") from error


def load_function(given: Any, what: str) -> Callable[..., Any]:
    """A function, or the one that ``FILE.py:NAME`` names."""
    found: Callable[..., Any] = given
    if not callable(given):
        file, name = split_reference(os.fspath(given))
        if not file or not name:
            raise AmpcError(f"a {what} is named as FILE.py:NAME, not as {given!r}")
        functions = {key: item for key, item in run_script(file, what).items() if callable(item)}
        if name not in functions:
            raise AmpcError(f"{file} has no function {name!r}{did_you_mean(name, functions)}")
        found = functions[name]
    return found
