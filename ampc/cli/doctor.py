from __future__ import annotations

import platform
from dataclasses import asdict
from importlib import metadata
from typing import Annotated

import typer

import ampc
from ampc.cli import common
from ampc.support.errors import AmpcError

_PACKAGES = (
    "onnxruntime-ep-webgpu", "onnx", "onnx-ir", "onnx-graphsurgeon", "numpy", "scipy", "mpi4py",
)  # fmt: skip


def command(
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Hold the emulator to a device's kernels, op by op.")
    ] = False,
    device: Annotated[str, typer.Option(help="For --kernels: auto, cuda or webgpu.")] = "auto",
    as_json: common.AsJson = False,
) -> None:
    """Versions, providers, and what stands between this machine and a GPU."""
    if kernels:
        raise typer.Exit(_check_kernels(device, as_json))
    if device != "auto":
        raise AmpcError("--device says where to run --kernels, so give that too")
    _describe_machine(as_json)


def _describe_machine(as_json: bool) -> None:
    from ampc.report.terminal import say
    from ampc.runtime import providers
    from ampc.targets import find_target

    builds, cuda = providers.installed_builds(), providers.cuda_obstacle()
    versions = {"ampc": ampc.__version__, "python": platform.python_version(), **builds}
    versions |= {name: _version(name) for name in _PACKAGES}
    webgpu = providers.webgpu_obstacle()
    is_software = webgpu is None and not providers.webgpu_has_gpu()
    table, problems = find_target("cuda").kernels, []
    if len(builds) > 1:
        problems.append(
            "onnxruntime and onnxruntime-gpu overwrite each other; keep only the latter"
        )
    if builds and table and table.runtime_version not in builds.values():
        problems.append(f"ampc's CUDA kernel table is from ONNX Runtime {table.runtime_version}")
    if as_json:
        common.print_json(
            {
                "versions": versions,
                "providers": providers.available(),
                "cuda": {"available": cuda is None, "obstacle": cuda},
                "webgpu": {"available": not webgpu, "obstacle": webgpu, "software": is_software},
                "problems": problems,
            }
        )
        return
    lines = [*versions.items(), ("providers", ", ".join(providers.available()))]
    lines.append(("CUDA", f"not available: {cuda}" if cuda else "available"))
    lines += [("", "models run on the CPU, with 16-bit rounding emulated")] * bool(cuda)
    lines.append(("WebGPU", f"not available: {webgpu}" if webgpu else "available"))
    lines += [("", "on a software adapter, which only --device webgpu uses")] * is_software
    for name, text in (*lines, *(("problem", problem) for problem in problems)):
        say(f"{name:<23}{text}")


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def _check_kernels(word: str, as_json: bool) -> int:
    from ampc.report.terminal import say, show_table
    from ampc.runtime.kernel_check.compare import check_kernels, real_device

    device = real_device(word)
    with common.status_line() as progress:
        found = check_kernels(device, progress)
    wrong, ops = found.disagreements, {trial.op for trial in found.trials}
    if as_json:
        common.print_json(
            {
                "device": device.name,
                "software": device.is_software,
                "passed": not wrong,
                "disagreements": list(map(asdict, wrong)),
                "trials": [asdict(trial) | {"agrees": trial.agrees} for trial in found.trials],
                "not_probed": found.not_probed,
            }
        )
        return int(bool(wrong))
    if wrong:
        rows = [(t.op, t.form, t.dtype, t.stimulus, t.device, t.emulator) for t in wrong]
        show_table(("op", "form", "type", "inputs", "error on the device", "in the emulator"), rows)
    count = f"{len(wrong) or 'no'} disagreement{'s' * (len(wrong) > 1)}"
    say(f"{count} in {len(found.trials)} trials of {len(ops)} ops, on {device.title}")
    say(f"not probed: {', '.join(found.not_probed)}")
    return int(bool(wrong))
