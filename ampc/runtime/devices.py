"""Where a model runs: on a GPU provider, or on the CPU in the likeness of a target."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from ampc.runtime import providers
from ampc.support.errors import AmpcError
from ampc.support.settings import DEVICES, choose
from ampc.targets import Target, find_target

TITLES = {"cpu": "the CPU", "cuda": "CUDA", "webgpu": "WebGPU"}


@dataclass(frozen=True)
class Device:
    name: str
    target: Target
    """Whose 16-bit arithmetic it has: its own, or on the CPU the one that is emulated."""
    is_software: bool = False
    """A WebGPU adapter that is no GPU. Its numbers are real, and its times mean nothing."""
    index: int = 0
    """Which GPU."""
    threads: int = 0
    """0 leaves the choice to ONNX Runtime."""
    reuses_memory: bool = True
    """If not, the CPU frees each tensor at once: runs are slower, and their peak is lower."""
    is_pooled: bool = False
    """Whether sessions take turns with one pool of working memory, as a Trainer's do."""
    captures: bool = False
    """Whether a session records its runs as CUDA Graphs, and replays them."""

    @property
    def emulates(self) -> bool:
        return self.name == "cpu"

    @property
    def title(self) -> str:
        return TITLES[self.name] + " (a software adapter, not a GPU)" * self.is_software

    @property
    def method(self) -> str:
        """How a 16-bit result was got, for reports."""
        return "16-bit rounding emulated on the CPU" if self.emulates else f"run on {self.title}"

    def for_reference(self) -> Device:
        """Where fp32 results are taken from. WebGPU has faults of its own in fp32."""
        return replace(self, name="cpu", is_software=False) if self.name == "webgpu" else self


def emulating(target: str = "cuda") -> Device:
    return Device("cpu", find_target(target))


def resolve_device(
    word: str,
    target: str,
    dtype: str = "float16",
    local_rank: int = 0,
    local_size: int = 1,
    stand_in: str = "cpu",
) -> Device:
    """``auto`` is the target's own device if that is a real GPU. A named one never falls back.

    For a target with no device it tries ``stand_in``. The ranks on one machine take its GPUs in
    turn, and share its cores.
    """
    chosen = choose("device", word, DEVICES, {"gpu": "cuda"})
    name = (find_target(target).device or stand_in) if chosen == "auto" else chosen
    threads = max((os.cpu_count() or 1) // local_size, 1) if local_size > 1 else 0
    emulation = replace(emulating(target), threads=threads)
    if name == "cpu":
        return emulation
    is_software = name == "webgpu" and not providers.webgpu_has_gpu()
    if is_software and chosen == "auto":
        return emulation
    if dtype not in find_target(name).low_types:
        raise AmpcError(f"{TITLES[name]} has no {dtype}; use float16, or another device")
    index = local_rank % providers.cuda_gpu_count() if name == "cuda" and local_rank else 0
    obstacle = providers.cuda_obstacle(index) if name == "cuda" else providers.webgpu_obstacle()
    if obstacle is None:
        return Device(name, find_target(name), is_software, index, threads)
    if chosen == "auto":
        return emulation
    raise AmpcError(f"{TITLES[name]} is not available: {obstacle}")
