"""What the sections share: the peers' environment, the corpus, and measured, cached conversions."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.results import FAILED
from tests.null_device import NullDevice

ROOT = Path(__file__).parent.parent
REQUIREMENTS = ROOT / "benchmarks" / "requirements.txt"
AMPC = shutil.which("ampc", path=Path(sys.executable).parent) or "ampc"
PEERS = {"ort": "ORT", "occ": "OCC", "modelopt": "MO"}
FLAGS = {
    "data": ["--data", "{feeds}"],
    "probe": [],
    "no-probe": ["--no-probe"],
    "bf16": ["--dtype", "bfloat16", "--data", "{feeds}"],
    "webgpu": ["--target", "webgpu", "--data", "{feeds}"],
    "standard": ["--standard-ops", "--data", "{feeds}"],
    "tensorrt": ["--target", "tensorrt", "--data", "{feeds}"],
    "tensorrt-bf16": ["--target", "tensorrt", "--dtype", "bfloat16", "--data", "{feeds}"],
}
"""The ways in which ampc converts."""
NOT_ON_THE_NULL_DEVICE = {"piper"}  # its shapes depend on computed values
COUNTS = {
    "launches": ("Launches (a count)", ".0f"),
    "traffic_mb": ("Traffic, MB (a count)", ".0f"),
    "upload_mb": ("Uploads, MB (a count)", ".2f"),
    "peak_mb": ("Peak memory, MB (a count)", ".0f"),
}
"""What the null device counts, with each one's title and format."""
TURNS = 5  # on a shared machine, single runs can differ by half

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Run:
    """A whole process. Its figures are FAILED if it did not succeed."""

    status: int
    cpu_s: float
    peak_mb: float
    stdout: str = ""

    def figure(self, key: str) -> Any:
        """From the JSON on the last line that it printed."""
        return FAILED if self.status else json.loads(self.stdout.splitlines()[-1])[key]


@dataclass(frozen=True)
class Conversion:
    path: Path | None
    run: Run


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}"
    )


def _median(runs: Sequence[Run], time: Callable[[Run], float]) -> Run:
    """One that failed stands for them all."""
    failed = [run for run in runs if run.status]
    return failed[0] if failed else sorted(runs, key=time)[len(runs) // 2]


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


class Bench:
    def __init__(
        self, work: Path, corpus_folder: Path, peers: Path, names: Sequence[str], reuse_peers: bool
    ) -> None:
        self.work = work
        self.names = list(names)
        self.reuse_peers = reuse_peers
        self.options = ["--work", work, "--corpus", corpus_folder, "--peers", peers]
        """For a benchmark that runs as a program of its own."""
        self._corpus = corpus_folder
        self._peers = peers
        self._made_now: set[Path] = set()
        self._sources = {
            "ampc": _digest(p for p in (ROOT / "ampc").rglob("*") if p.suffix in (".py", ".json")),
            "peer": _digest([REQUIREMENTS, ROOT / "benchmarks" / "peers.py"]),
        }

    @functools.cached_property
    def peer_python(self) -> Path:
        python, stamp = self._peers / "bin" / "python", self._peers / ".installed"
        if not stamp.exists() or stamp.read_text() != REQUIREMENTS.read_text():
            say(f"installing the peers in {self._peers}")
            if not python.exists():
                subprocess.run([sys.executable, "-m", "venv", self._peers], check=True)
            subprocess.run([python, "-m", "pip", "install", "-qr", REQUIREMENTS], check=True)
            shutil.copyfile(REQUIREMENTS, stamp)
        return python

    @functools.cached_property
    def null_device(self) -> NullDevice:
        return NullDevice()

    def close(self) -> None:
        if "null_device" in vars(self):
            self.null_device.close()

    def folder(self, name: str) -> Path:
        path = self.work / "models" / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def entry(self, name: str, file: str = "model.onnx") -> Path:
        """A file of a corpus model, which is built if need be."""
        if not (self._corpus / name / file).exists():
            command = [self.peer_python, "-m", "models.corpus", self._corpus, name]
            subprocess.run(command, check=True, cwd=ROOT, stdout=sys.stderr)
        return self._corpus / name / file

    def feeds(self, name: str, file: str = "feeds.npz") -> dict[str, np.ndarray]:
        with np.load(self.entry(name, file)) as arrays:
            return dict(arrays)

    def run(self, command: Command, expected: Collection[int] = (0,)) -> Run:
        say(f"  {' '.join(Path(word).name for word in command)}")
        report = self.work / f"cost-{os.getpid()}.json"
        measure = [sys.executable, "-S", ROOT / "benchmarks" / "measure.py", report]
        done = subprocess.run([*measure, *command], cwd=ROOT, capture_output=True, text=True)
        cost = {"status": done.returncode} if done.returncode else json.loads(report.read_text())
        report.unlink(missing_ok=True)
        if cost["status"] not in expected:
            say(f"    exit status {cost['status']}: {done.stderr.strip()[-400:]}")
            return Run(cost["status"], FAILED, FAILED)
        return Run(**cost, stdout=done.stdout)

    def in_turns(self, commands: Sequence[Command], time: Callable[[Run], float]) -> list[Run]:
        """Each command's median run. They alternate, so that a slow spell falls on all alike."""
        turns = [[self.run(command) for command in commands] for _ in range(TURNS)]
        return [_median(runs, time) for runs in zip(*turns, strict=True)]

    def peer(self, module: str, *arguments: str | Path) -> Command:
        return [self.peer_python, "-m", f"benchmarks.{module}", *arguments]

    def converted(self, name: str, way: str, *, timed: bool = False) -> Conversion:
        """A corpus model, converted by a peer or in one of ampc's ways.

        An earlier run's output stands while its converter is unchanged, unless it is to be timed.
        """
        source, feeds = self.entry(name), self.entry(name, "feeds.npz")
        out = self.folder(name) / f"{way}.onnx"
        record, is_peer = out.with_suffix(".json"), way not in FLAGS
        key = [self._sources["peer" if is_peer else "ampc"], source.stat().st_mtime_ns]
        saved = json.loads(record.read_text()) if record.exists() else {}
        may_reuse = not timed or (is_peer and self.reuse_peers)
        is_current = saved.get("key") == key and out.exists() and may_reuse
        if not is_current and out not in self._made_now:
            say(name)
            out.unlink(missing_ok=True)
            if is_peer:
                run = self.run(self.peer("peers", way, source, out, feeds))
            else:
                flags = [flag.format(feeds=feeds) for flag in FLAGS[way]]
                run = self.run(
                    [AMPC, "convert", source, "-o", out, "--device", "cpu", "--json", *flags]
                )
            saved = {"key": key, "run": asdict(run)}
            record.write_text(json.dumps(saved))
            self._made_now.add(out)
        run = Run(**saved["run"])
        return Conversion(None if run.status else out, run)

    def plan(self, model: Path | None, feeds: dict[str, np.ndarray]) -> dict[str, float]:
        """Null-device counts, which are FAILED for a model that is missing or does not run."""
        counts = dict.fromkeys((*COUNTS, "cpu_float_nodes"), FAILED)
        if model is not None:
            try:
                plan = self.null_device.plan(model, feeds)
                counts = plan | {"cpu_float_nodes": sum(plan["cpu_float_ops"].values())}
            except Exception as error:  # ONNX Runtime's exceptions share no base class
                say(f"  {model} does not run on the null device: {str(error)[:300]}")
        return counts

    def compiled(self, model: Path, out: Path, *flags: str) -> Path | None:
        return None if self.run([AMPC, "compile", model, "-o", out, *flags]).status else out
