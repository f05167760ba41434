"""Memory, counters and controls."""

import contextlib
import gc

import pynvml
import pytest
import torch
from torch.nn import functional as F

from tests import emulator

pytestmark = pytest.mark.emulated

MIB = 2**20


@pytest.fixture(autouse=True)
def empty_cache():
    gc.collect()
    torch.cuda.empty_cache()


def allocate(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def free_mib():
    return torch.cuda.mem_get_info()[0] // MIB


@contextlib.contextmanager
def counted():
    before, changes = emulator.counts(), {}
    yield changes
    changes.update({name: total - before[name] for name, total in emulator.counts().items()})


def test_torchs_allocator_runs_out_and_recovers():
    ooms, ballast = torch.cuda.memory_stats().get("num_ooms", 0), allocate(free_mib() - 64)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate 128"):
        allocate(128)
    assert torch.cuda.memory_stats()["num_ooms"] == ooms + 1
    del ballast
    allocate(128)


def test_cuda_and_nvml_see_another_process_come_and_go():
    before = free_mib()
    with emulator.other_process(before - 64):
        pynvml.nvmlInit()
        memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0))
        pynvml.nvmlShutdown()
        assert free_mib() == memory.free // MIB == 64
        with pytest.raises(torch.OutOfMemoryError):
            allocate(128)
    assert free_mib() == before


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda x: x + x, {"operators": 1, "launches": 1, "copies": 0, "syncs": 0}),
        (lambda x: x @ x, {"operators": 1, "launches": 1, "syncs": 0}),
        (lambda x: F.conv2d(x[None], x[None, None]), {"launches": 1, "syncs": 0}),
        (lambda x: x.view(-1), {"operators": 0, "launches": 0}),
        (lambda x: x[0, 0].item(), {"launches": 0, "copies": 1, "syncs": 1}),
        (lambda x: x.nonzero(), {"syncs": 1}),
        (lambda x: torch.ones(4).cuda(), {"host_to_device": 1, "pageable_copies": 1, "syncs": 1}),
        (
            lambda x: torch.ones(4).pin_memory().cuda(non_blocking=True),
            {"host_to_device": 1, "pageable_copies": 0, "syncs": 0},
        ),
    ],
)
def test_the_counters_move(work, expected):
    x = torch.ones(4, 4, device="cuda")
    with counted() as changes:
        work(x)
    assert {name: changes[name] for name in expected} == expected


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_sync_debug_mode_catches_a_shape_that_depends_on_values():
    x = torch.ones(4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            x[x > 0]
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_memory_only_spares_small_tensors_and_ends():
    small, large = torch.zeros(4, device="cuda"), torch.zeros(MIB, device="cuda")
    with emulator.memory_only():
        small += 1
        large += 1
    large += 2
    assert (small[0].item(), large[0].item()) == (1, 2)
