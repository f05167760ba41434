"""Runs torch's real CUDA path on host memory. See docs/contributing.md.

Importing this loads neither torch nor any native code.
"""

from tests.emulator.controls import counts, is_active, is_memory_only, memory_only, other_process
from tests.emulator.launcher import environment
from tests.emulator.toolchain import why_unavailable

__all__ = [
    "counts",
    "environment",
    "is_active",
    "is_memory_only",
    "memory_only",
    "other_process",
    "why_unavailable",
]
