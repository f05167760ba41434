"""Compiles the emulator's libraries, once for each version of the sources and of torch.

libcuda.so.1 stands in for NVIDIA's libraries, and libkernels.so wraps torch's operators.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.emulator import entry_points
from tests.emulator.toolchain import cuda_major_version, folder_with, torch_folder, why_unavailable

HERE = Path(__file__).resolve().parent
SOURCES = HERE / "native"
CACHE = HERE.parent.parent / "build/emulator"


def build() -> Path:
    """The folder that holds the libraries."""
    if reason := why_unavailable():
        raise RuntimeError(f"Cannot emulate a GPU: {reason}.")
    folder = CACHE / _fingerprint()
    if folder.exists():
        return folder
    import fcntl  # Windows has none, and must still be able to import this module.

    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print("Building the GPU emulator. This happens once.", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                _compile_and_link(Path(scratch)).rename(folder)
    return folder


def _fingerprint() -> str:
    digest = hashlib.sha256(bytes(torch_folder()))
    recipe = HERE / "build.py", HERE / "entry_points.py"
    for path in (torch_folder() / "version.py", *recipe, *sorted(SOURCES.iterdir())):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile_and_link(scratch: Path) -> Path:
    defaults = scratch / "entry_points.cpp"
    defaults.write_text(entry_points.source(torch_folder()))
    # kernels.cpp takes as long as all the others, so it starts first.
    sources = dict.fromkeys([SOURCES / "kernels.cpp", defaults, *SOURCES.glob("*.cpp")])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = {path.stem: path for path in pool.map(lambda s: _compile(s, scratch), sources)}
    kernels, compiler = objects.pop("kernels"), objects.pop("nvrtc")

    output = scratch / "libraries"
    output.mkdir()
    driver, nvrtc = output / "libcuda.so.1", output / f"libnvrtc.so.{cuda_major_version()}"
    _gxx("-shared", compiler, "-o", nvrtc, f"-Wl,-soname,{nvrtc.name}", "-Wl,--default-symver")
    # torch opens NVRTC by name, and gets ours only if that is loaded already.
    _gxx(
        *("-shared", *objects.values(), "-o", driver, f"-Wl,-soname,{driver.name}"),
        *("-Wl,--no-as-needed", nvrtc, "-ldl"),
    )
    # A link and not a copy, so that NVML sees the same cards.
    (output / "libnvidia-ml.so.1").symlink_to(driver.name)
    torch_libraries = torch_folder() / "lib"
    _gxx(
        *("-shared", kernels, driver, "-o", output / "libkernels.so"),
        *(f"-L{torch_libraries}", f"-Wl,-rpath,{torch_libraries}", "-lc10", "-ltorch_cpu"),
    )
    return output


def _compile(source: Path, scratch: Path) -> Path:
    target = scratch / f"{source.stem}.o"
    _gxx(
        *("-std=c++20", "-O1", "-fPIC", "-c", source, "-o", target),
        *("-isystem", torch_folder() / "include"),
        *("-isystem", folder_with("cuda_runtime_api.h")),
        *("-isystem", folder_with("nccl.h")),
        # Last, because Triton's folder also has another CUDA version's headers.
        *("-idirafter", folder_with("crt/host_defines.h")),
    )
    return target


def _gxx(*arguments: str | Path) -> None:
    result = subprocess.run(["g++", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"Cannot build the GPU emulator:\n{result.stderr}")
