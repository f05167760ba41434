"""Spreads a run over the ranks: a device and a wrapped model each, and a shard of each batch."""

import atexit
import contextlib
import copy
import functools
import itertools
import logging
import operator
import os
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from autoaccum.batch.split import BatchReader, cut_rows
from autoaccum.distributed import is_parallel, spread
from autoaccum.distributed.samplers import has_distributed_sampler, samplers_of
from autoaccum.distributed.strategy import Strategy
from autoaccum.memory.budget import device_of, parameters_of
from autoaccum.rollback.rng import RNGState
from autoaccum.trainer.overlap import (
    all_equal,
    fingerprint,
    require_own_indices,
    require_own_labels,
)

logger = logging.getLogger("autoaccum")

NO_SHARD = object()  # What a rank gets of a batch that has too few samples to go round.


def _launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ


def choose_device(request: str | torch.device, model: nn.Module) -> torch.device:
    current = device_of(model)
    if request in ("auto", "gpu"):
        # A script's `model.cuda()` puts every rank's model on the first card.
        crowded = current.type == "cuda" and _launched() and not dist.is_initialized()
        on_a_card = current.type not in ("cpu", "meta") and not crowded
        if on_a_card or (request == "auto" and is_parallel(model)):
            return current
        if torch.cuda.is_available():
            request = "cuda"
        elif torch.backends.mps.is_available() and not _launched():
            request = "mps"
        elif request == "auto":
            request = "cpu"
        else:
            raise ValueError('device="gpu", but torch finds no GPU. Use device="auto" or "cpu".')
    try:
        device = torch.device(request)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'device={request!r} is unknown. Give "auto", "gpu", "cpu", "mps" or "cuda:1".'
        ) from None
    if device.type == "cpu":
        return torch.device("cpu")
    backend = getattr(torch, device.type, None)
    found = backend.device_count() if backend is not None and backend.is_available() else 0
    if device.index is None and device.type == "cuda" and found:
        local_rank = os.environ.get("LOCAL_RANK") if found > 1 else None
        device = torch.device("cuda", int(local_rank or torch.cuda.current_device()))
    if (device.index or 0) >= found:
        raise ValueError(
            f'device="{device}", but torch finds {found} {device.type} device(s). '
            'Use device="auto", or start fewer processes.'
        )
    return device


def place(model: nn.Module, device: torch.device, optimizers: list[Optimizer]) -> nn.Module:
    """Moves the model and its optimizers' state, and gives the model as the ranks will share it."""
    if device_of(model) != device and not is_parallel(model):
        model.to(device)
        for optimizer in optimizers:
            if any(isinstance(v, Tensor) for s in optimizer.state.values() for v in s.values()):
                optimizer.load_state_dict(optimizer.state_dict())  # Moves it to the parameters.
    if not dist.is_available():
        return model
    if _launched() and device.type == "cuda":
        torch.cuda.set_device(device)
    if _launched() and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return model
    return spread(model, [p for optimizer in optimizers for p in parameters_of(optimizer)])


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def generators_of(loader: Any) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in (loader, *samplers_of(loader)))
    return list({id(g): g for g in found if isinstance(g, torch.Generator)}.values())


@contextlib.contextmanager
def generators_restored(loader: Any) -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in generators_of(loader)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


class SeparateRNG:
    """An RNG state of its own, which dropout on one rank cannot put out of step with another."""

    def __init__(self) -> None:
        self.state = RNGState()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        outer = RNGState()
        self.state.restore()
        try:
            yield
        finally:
            self.state = RNGState()
            outer.restore()

    def drawing(self, iterable: Iterable[Any]) -> Iterator[Any]:
        end = object()
        with self.in_use():
            iterator = iter(iterable)
        while True:
            with self.in_use():
                item = next(iterator, end)
            if item is end:
                return
            yield item


