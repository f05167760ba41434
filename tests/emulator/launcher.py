"""Starts Python on emulated cards. The environment carries it all, so children inherit them."""

import argparse
import os
import sys
from pathlib import Path

from tests.emulator.build import build

STARTUP = Path(__file__).resolve().parent / "startup"
MAX_CARDS = 8  # As in native/card.h.

# The caller's own settings take precedence.
DEFAULTS = {
    "GLOO_SOCKET_IFNAME": "lo",
    # Results pass through CPU tensors, whose page faults would otherwise cost most of the time.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # The allocator logs a line for every OOM.
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    # torch would send some products to Triton kernels.
    "TORCH_DISABLE_NATIVE_JIT": "1",
}


def environment(
    mib: int = 4096, cards: int = 1, memory_only: bool = False, integrated: bool = False
) -> dict[str, str]:
    """This process's environment, changed to put a child on new emulated cards."""
    if mib < 1 or not 1 <= cards <= MAX_CARDS:
        raise ValueError(f"Expected 1 to {MAX_CARDS} cards of 1 MiB or more, not {cards} of {mib}.")
    libraries = build()
    return {
        **DEFAULTS,
        **os.environ,
        "EMULATED_GPU_MIB": str(int(mib)),
        "EMULATED_GPU_CARDS": str(cards),
        "EMULATED_GPU_MEMORY_ONLY": str(int(memory_only)),
        "EMULATED_GPU_INTEGRATED": str(int(integrated)),
        # The empty kernels of native/nvrtc.cpp must never reach the cache that a real card reads.
        "USE_PYTORCH_KERNEL_CACHE": "0",
        # By name, because LD_PRELOAD cannot hold a path with a space in it.
        "LD_PRELOAD": _prepend("libcuda.so.1", "LD_PRELOAD"),
        "LD_LIBRARY_PATH": _prepend(str(libraries), "LD_LIBRARY_PATH"),
        "PYTHONPATH": _prepend(str(STARTUP), "PYTHONPATH"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tests.emulator",
        usage="%(prog)s [options] <python's own arguments>",
        description="Runs Python on an emulated CUDA card.",
        allow_abbrev=False,
    )
    parser.add_argument("--mib", type=int, default=4096, help="each card's memory (4096)")
    parser.add_argument("--cards", type=int, default=1, help="the number of cards (1)")
    parser.add_argument("--memory-only", action="store_true", help="give large tensors no values")
    parser.add_argument("--integrated", action="store_true", help="report unified memory")
    own, pythons = _split(sys.argv[1:])
    try:
        variables = environment(**vars(parser.parse_args(own)))
    except (RuntimeError, ValueError) as error:
        sys.exit(str(error))
    os.execve(sys.executable, [sys.executable, *pythons], variables)


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The leading options that are the emulator's, and the rest, which may use the same names."""
    end = 0
    while end < len(arguments):
        name = arguments[end].partition("=")[0]
        if name not in ("--mib", "--cards", "--memory-only", "--integrated", "-h", "--help"):
            break
        end += 2 if arguments[end] in ("--mib", "--cards") else 1
    return arguments[:end], arguments[end:]


def _prepend(entry: str, variable: str) -> str:
    others = os.environ.get(variable, "").split(":")
    return ":".join([entry, *(other for other in others if other and other != entry)])
