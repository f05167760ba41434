"""Finds what the emulator is built from, without importing torch."""

import importlib.util
import platform
import re
import shutil
import sys
from pathlib import Path

# Each header is in one of these folders, which lie beside torch's.
HEADERS = {
    "cuda_runtime_api.h": ("nvidia/cu13/include", "nvidia/cuda_runtime/include"),
    "nccl.h": ("nvidia/nccl/include",),
    "crt/host_defines.h": ("triton/backends/nvidia/include",),
}


def why_unavailable() -> str | None:
    """Why the emulator cannot be built here, or None if it can."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return f"the emulator needs Linux on x86-64, not {sys.platform} on {platform.machine()}"
    if importlib.util.find_spec("torch") is None:
        return "the emulator needs torch, which is not installed"
    if not (torch_folder() / "lib/libtorch_cuda.so").exists():
        return "the emulator needs torch's CUDA wheel, and this torch was built without CUDA"
    for header in HEADERS:
        if folder_with(header) is None:
            return f"the emulator needs {header}, from the wheels that pip installs with torch"
    for program in ("g++", "nm"):
        if shutil.which(program) is None:
            return f"the emulator needs {program}, which is not on the PATH"
    return None


def torch_folder() -> Path:
    return Path(importlib.util.find_spec("torch").origin).parent


def cuda_major_version() -> int:
    header = (folder_with("cuda_runtime_api.h") / "cuda_runtime_api.h").read_text()
    return int(re.search(r"#define CUDART_VERSION +(\d+)", header)[1]) // 1000


def folder_with(header: str) -> Path | None:
    folders = (torch_folder().parent / name for name in HEADERS[header])
    return next((folder for folder in folders if (folder / header).exists()), None)
