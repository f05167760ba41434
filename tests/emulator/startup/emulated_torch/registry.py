"""Registers kernels written in Python."""

import ctypes
import warnings

import torch
from torch._C._dynamo import eval_frame

TWINS: dict[str, str] = {}  # The operator that computes each aten operator's values.

_aten = torch.library.Library("aten", "IMPL")
_twins = torch.library.Library("emulator", "DEF")
_runtime = ctypes.CDLL(None)


def twin(*names):
    """Computes these operators' values from CPU tensors, where aten has no matching CPU kernel.

    Half types arrive as float32. None stands for a result that nothing reads.
    """

    def register(function):
        for name in names:
            packet, _, overload = name.partition(".")
            schema = getattr(getattr(torch.ops.aten, packet), overload or "default")._schema
            _twins.define(str(schema).removeprefix("aten::"))
            _twins.impl(name, _hidden(function), "CPU")
            TWINS[f"aten::{name}"] = f"emulator::{name}"
        return function

    return register


def stand_in(name, key="CUDA"):
    """Replaces an operator's real host code, where that cannot run without a card."""

    def register(function):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of overriding a kernel.
            _aten.impl(name, _hidden(function), key)
        return function

    return register


def count_launch():
    _runtime.emulator_launch(b"a stand-in for cuDNN")


def _hidden(function):
    """Neither function modes nor Dynamo see into a real kernel, so they must not see into these."""

    def kernel(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel
