from __future__ import annotations

import platform
from importlib import metadata

import ampc
from ampc.cli import common

_PACKAGES = ("onnx", "onnx-ir", "onnx-graphsurgeon", "numpy", "scipy", "mpi4py")


def command(as_json: common.AsJson = False) -> None:
    """Versions, providers, and what stands between this machine and CUDA."""
    from ampc.report.terminal import say
    from ampc.runtime import providers
    from ampc.targets import find_target

    builds, obstacle = providers.installed_builds(), providers.cuda_obstacle()
    versions = {"ampc": ampc.__version__, "python": platform.python_version(), **builds}
    versions |= {name: _version(name) for name in _PACKAGES}
    table = find_target("cuda").kernels
    table_version = table and table.runtime_version
    problems = []
    if len(builds) > 1:
        problems.append(
            "onnxruntime and onnxruntime-gpu overwrite each other; keep only the latter"
        )
    if builds and table_version not in builds.values():
        problems.append(f"ampc's CUDA kernel table is from ONNX Runtime {table_version}")
    if as_json:
        cuda = {"available": obstacle is None, "obstacle": obstacle}
        common.print_json(
            {
                "versions": versions,
                "providers": providers.available(),
                "cuda": cuda,
                "problems": problems,
            }
        )
        return
    for name, version in versions.items():
        say(f"{name:<18}{version}")
    say(f"{'providers':<18}{', '.join(providers.available())}")
    say(f"{'CUDA':<18}{f'not available: {obstacle}' if obstacle else 'available'}")
    if obstacle:
        say(f"{'':<18}models run on the CPU, with 16-bit rounding emulated")
    for problem in problems:
        say(f"{'problem':<18}{problem}")


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"
