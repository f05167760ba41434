"""Limits and readings. CUDA, MPS and NVML are stand-ins here; tests/gpu has the real ones."""

import types

import pynvml
import pytest
import torch
from torch import nn

from autoaccum import memory_limit
from autoaccum.memory import budget, cuda, devices
from autoaccum.types import parse_size

GIB, MIB = 2**30, 2**20


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (4096, 4096),
        ("512MiB", 512 * MIB),
        ("6GB", 6 * 10**9),
        (" 1.5 gib", 3 * GIB // 2),
        (0.25, 250),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes(size, expected):
    assert parse_size(size, total=1000) == expected


@pytest.mark.parametrize("size", [0, -1, 1.5, "6", "6 gallons", "0GB", True, None, float("nan")])
def test_wrong_sizes(size):
    with pytest.raises(ValueError, match="512MiB"):
        parse_size(size, total=1000)


def test_a_cpu_limit_counts_weights_and_live_tensors_but_not_views():
    model, data_set = nn.Linear(512, 512, bias=False), torch.zeros(4 * MIB)
    with memory_limit("2.5MiB", model) as memory:
        view = data_set[:10]
        held = torch.zeros(MIB // 4)
        with pytest.raises(torch.OutOfMemoryError, match=r"limit of 2\.5 MiB"):
            held + 1
        del held
        assert len(torch.zeros(MIB // 4)[: len(view)]) == 10
    assert memory.peak == 2 * MIB
    assert len(torch.zeros(4 * MIB)) == 4 * MIB


def test_a_cpu_limit_strikes_in_backward_too():
    model = nn.Linear(512, 512)
    with memory_limit("1.5MiB", model):
        loss = model(torch.ones(1, 512)).sum()
        with pytest.raises(torch.OutOfMemoryError):
            loss.backward()


@pytest.mark.parametrize(
    ("entry", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/job",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_is_the_ram(entry, folder, files, tmp_path, monkeypatch):
    for name, text in {
        "self/cgroup": entry,
        "meminfo": "MemAvailable: 9000000 kB",
        "job/step/memory.max": "max",
        f"{folder}/{files[0]}": "1000",
        f"{folder}/{files[1]}": "700",
        f"{folder}/memory.stat": f"{files[2]} 200",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(devices, "_PROC", tmp_path)
    monkeypatch.setattr(devices, "_CGROUP", tmp_path)
    assert (devices.total_ram(), devices.available_ram()) == (1000, 500)


@pytest.fixture
def cards(monkeypatch):
    """Cards of 40 and 10 GiB in NVML's order. CUDA sees them as CUDA_VISIBLE_DEVICES says."""
    state = types.SimpleNamespace(sizes={"GPU-aaaa": 40 * GIB, "GPU-bbbb": 10 * GIB}, open=0)

    def properties(device):
        import os

        entry = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[device.index]
        uuid = ("aaaa", "bbbb")[int(entry)] if entry.isdigit() else entry[4:]
        return types.SimpleNamespace(
            uuid=uuid, total_memory={"aaaa": 40 * GIB, "bbbb": 10 * GIB}[uuid]
        )

    def handle(uuid):
        if uuid not in state.sizes:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return types.SimpleNamespace(total=state.sizes[uuid], free=state.sizes[uuid])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (123, 456))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: setattr(state, "open", state.open + 1))
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: setattr(state, "open", state.open - 1))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: handle)
    return state


CUDA0 = torch.device("cuda:0")


@pytest.mark.parametrize("visible", ["1,0", "GPU-bbbb,GPU-aaaa"])
def test_nvml_reads_the_card_that_cuda_means(cards, visible, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cuda.free_bytes(CUDA0) == 10 * GIB
    assert cards.open == 0


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [({"MIG-bbbb": 10 * GIB}, 10 * GIB), ({"GPU-bbbb": 80 * GIB}, 123), ({}, 123)],
)
def test_a_mig_instance_is_not_taken_for_its_parent(cards, sizes, expected):
    cards.sizes = sizes
    assert cuda.free_bytes(CUDA0) == expected


def test_without_nvml_cuda_is_asked(cards, monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert cuda.free_bytes(CUDA0) == 123
    assert cards.open == 0


def test_an_mps_limit_is_a_fraction_that_is_put_back(monkeypatch):
    fractions = []
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 8 * GIB)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: GIB)
    monkeypatch.setattr(torch.mps, "set_per_process_memory_fraction", fractions.append)
    outer, inner = (budget.memory_of(torch.device("mps"), size) for size in (0.5, "2GiB"))
    with outer.limited(list), inner.limited(list):
        assert inner.available() == GIB
    assert fractions == [0.5, 0.25, 0.5, 1.7]
