"""Decides how each CUDA operator gets its values, and has native/kernels.cpp wrap it."""

import ctypes
import enum

import torch

from emulated_torch import attention, cudnn, sparse, twins  # noqa: F401 (They register kernels.)
from emulated_torch.registry import TWINS


class Treatment(enum.IntEnum):
    COMPUTED = 0  # A dry run of the real kernel, then values from the CPU.
    COMPUTED_IN_OWN_TYPE = 1  # The same, without widening half types to float32.
    SHAPED_BY_VALUES = 2  # The CPU alone, and a sync.
    GUARDED = 3  # The real kernel alone. It raises if it launches anything.


# These only allocate, make views or read metadata, so their real kernels are already right.
UNWRAPPED = {
    *("empty", "empty_strided", "resize_", "set_", "_efficientzerotensor"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("_local_scalar_dense", "_fused_sdp_choice", "is_set_to", "record_stream"),
    *("is_pinned", "_pin_memory"),
}
# The host code of these reads what their kernels computed, mostly to size the results.
SHAPED_BY_VALUES = {
    *("nonzero", "masked_select", "repeat_interleave", "bincount", "histc", "equal", "mode"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
# These move bits, or their results depend on the range and spacing of the type.
IN_OWN_TYPE = {
    *("copy_", "_foreach_copy_", "cat", "_chunk_cat", "split_with_sizes_copy", "fill_", "zero_"),
    *("eq", "ne", "lt", "le", "gt", "ge", "nan_to_num", "nextafter", "uniform_", "random_"),
}
# These make sparse or nested tensors, which have no one block of memory to alias.
OTHER_LAYOUTS = ("_to_sparse", "_sparse_coo", "_sparse_compressed", "_nested")
# These launch kernels although they are registered for all devices at once.
SHARED_WITH_THE_CPU = ("aten::copy_",)


def wrap_all():
    wrap = ctypes.CDLL("libkernels.so").emulator_wrap
    for name in {*_registered_for("CUDA"), *SHARED_WITH_THE_CPU}:
        treatment, twin = _treatment_of(name), TWINS.get(name)
        if treatment is not None:
            wrap(name.encode(), b"CUDA", treatment, twin and twin.encode())
    for key in ("SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA", "QuantizedCUDA"):
        for name in _registered_for(key):
            wrap(name.encode(), key.encode(), Treatment.GUARDED, None)


def _registered_for(key):
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return [name for name in names if name.startswith("aten::")]


def _treatment_of(name):
    packet = name.removeprefix("aten::").partition(".")[0]
    if packet in UNWRAPPED:
        return None
    if packet in SHAPED_BY_VALUES:
        return Treatment.SHAPED_BY_VALUES
    if packet in IN_OWN_TYPE:
        return Treatment.COMPUTED_IN_OWN_TYPE
    on_cpu = name in TWINS or torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU")
    if on_cpu and not packet.startswith(OTHER_LAYOUTS):
        return Treatment.COMPUTED
    return Treatment.GUARDED
