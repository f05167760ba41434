"""Ways to make a card of any size small, so that the same test runs on real and emulated ones."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

from autoaccum import memory_limit
from tests import emulator
from tests.support import MIB, mlp

CUDA = torch.device("cuda:0")


def wide(between=()):
    """About 100 KiB of activations a sample."""
    return mlp(hidden=4096, between=between).to(CUDA)


def on_card(batch):
    return tuple(tensor.to(CUDA) for tensor in batch)


def limit(spare_mib=256):
    """What is reserved now, with cuBLAS's workspaces, whose size depends on the card, and more."""
    torch.cuda.empty_cache()
    layer = nn.Linear(8, 8).to(CUDA)
    layer(layer.weight).mm(layer.weight).sum().backward()
    return torch.cuda.memory_reserved(CUDA) + spare_mib * MIB


def room_for(spare_mib):
    return memory_limit(limit(spare_mib), nn.Linear(1, 1).to(CUDA))


def without_values():
    """For tests of memory alone, whose arithmetic would take the emulator minutes."""
    return emulator.memory_only() if emulator.is_active() else contextlib.nullcontext()


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def in_new_process(function, environment=os.environ, **variables):
    """Runs a test module's function where the allocator can still be configured."""
    call = f"from {function.__module__} import {function.__name__} as run; run()"
    # Autograd's thread for the card aborts the process if it is still tidying up when Python ends.
    call += "; import time; time.sleep(0.5)"
    done = subprocess.run(
        [sys.executable, "-c", call],
        env={**environment, **variables},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
