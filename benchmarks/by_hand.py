"""The baseline: gradient accumulation as people write it, and what memory that needs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from autoaccum import memory_limit
from benchmarks.models import Batch, compute_loss
from benchmarks.workloads import Workload


def hand_step(
    model: nn.Module, optimizer: Optimizer, batch: Batch, parts: int, device: torch.device
) -> None:
    optimizer.zero_grad()
    samples = len(batch["labels"])
    for tensors in zip(*(tensor.tensor_split(parts) for tensor in batch.values()), strict=True):
        piece = {k: v.to(device, non_blocking=True) for k, v in zip(batch, tensors, strict=True)}
        (compute_loss(model, piece) * (len(tensors[0]) / samples)).backward()
    optimizer.step()


@contextlib.contextmanager
def metered(model: nn.Module, device: torch.device, limit: int | float = 1.0) -> Iterator[Any]:
    """Yields an object with the `peak` from here on. The default limit is the whole device."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    with memory_limit(limit, model) as memory:
        yield memory


def hand_peak(work: Workload, parts: int, limit: int | float = 1.0) -> int:
    """The peak of two real steps: only the second runs beside the optimizer's state."""
    model, optimizer = work.build()
    with metered(model, work.device, limit) as memory:
        for _ in range(2):
            hand_step(model, optimizer, work.batch, parts, work.device)
        return memory.peak


def fewest_parts(work: Workload, limit: int, start: int = 1) -> int:
    """Brute force: the first split, counting up from `start`, that trains within `limit`."""
    for parts in range(start, work.samples + 1):
        with contextlib.suppress(torch.OutOfMemoryError):
            hand_peak(work, parts, limit)
            return parts
    raise RuntimeError(f"No split of {work.name}'s batch fits in {limit} bytes.")


class Flops(TorchDispatchMode):
    """Counts by torch's formulas. Its own counter hooks each module, which the checks would see."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, packet = func(*args, **(kwargs or {})), getattr(func, "_overloadpacket", None)
        if packet is torch.ops.aten.convolution_backward:
            # torch's formula overlooks the groups in the weights' gradient. Each is one forward.
            grad, inputs, weight, *_, transposed, _, _, wanted = args
            each = 2 * (inputs if transposed else grad).numel() * weight[0].numel()
            self.total += each * sum(wanted[:2])
        elif "flash_attention_for_cpu" in str(packet):  # It has no formula for these two.
            is_backward = "backward" in str(packet)
            query, key = args[is_backward : is_backward + 2]
            self.total += (10 if is_backward else 4) * query.numel() * key.shape[2]
        elif formula := flop_registry.get(packet):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result