class Sharding:
    """Gives this rank its shard of each batch, unless the ranks have data of their own."""

    def __init__(
        self, loader: Iterable[Any], strategy: Strategy, reader: BatchReader, share: bool | None
    ) -> None:
        self._loader, self._strategy, self._reader = loader, strategy, reader
        self.rng = SeparateRNG()
        may_overlap = share is False  # The user has said that the ranks have data of their own.
        if share is None and has_distributed_sampler(loader):
            share = False
        elif share is None and _is_indexed(loader):
            share = self._peek_agrees()
        if not may_overlap:
            require_own_indices(loader, strategy, share is not False, _peek)
        self._share = share  # If it is still None, each pass compares the first batches.
        self.indexed_loader = (
            _IndexedLoader(loader, self, strategy.rank) if share and _is_indexed(loader) else None
        )
        self.is_active: bool | None = None  # In the latest pass.

    def of(self, source: Iterable[Any], begun: bool = False) -> Iterator[Any]:
        """`source` reads the loader. In a pass that has `begun`, it may start at any batch."""
        if self._share is False:
            self._announce(False)
            return iter(source)
        self.rng.state = self._strategy.gather(self.rng.state)[0]
        if self.indexed_loader:
            self._announce(True)
            return self.rng.drawing(self.indexed_loader.batches())
        batches, share = self.rng.drawing(source), True
        if self._share is None:
            # A stream may be readable only once, so this is its real first batch.
            first = list(itertools.islice(batches, 1))
            share = all_equal(self._strategy.gather(_fingerprint(self._loader, first)))
            if begun and self.is_active is not None:
                share = self.is_active
            if not share:
                with self.rng.in_use():
                    _reseed_for(self._strategy.rank)
            if not share and self.is_active is None:  # Only in a run's first pass.
                require_own_indices(self._loader, self._strategy, False, _peek)
                first = require_own_labels(first, batches, self._strategy)
            batches = itertools.chain(first, batches)
        self._announce(share)
        return map(self._shard_of, batches) if share else batches

    def rows(self, samples: int) -> slice | None:
        cuts = cut_rows(samples, self._strategy.size, self._reader.group or 1)
        return cuts[self._strategy.rank] if self._strategy.rank < len(cuts) else None

    def _shard_of(self, data: Any) -> Any:
        batch = self._reader.read(data, checked=False)
        batch.cut(self._strategy.size)  # Raises if it cannot be cut.
        rows = self.rows(batch.samples)
        return NO_SHARD if rows is None else batch.take(rows)

    def _announce(self, share: bool) -> None:
        if share != self.is_active:
            logger.info(
                "Each rank takes its share of every batch"
                if share
                else "The ranks have data of their own, so the batch size is per rank"
            )
        self.is_active = share

    def _peek_agrees(self) -> bool:
        """Compares the ranks' first batches, drawn with the same seeds and then put back."""
        first = _peek(self._loader)
        if all_equal(self._strategy.gather(first)):
            return True
        # What differs between two tries on one rank is augmentation that we cannot seed.
        steady = [a if a == b else None for a, b in zip(first, _peek(self._loader), strict=False)]
        columns = itertools.zip_longest(*self._strategy.gather(steady), fillvalue="absent")
        comparable = [column for column in columns if None not in column]
        if not all(map(all_equal, comparable)):
            return False
        if len(comparable) == 1:  # Only the length.
            raise ValueError(
                "Cannot tell whether the ranks read the same data, since the loader's first batch "
                "is never the same twice. Pass `share_batches=True` if they do, or else False."
            )
        return True


class _IndexedLoader:
    """A DataLoader's copy that loads only this rank's samples. It is that copy's batch sampler."""

    def __init__(self, loader: Any, sharding: Sharding, rank: int) -> None:
        self._batches, self._sharding = loader.batch_sampler, sharding
        self._rank = rank
        self._has_shard: deque[bool] = deque()
        self._loader = copy.copy(loader)
        vars(self._loader).update(
            batch_sampler=self,
            worker_init_fn=functools.partial(_start_worker, self._rank, loader.worker_init_fn),
            in_order=True,
            _iterator=None,
        )

    def batches(self) -> Iterator[Any]:
        for batch in self._loader:
            yield batch if self._has_shard.popleft() else NO_SHARD

    def __iter__(self) -> Iterator[list[int]]:
        self._has_shard.clear()
        iterator = iter(self._batches)
        first = list(itertools.islice(iterator, 1))
        order = SeparateRNG()  # All ranks draw one order, but each its own augmentation.
        _reseed_for(self._rank)
        for indices in map(list, itertools.chain(first, order.drawing(iterator))):
            rows = self._sharding.rows(len(indices))
            self._has_shard.append(rows is not None)
            yield indices[rows or slice(1)]  # An empty batch could not be collated.


def _is_indexed(loader: Any) -> bool:
    """Whether `loader` is a plain DataLoader that can be read again, and by any indices."""
    return (
        getattr(type(loader), "__iter__", None) is DataLoader.__iter__
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, IterableDataset)
        and not any(isinstance(sampler, Iterator) for sampler in samplers_of(loader))
    )


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _reseed_for(rank: int) -> None:
    """From one random state on all ranks, gives each a state of its own."""
    if rank:
        _seed(int(torch.randint(2**62, (), device="cpu")) + rank)


def _start_worker(rank: int, users_own: Any, worker: int) -> None:
    _reseed_for(rank)
    if users_own is not None:
        users_own(worker)


def _peek(loader: Any) -> list[str]:
    loader = copy.copy(loader)
    vars(loader).update(persistent_workers=False, in_order=True, _iterator=None)
    with generators_restored(loader), SeparateRNG().in_use():
        _seed(0)
        first = list(itertools.islice(loader, 1))
    return _fingerprint(loader, first)


def _fingerprint(loader: Any, batch: Any) -> list[str]:
    return [str(operator.length_hint(loader)), *fingerprint(batch)]
