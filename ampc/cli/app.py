"""Assembles the commands, and turns every failure into one message and an exit status."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Annotated, NoReturn

import typer

import ampc
from ampc.cli.common import print_json
from ampc.support.errors import AmpcError, AmpcWarning, one_line

COMMANDS = {
    "convert": "Lower a model to fp16 or bf16, and show that it is still right.",
    "compile": "Compile a model into a training step.",
    "train": "Train with a compiled step.",
    "check": "Compare any two models under true rounding.",
    "bench": "Time models or steps side by side on your GPU.",
    "explain": "Calls per op type and precision, and why nodes are fp32.",
    "run-passes": "Run a pipeline of your own.",
    "regress": "Hold a set of models to recorded baselines.",
    "doctor": "Versions, providers, and what stands between this machine and a GPU.",
}
"""Each is the ``command`` of the module of its name."""
BAD_INPUT, INTERNAL_ERROR, INTERRUPTED = 2, 3, 130

_TAKE_SEVERAL = ("--data", "--validate")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"ampc {ampc.__version__}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """An automatic mixed precision compiler for ONNX."""


def _build(arguments: Sequence[str]) -> typer.Typer:
    """Only a command that is named is imported, since reading all their flags slows every start."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name, summary in COMMANDS.items():
        add = app.command(name, short_help=summary)
        if name in arguments:
            add(importlib.import_module(f"ampc.cli.{name.replace('-', '_')}").command)
        else:
            add(lambda: None)
    return app


def _spread(arguments: Sequence[str]) -> list[str]:
    """``--data A B`` as ``--data A --data B``, so that a shell's glob can follow the flag."""
    spread: list[str] = []
    flag = None
    for word in arguments:
        if word.startswith("-"):
            flag = word if word in _TAKE_SEVERAL else None
        elif flag and spread[-1] != flag and not word.lower().endswith(".onnx"):
            spread.append(flag)
        spread.append(word)
    return spread


@contextlib.contextmanager
def _terminal_manners() -> Iterator[None]:
    """SIGTERM unwinds like Ctrl-C, warnings are one line, and any name can be printed."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", AmpcWarning)
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            yield
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, before)


def _tell(message: str) -> None:
    from ampc.report.terminal import say

    say(message, stderr=True)


def _fail(arguments: Sequence[str], message: str, status: int) -> int:
    _tell(f"error: {message}")
    if "--json" in arguments:
        print_json({"error": message})
    return status


def script() -> NoReturn:
    """The ``ampc`` program. Collecting and freeing a large graph takes a third of a conversion."""
    if sys.argv[1:2] == ["convert"]:
        gc.disable()
    status = main()
    gc.freeze()  # so that the interpreter does not collect on its way out
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Set AMPC_DEBUG=1 to see tracebacks."""
    arguments = _spread([str(word) for word in (sys.argv[1:] if argv is None else argv)])
    try:
        with _terminal_manners():
            _build(arguments)(arguments, prog_name="ampc")
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if os.environ.get("AMPC_DEBUG"):
            raise
        if isinstance(error, AmpcError):
            where = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
            return _fail(arguments, f"{error}{where * ('run-passes' in arguments)}", BAD_INPUT)
        if isinstance(error, OSError):
            return _fail(arguments, one_line(error), BAD_INPUT)
        cause = f"{type(error).__name__}: {one_line(error)}"
        return _fail(
            arguments, f"ampc itself failed ({cause}); AMPC_DEBUG=1 shows where", INTERNAL_ERROR
        )
    return 0
