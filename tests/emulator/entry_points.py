"""Writes defaults for the hundreds of CUDA, cuBLAS and NCCL functions that native/ leaves out."""

import re
import subprocess
from pathlib import Path

IMPORTERS = ("c10_cuda", "torch_cuda", "torch_cuda_linalg", "torch_python", "caffe2_nvrtc")
LOOKED_UP_AT_RUN_TIME = ("cuMemSetAccess", "cuLogsRegisterCallback", "cuLogsUnregisterCallback")

# The first pattern that matches a name gives its body. None leaves it to NVIDIA's library.
BODIES = {
    r"cuFile.*|cublasLtGetVersion|ncclGet(Version|ErrorString|LastError)": None,
    r"cudaIpc.*": "return 801;",  # cudaErrorNotSupported
    r"nccl.*": "return 5;",  # ncclInvalidUsage
    r"cublas.*(Create|Destroy|Get|Set|Algo).*": "return 0;",
    r"cublas.*|cu(da)?Launch.*": "return emulator_launch(__func__) ? 0 : 800;",
    r"(__)?cuda[A-Z].*|cu[A-Z].*": "return 0;",
}


def source(torch_folder: Path) -> str:
    """C++ whose definitions are weak, so that those in native/ take their place."""
    lines = ['extern "C" bool emulator_launch(const char*);']
    for name in sorted({*_imported_names(torch_folder), *LOOKED_UP_AT_RUN_TIME}):
        body = next((body for pattern, body in BODIES.items() if re.fullmatch(pattern, name)), None)
        if body:
            lines.append(f'extern "C" __attribute__((weak)) int {name}() {{ {body} }}')
    return "\n".join(lines) + "\n"


def _imported_names(torch_folder: Path) -> list[str]:
    libraries = [torch_folder / f"lib/lib{name}.so" for name in IMPORTERS]
    command = ["nm", "--dynamic", "--undefined-only", *filter(Path.exists, libraries)]
    return re.findall(r" U (\w+)", subprocess.check_output(command, text=True))
