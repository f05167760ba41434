"""Asks the NVIDIA driver how much of a card is free."""

import math

import torch


def free_bytes(device: torch.device) -> int:
    """NVML's figure for the card behind `device`, or CUDA's where NVML has none."""
    card = torch.cuda.get_device_properties(device)
    free = _free_by_uuid(str(card.uuid), card.total_memory)
    return torch.cuda.mem_get_info(device)[0] if free is None else free


def _free_by_uuid(uuid: str, total: int) -> int | None:
    # By UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER.
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        for prefix in ("GPU-", "MIG-"):
            try:
                handle = pynvml.nvmlDeviceGetHandleByUUID(prefix + uuid)
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            except pynvml.NVMLError:
                continue
            # Another total means that this is the parent card of a MIG instance.
            if math.isclose(memory.total, total, rel_tol=0.15):
                return int(memory.free)
        return None
    finally:
        pynvml.nvmlShutdown()
