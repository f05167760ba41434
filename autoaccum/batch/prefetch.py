"""Copies each micro-batch to a GPU while the one before it computes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autoaccum.batch.batch import Batch
from autoaccum.batch.containers import map_tensors, moved, tensors_in
from autoaccum.batch.layout import Rows


def can_prefetch(batch: Batch, device: torch.device) -> bool:
    plain = bool(batch.tensors) and not batch.leaves
    return plain and device.type == "cuda" and all(t.is_pinned() for t in batch.tensors)


def prefetched(batch: Batch, cuts: Sequence[Rows], device: torch.device) -> Iterator[Any]:
    """The micro-batches' data on `device`. It holds two at most."""
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)

    def start(rows: Rows) -> Any:
        # Allocated on the computing stream, so that the cache can reuse the memory at once.
        source = batch.take(rows)
        target = map_tensors(lambda tensor: torch.empty_like(tensor, device=device), source)
        copying.wait_stream(computing)
        with torch.cuda.stream(copying):
            for to, tensor in zip(tensors_in(target), tensors_in(source), strict=True):
                if to is not tensor:
                    to.copy_(tensor, non_blocking=True)
        return moved(target, device)

    try:
        queue = [start(cuts[0])]
        for following in [*cuts[1:], None]:
            computing.wait_stream(copying)
            if following is not None:
                queue.append(start(following))
            yield queue.pop(0)
    finally:
        computing.wait_stream(copying)  # After an OOM, a copy may still be on its way.


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
