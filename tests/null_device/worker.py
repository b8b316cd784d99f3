"""One long-lived process on the null device: a library path is fixed when a process starts."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from tests.null_device import plan
from tests.null_device.libraries import ROOT, environment

PathLike = str | os.PathLike[str]


class WorkerCrash(Exception):
    """The process on the null device died or hung. The next call starts another."""


class NullDevice:
    """Runs work on the null device. Raises ``Unavailable`` if this machine cannot build it."""

    def __init__(self, timeout: float = 300, *, gpus: int = 1, sm: int = 90) -> None:
        self.environment = environment(gpus, sm)
        """For subprocesses of one's own."""
        self.timeout = timeout
        self._worker: tuple[subprocess.Popen[bytes], Connection] | None = None

    def plan(self, model: PathLike, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Counts for one run after a warm-up, and after the provider's own fusions.

        A training step is also fed the state in the .safetensors file beside it.

        launches          kernel launches and device-to-device copies
        traffic_mb        what nodes read and write, each operand once; views and shapes are free
        casts             Cast nodes that run between float types
        cpu_float_ops     by op, nodes left on the CPU that touch a float tensor of over 16 elements
        low_heavy         the share of MatMul, Gemm and Conv output elements that are 16-bit
        upload_mb         what the run copies from the host, with all inputs already on the device
        peak_mb           the most device memory in use: inputs, weights, intermediates and outputs
        ops               by op, nodes that ran on the device

        The other keys are those of ``counting``: ``waits``, ``kernels``, copies and their bytes.
        """
        return self.call(plan.plan, Path(model), dict(feeds))

    def load_error(self, model: PathLike) -> str | None:
        """Why the CUDA provider refuses the model, if it does."""
        return self.call(plan.load_error, Path(model))

    def loads(self, model: PathLike) -> bool:
        """True, or an AssertionError that quotes the provider."""
        if (error := self.load_error(model)) is not None:
            raise AssertionError(f"{model} does not load on the CUDA provider: {error}")
        return True

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a module-level function there; its result, or its exception, comes back."""
        request = pickle.dumps((Path.cwd(), function, args, kwargs))
        process, pipe = self._worker = self._worker or self._start()
        try:
            pipe.send_bytes(request)
            if not pipe.poll(self.timeout):
                raise WorkerCrash(f"{function!r} ran for over {self.timeout} s")
            result, error = pipe.recv()
        except (EOFError, OSError):
            status = process.wait()
            self.close()
            raise WorkerCrash(f"{function!r} ended the worker with status {status}") from None
        except BaseException:  # a late answer must not be taken for the next call's
            self.close()
            raise
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        if self._worker is not None:
            process, pipe = self._worker
            self._worker = None
            pipe.close()
            process.kill()
            process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            program = (
                f"import sys; sys.path.insert(0, {str(ROOT)!r}); "
                f"from {__name__} import serve; serve({theirs.fileno()})"
            )
            command = [sys.executable, "-X", "faulthandler", "-c", program]
            process = subprocess.Popen(
                command, env=self.environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL
            )
        return process, ours


def serve(descriptor: int) -> None:
    pipe = Connection(descriptor)
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            folder, function, args, kwargs = pickle.loads(request)
            os.chdir(folder)
            answer = pickle.dumps((function(*args, **kwargs), None))
        except BaseException as error:  # pytest.fail and sys.exit are not Exceptions
            answer = pickle.dumps((None, _portable(error)))
        pipe.send_bytes(answer)


def _portable(error: BaseException) -> BaseException:
    trace = "".join(traceback.format_exception(error))
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"On the null device:\n{trace}")
    return copy
