"""Turns on CUDA's expandable segments while memory is tight, and off again afterwards.

Gradients are born inside segments that were made for activations. With fixed segments they keep
those from being freed, and the optimizer can run out of memory beside gigabytes of gaps.
"""

import contextlib
import logging
import os
import platform
import sys
from collections.abc import Iterator

import torch

from autoaccum.memory.oom import recognise

logger = logging.getLogger("autoaccum")

_ON, _OFF = "expandable_segments:True", "expandable_segments:False"
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")

_holders: set[object] = set()  # The setting is the process's, so it lasts until the last leaves.


@contextlib.contextmanager
def expandable_segments(device: torch.device) -> Iterator[None]:
    """Does nothing where the user has configured the allocator, or the driver cannot do it."""
    if not _holders and not (_may_choose() and _switch_on(device)):
        yield
        return
    _holders.add(holder := object())
    try:
        yield
    finally:
        _holders.remove(holder)
        if not _holders and _settings() == _ON:
            _switch_off()


def _may_choose() -> bool:
    supported = sys.platform == "linux" and "microsoft" not in platform.release().lower()
    # Before 2.10, `torch.cuda.MemPool` refuses to work beside them.
    if torch.__version__ < "2.10" or not hasattr(torch._C, "_accelerator_setAllocatorSettings"):
        return False
    native = torch.cuda.get_allocator_backend() == "native" and not torch.version.hip
    return supported and native and not (any(map(os.environ.get, _VARIABLES)) or _settings())


def _switch_on(device: torch.device) -> bool:
    torch.cuda.empty_cache()  # Cached segments of the fixed kind would be used first.
    _configure(_ON)
    try:
        # A new stream needs a new segment, which a virtual GPU's driver may refuse to map.
        with torch.cuda.stream(torch.cuda.Stream(device)):
            torch.empty(1, device=device)
    except RuntimeError as error:
        if not recognise(error):
            _switch_off()
            return False
    torch.cuda.empty_cache()
    logger.info("Memory is tight, so CUDA's expandable segments are on for this run")
    return True


def _switch_off() -> None:
    _configure(_OFF)
    _configure("")  # Changes nothing, but reads back as "not configured".


def _settings() -> str:
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return torch._C._accelerator_getAllocatorSettings()
    return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]


def _configure(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)
