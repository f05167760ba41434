"""Finds a loader's samplers, and leaves a DistributedSampler's padding out of an evaluation."""

import copy
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from autoaccum.distributed.strategy import Strategy


def samplers_of(loader: Any) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    found = (getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None))
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def has_distributed_sampler(loader: Any) -> bool:
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(loader))


def without_padding(loader: Any, strategy: Strategy) -> Any:
    """A DistributedSampler repeats a few samples, so that all ranks get equally many. This gives
    the loader, or a copy in which each of those is left to the first rank that has it."""
    is_padded = isinstance(loader, DataLoader) and has_distributed_sampler(loader)
    if strategy.size == 1 or not is_padded:
        return loader
    is_batched = loader.batch_sampler is not None
    batches = list(map(list, loader.batch_sampler)) if is_batched else [[i] for i in loader.sampler]
    ranks = strategy.gather([index for batch in batches for index in batch])
    repeats = sum(map(len, ranks)) - len(set().union(*ranks))
    taken = set().union(*ranks[: strategy.rank]).intersection(ranks[strategy.rank])
    if not taken or repeats >= strategy.size:  # So many are no padding, and are meant.
        return loader
    batches = list(filter(None, ([i for i in batch if i not in taken] for batch in batches)))
    order = {"batch_sampler": batches} if is_batched else {"sampler": [i for (i,) in batches]}
    loader = copy.copy(loader)
    vars(loader).update(order, persistent_workers=False, _iterator=None)
    return loader
