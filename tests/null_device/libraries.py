"""Builds the stand-ins for the CUDA libraries, from the symbols that the provider imports."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
BODIES = Path(__file__).with_name("stand_ins.c")
CUDA_MAJOR = 13
LAUNCH = re.compile(
    r"cudaMemsetAsync|cublas([SDH]ge|Gemm|LtMatmul$)"
    r"|cudnn(BackendExecute|ReduceTensor|AddTensor|\w*(Forward|Backward)(Inference|Training)?)$"
)


class Unavailable(Exception):
    """This machine lacks something that the null device needs."""


def environment(gpus: int = 1, sm: int = 90) -> dict[str, str]:
    """This process's environment, changed so that a child's CUDA provider finds the stand-ins.

    It sees ``gpus`` devices of the compute capability ``sm``: 80 for an A100, 90 for an H100.
    """
    folder = build()
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    # Preloading makes them win over real libraries that a program opens by their full path.
    preload = [*sorted(path.name for path in folder.glob("lib*")), os.environ.get("LD_PRELOAD", "")]
    return os.environ | {
        "LD_LIBRARY_PATH": search,
        "LD_PRELOAD": " ".join(preload).strip(),
        "NULL_DEVICE_GPUS": str(gpus),
        "NULL_DEVICE_SM": str(sm),
    }


@functools.cache
def has_real_gpu() -> bool:
    """Whether the CUDA provider starts here, and not on the stand-ins."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    if hasattr(driver, "null_launches"):
        return False
    from ampc.runtime.devices import resolve_device

    return resolve_device("auto", "cuda").name == "cuda"


def build(cache: Path = ROOT / "build" / "null_device") -> Path:
    """The folder of stand-ins for the installed provider, built if ``cache`` lacks it."""
    provider = _provider("cuda")
    status = provider.stat()
    recipe = BODIES.read_bytes() + Path(__file__).read_bytes()
    key = hashlib.sha256(recipe + f"{status.st_size} {status.st_mtime_ns}".encode()).hexdigest()
    folder = cache / key[:16]
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch, "libraries")
            _compile(draft)
            with contextlib.suppress(OSError):  # another process finished the same build first
                draft.rename(folder)
    return folder


def _provider(name: str) -> Path:
    spec = importlib.util.find_spec("onnxruntime")
    if sys.platform == "linux" and spec and spec.origin:
        library = Path(spec.origin).parent / "capi" / f"libonnxruntime_providers_{name}.so"
        if library.is_file():
            return library
    raise Unavailable("it needs onnxruntime-gpu on Linux")


def _include_folder() -> Path:
    """Headers of the provider's own major release: the layout of cudaDeviceProp depends on it."""
    wheels = Path(sysconfig.get_path("platlib"), "nvidia", f"cu{CUDA_MAJOR}", "include")
    chosen = os.environ.get("CUDA_INCLUDE")
    for folder in [Path(chosen)] if chosen else [wheels, Path("/usr/local/cuda/include")]:
        headers = [folder / name for name in ("cuda_runtime_api.h", "crt/host_defines.h")]
        version = rf"define CUDART_VERSION\s+{CUDA_MAJOR}\d{{3}}\b"
        if all(map(Path.is_file, headers)) and re.search(version, headers[0].read_text("latin-1")):
            return folder
    raise Unavailable(
        f"it needs the headers of CUDA {CUDA_MAJOR}: install the dev extra, "
        "or name their folder in CUDA_INCLUDE"
    )


def _compile(folder: Path) -> None:
    if missing := [tool for tool in ("gcc", "nm", "strings") if not shutil.which(tool)]:
        raise Unavailable(f"it needs gcc and binutils, and {missing[0]} is not installed")
    include, bodies = _include_folder(), BODIES.read_text()
    written = set(re.findall(r"^(?:long |void \*)(\w+)\(", bodies, re.MULTILINE))
    folder.mkdir()
    for library, names in _wanted_symbols().items():
        exports = f"{library} {{ global: {'; '.join([*names, 'null_*'])}; local: *; }};"
        (folder / "exports.map").write_text(exports)
        source = "\n".join([bodies, *(_filler(n, library) for n in names if n not in written)])
        link = f"-Wl,-soname,{library},-Bsymbolic,--version-script=exports.map"
        command = ["gcc", "-std=gnu11", "-w", "-shared", "-fPIC", f"-I{include.resolve()}", link]
        command += ["-xc", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True, cwd=folder)


def _wanted_symbols() -> dict[str, list[str]]:
    """The symbols that the providers import, by the library that must define them."""
    cuda, tensorrt = _provider("cuda"), _provider("tensorrt")
    wanted: dict[str, list[str]] = defaultdict(list)
    wanted.update({"libcurand.so.10": [], "libnvinfer.so.10": [], "libnvonnxparser.so.10": []})
    lines = _output("nm", "-Du", cuda) + _output("nm", "-Du", tensorrt)
    for symbol in sorted({line.split()[-1] for line in lines}):
        name, _, library = symbol.partition("@")
        if re.match(r"(__)?cu(da|blas|rand|[A-Z])", name):
            wanted[library or "libcuda.so.1"].append(name)
        elif re.match(r"create|getInfer|getPlugin|getBuilder|initLibNv|getNvOnnx", name):
            wanted[library or "libnvinfer.so.10"].append(name)
    wanted["libcuda.so.1"].append("cuDeviceGetCount")  # which ampc calls itself
    # cuDNN is opened at run time, so its names appear only as strings.
    strings = _output("strings", cuda)
    wanted["libcudnn.so.9"] = sorted({s for s in strings if re.fullmatch(r"cudnn[A-Z]\w+", s)})
    return wanted


def _output(*command: str | Path) -> list[str]:
    return subprocess.check_output(command, text=True).splitlines()


def _filler(name: str, library: str) -> str:
    if re.search(r"(Error|Status)(String|Name)", name) and library != "libcuda.so.1":
        return f'const char *{name}() {{ return "null"; }}'
    if re.search(r"Create|Instantiate", name):
        return f"long {name}(void *out) {{ return null_handle(out); }}"
    result = f'null_call("{name}")' if LAUNCH.match(name) else "0"
    return f"long {name}() {{ return {result}; }}"
