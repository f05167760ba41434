"""Tells the errors that a smaller micro-batch can cure from all the others."""

import enum
import gc
import re
import traceback
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from autoaccum.types import BatchDoesNotFitError

T = TypeVar("T")


class Shortage(enum.Enum):
    CERTAIN = enum.auto()
    POSSIBLE = enum.auto()  # Memory is one of several causes of this message.


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.DOTALL)


# Checked first: several of these come as an OutOfMemoryError, or say "out of memory".
_INCURABLE = _any_of(
    # The CUDA context is lost.
    "illegal memory access",
    "device-side assert triggered",
    "misaligned address",
    "illegal instruction",
    "unspecified launch failure",
    "uncorrectable ECC",
    # A kernel's shared memory, which does not depend on the batch.
    "out of resource:",
    # A collective that one rank cannot repeat alone.
    "NCCL error",
    "Cuda failure 2 'out of memory'",
    "Failed to CUDA calloc",
    "UR_RESULT_ERROR_OUT_OF_RESOURCES",
    "DEVICE_LOST",
    # The loader has already lost the batch.
    "in DataLoader worker process",
    "in pin memory thread",
)
_CERTAIN = _any_of(
    "(CUDA|HIP|XPU|MPS backend) out of memory",
    "(CUDA|HIP|CUDA driver) error: out of memory",
    r"Triton Error \[CUDA\]: .*out of memory",
    "would exceed allowed memory",
    "OutOfMemoryError: ",
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CUDACachingAllocator",
    "(CUBLAS_STATUS|CUSOLVER_STATUS|CUDNN_STATUS|CUFFT)_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_(DEVICE|HOST)_ALLOCATION_FAILED",
    "CUDA ran out of memory outside PyTorch's allocator",
    "Invalid buffer size:",
    "DefaultCPUAllocator: (can't allocate|not enough) memory",
    "std::bad_alloc",
    # A kernel's limit on the size of a tensor.
    "canUse32BitIndexMath",
    "must fit (into 32-bit index math|in a 32-bit)",
    "INT_MAX elements",
    r"numel\(\) <=? std::numeric_limits<int32_t>::max",
    r"\A(integer out of range|value cannot be converted to type int(32_t)? without overflow)",
    "Efficient attention .* when the batch size exceeds",
    "is too large (for the channels_last CUDA kernel launch|to fit into a int)",
)
_POSSIBLE = _any_of(
    "unable to find an engine to execute this computation",
    "Unable to find a valid cuDNN algorithm",
    r"CUDNN_STATUS_NOT_SUPPORTED\.",
    "(CUBLAS|CUDNN)_STATUS_NOT_INITIALIZED",
    r"Expected mha_graph(\.|->)execute",  # cuDNN's attention, on too many rows among others.
    "CUDA error: invalid configuration argument",  # A grid of more than 65,535 rows.
    r"(Input|Output|Padded input) (tensor|size) is too large",
    r"\Acould not create a primitive\s*\Z",
)


def recognise(error: BaseException) -> Shortage | None:
    """What `error` says about memory; None if splitting the batch cannot help."""
    # torch.compile raises `from None`, and `__context__` may be an unrelated, earlier error.
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    if isinstance(error, BatchDoesNotFitError) or not isinstance(error, RuntimeError | MemoryError):
        return None
    text = str(error)
    if _INCURABLE.search(text) or type(error).__name__ == "DistBackendError":
        return None
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or _CERTAIN.search(text):
        return Shortage.CERTAIN
    return Shortage.POSSIBLE if _POSSIBLE.search(text) else None


def modules_running(error: BaseException) -> tuple[int, ...]:
    """The ids of the modules whose calls the error has passed through."""
    found = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name in ("_call_impl", "forward"):
            variables = frame.f_locals
            found.append(id(variables.get("self")))
            if type(variables) is dict:  # A copy that clearing the frame would leave behind.
                variables.clear()
    return tuple(found)


def release_frames(error: BaseException | None) -> None:
    """Drops the local variables, and so the activations, that an error keeps alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def drop_abandoned_backward() -> None:
    """On the CPU, a backward pass that fails leaves its other branches in the engine's queue, with
    their activations, until the next pass starts."""
    with _disable_current_modes(), torch.inference_mode(False):
        torch.zeros((), device="cpu", requires_grad=True).backward()


def outlasting_oom(work: Callable[[], T], instead: Callable[[], T] | None = None) -> T:
    """For work that no split makes smaller, and that changes nothing if it fails.

    If memory runs out, garbage is collected and `instead`, or else the work again, is run.
    """
    try:
        return work()
    except Exception as error:
        if not recognise(error):
            raise
        release_frames(error)
    gc.collect()
    return (instead or work)()
