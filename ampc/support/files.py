"""Reading paths that users name, and writing outputs whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from ampc.support.errors import AmpcError

PathLike = str | os.PathLike[str]


def existing_file(path: PathLike, what: str) -> Path:
    """``path``, once it is known to be a readable file with something in it."""
    file = Path(path)
    try:
        if file.is_dir():
            raise AmpcError(f"{what} {file} is a folder, not a file")
        if not file.is_file():
            problem = "is not a regular file" if file.exists() else "does not exist"
            raise AmpcError(f"{what} {file} {problem}")
        with file.open("rb") as stream:
            if not stream.read(1):
                raise AmpcError(f"{what} {file} is empty")
    except OSError as error:
        raise AmpcError(f"cannot read {what} {file}: {error.strerror}") from None
    return file


def check_outputs(outputs: Iterable[PathLike], inputs: Iterable[PathLike] = ()) -> None:
    """Refuse outputs that are folders, that coincide, or that would replace an input."""
    sources = [Path(source) for source in inputs if Path(source).exists()]
    seen = set()
    for output in map(Path, outputs):
        if output.resolve() in seen:
            raise AmpcError(f"two outputs would both be written to {output}")
        seen.add(output.resolve())
        if output.exists() and not output.is_file():
            raise AmpcError(f"output {output} is a folder or a device, not a file")
        if output.exists() and any(output.samefile(source) for source in sources):
            raise AmpcError(f"refusing to write over the input {output}; choose another output")


@contextlib.contextmanager
def writing(*paths: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[list[BinaryIO]]:
    """Streams whose contents appear under ``paths``, in that order, only if the block succeeds."""
    check_outputs(paths, inputs)
    drafts: list[_Draft] = []
    try:
        for path in paths:
            drafts.append(_Draft(Path(path).resolve()))
        yield [draft.stream for draft in drafts]
        for draft in drafts:
            draft.finish()
        with signals_deferred():
            for draft in drafts:
                draft.temporary.replace(draft.target)
    except OSError as error:
        raise AmpcError(f"cannot write {paths[-1]}: {error.strerror or error}") from None
    finally:
        for draft in drafts:
            draft.discard()


def write_text(path: PathLike, text: str, inputs: Iterable[PathLike] = ()) -> None:
    with writing(path, inputs=inputs) as (stream,):
        stream.write(text.encode("utf-8", "backslashreplace"))


@contextlib.contextmanager
def signals_deferred() -> Iterator[list[int]]:
    """Hold Ctrl-C and SIGTERM until the block ends. Yields the list of those that came."""
    caught: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield caught
        return
    stops = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(stop, lambda number, _: caught.append(number)) for stop in stops]
    try:
        yield caught
    finally:
        for stop, handler in zip(stops, before, strict=True):
            signal.signal(stop, handler)
    if caught:
        signal.raise_signal(caught[0])


class _Draft:
    """A file being written. Where the system allows it has no name, so a kill leaves nothing."""

    def __init__(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self.target = target
        self.temporary = target.with_name(f".ampc-{secrets.token_hex(6)}.tmp")
        self.stream: BinaryIO
        try:
            self.stream = os.fdopen(os.open(target.parent, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
        except (AttributeError, OSError):
            self.stream = self.temporary.open("w+b")

    def finish(self) -> None:
        self.stream.flush()
        os.fsync(self.stream.fileno())
        if not self.temporary.exists():
            descriptor = self.stream.fileno()
            try:  # src_dir_fd is ignored, but makes Python call linkat, which follows the link
                os.link(f"/proc/self/fd/{descriptor}", self.temporary, src_dir_fd=descriptor)
            except OSError:
                self.stream.seek(0)
                with self.temporary.open("wb") as named:
                    shutil.copyfileobj(self.stream, named)
        self.stream.close()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.stream.close()
        self.temporary.unlink(missing_ok=True)
