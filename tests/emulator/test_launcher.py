"""Processes on cards of their own. Each pays for importing torch, so each checks several things."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests import emulator
from tests.distributed.processes import on_ranks

ROOT = Path(__file__).parents[2]


def run(code, *options, **keywords):
    command = [sys.executable, *options, "-c", textwrap.dedent(code)]
    subprocess.run(command, check=True, timeout=300, **{"cwd": ROOT, **keywords})


def test_importing_the_emulator_loads_no_torch():
    run("import sys, tests.emulator as e; e.is_active(); assert 'torch' not in sys.modules")


@pytest.mark.emulated
def test_the_options_set_up_the_cards():
    code = """
        import pynvml, pytest, sys, torch
        card = torch.cuda.get_device_properties(2)
        assert (card.name, card.total_memory, card.is_integrated) == ("Emulated GPU", 2**29, 1)
        assert torch.ones(3, device="cuda:1").to("cuda:2").sum().item() == 3
        pynvml.nvmlInit()
        with pytest.raises(pynvml.NVMLError_NotSupported):
            pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{card.uuid}"))
    """
    run(code, "-m", "tests.emulator", "--mib", "512", "--cards=3", "--integrated")


@pytest.mark.emulated
def test_cuda_visible_devices_hides_the_cards(tmp_path):
    code = """
        import torch
        from tests import emulator
        assert emulator.is_active()
        assert not torch.cuda.is_available() and torch.cuda.device_count() == 0
    """
    run(code, cwd=tmp_path, env=emulator.environment() | {"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.emulated
def test_a_large_card_without_values_costs_the_host_little():
    code = """
        import torch
        def resident_mib():
            return int(open("/proc/self/statm").read().split()[1]) // 256
        batch, before = torch.empty(2**28), resident_mib()
        tensors = [batch.cuda() + 1 for _ in range(70)]
        assert torch.cuda.memory_allocated() == 70 * 2**30
        assert resident_mib() - before < 256
    """
    run(code, env=emulator.environment(mib=80 * 1024, memory_only=True))


@pytest.mark.emulated
def test_expandable_segments_can_be_switched_on_and_off():
    code = """
        import pytest, torch
        settings = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        settings = settings or torch.cuda.memory._set_allocator_settings
        free, kept = torch.cuda.mem_get_info()[0], []
        for expandable in (False, True, False, True):
            settings(f"expandable_segments:{expandable}")
            kept.append(torch.ones(2**23, device="cuda"))
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(2**27, device="cuda")
        assert {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()} == {0, 1}
        assert sum(tensor.sum().item() for tensor in kept) == 2**25
        kept.clear()
        torch.cuda.empty_cache()
        assert torch.cuda.mem_get_info()[0] == free
    """
    run(code, env=emulator.environment(mib=768))


@pytest.mark.emulated
def test_the_stream_ordered_allocator_counts_and_runs_out():
    code = """
        import pytest, torch
        assert torch.ones(2**20, device="cuda").sum().item() == 2**20
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
        assert torch.cuda.max_memory_allocated() >= 2**22 > torch.cuda.memory_allocated()
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**27, device="cuda")
    """
    backend = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    run(code, env=emulator.environment(mib=512) | backend)


@pytest.mark.emulated
def test_cudagraph_trees_keep_their_books_without_values():
    code = """
        import torch
        from torch._inductor.cudagraph_trees import get_manager
        model = torch.compile(torch.nn.Linear(8, 8).cuda(), backend="cudagraphs")
        for _ in range(3):
            model.zero_grad()
            model(torch.ones(4, 8, device="cuda")).sum().backward()
        assert get_manager(0).roots
    """
    run(code, env=emulator.environment(memory_only=True))


@pytest.mark.gpu
@on_ranks(2, backend="nccl")
def test_collectives_combine_the_ranks_values(rank, size):
    def full(value, elements=2, dtype=torch.float32):
        return torch.full((elements,), value, dtype=dtype, device="cuda")

    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.int64):
        large = full(rank + 1, 2**20 + 1, dtype)
        dist.all_reduce(large)
        assert large.eq(3).all()
    gathered, share, received = full(0, 4), full(0), full(0)
    dist.all_gather([*gathered.chunk(2)], full(rank + 1))
    dist.reduce_scatter(share, [*(gathered * (rank + 1)).chunk(2)], dist.ReduceOp.AVG)
    assert (gathered.tolist(), share.tolist()) == ([1, 1, 2, 2], [1.5 * (rank + 1)] * 2)
    swap = [dist.P2POp(dist.irecv, received, 1 - rank), dist.P2POp(dist.isend, share, 1 - rank)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    dist.broadcast(received, 1)
    assert received.tolist() == [1.5, 1.5]
