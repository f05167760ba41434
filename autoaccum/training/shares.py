"""Gives each rank its share of every batch, unless the user has shared the data out already."""

import contextlib
import copy
import hashlib
import itertools
import logging
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from autoaccum.step.batches import cut_rows
from autoaccum.step.containers import map_leaves
from autoaccum.step.snapshot import RandomState
from autoaccum.step.workspace import Workspace

logger = logging.getLogger("autoaccum")

NO_SHARE = object()  # Stands for a batch with fewer samples than there are ranks.


def samplers_of(loader: Any) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    found = (getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None))
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def generators_of(loader: Any) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in (loader, *samplers_of(loader)))
    return list({id(g): g for g in found if isinstance(g, torch.Generator)}.values())


class Chance:
    """A random state of its own, which dropout on one rank cannot put out of step with another."""

    def __init__(self) -> None:
        self.state = RandomState()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        outer = RandomState()
        self.state.restore()
        try:
            yield
        finally:
            self.state = RandomState()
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


class Shares:
    """An iterable over this rank's part of each of a loader's batches."""

    def __init__(self, loader: Iterable[Any], space: Workspace, share: bool | None) -> None:
        self._loader, self._space = loader, space
        self.chance = Chance()
        self._cut = self._is_same_everywhere() if share is None else share
        logger.info(
            "Each rank takes its share of every batch"
            if self._cut
            else "The ranks have data of their own, so the batch size is per rank"
        )
        self._by_index = isinstance(loader, DataLoader) and loader.batch_sampler is not None
        self._by_index &= not isinstance(getattr(loader, "dataset", None), IterableDataset)
        if self._cut and self._by_index:  # So that a rank loads only its own samples.
            own: Any = copy.copy(loader)
            vars(own).update(
                batch_sampler=_IndexShares(own.batch_sampler, self),
                collate_fn=_Collate(own.collate_fn),
                _iterator=None,
            )
            self._loader = own

    def __iter__(self) -> Iterator[Any]:
        if not self._cut:
            return iter(self._loader)
        self.chance.state = self._space.peers.gather(self.chance.state)[0]
        batches = self.chance.drawing(self._loader)
        if self._by_index:
            return (NO_SHARE if batch is None else batch for batch in batches)
        return map(self._share_of, batches)

    def rows(self, samples: int) -> slice | None:
        peers = self._space.peers
        cuts = cut_rows(samples, peers.size, self._space.group)
        return cuts[peers.rank] if peers.rank < len(cuts) else None

    def _share_of(self, data: Any) -> Any:
        batch = self._space.batch(data)
        batch.cut(self._space.peers.size)  # Raises if it cannot be cut.
        rows = self.rows(batch.samples)
        return NO_SHARE if rows is None else batch.take(rows)

    def _is_same_everywhere(self) -> bool:
        """Compares the ranks' first batches, drawn with the same seeds and then put back."""
        loader = self._loader
        if any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(loader)):
            prints: list[Any] = [[self._space.peers.rank]] * 2
        elif isinstance(loader, Iterator):
            first = list(itertools.islice(self.chance.drawing(loader), 1))
            self._loader = itertools.chain(first, loader)
            prints = [_fingerprint(first)] * 2
        else:
            prints = [_peek(loader), _peek(loader)]
        # What differs between two tries on one rank is augmentation that we cannot seed.
        steady = [a if a == b else None for a, b in zip(*prints, strict=False)]
        everyone = self._space.peers.gather(steady)
        columns = itertools.zip_longest(*everyone, fillvalue="absent")
        return all(len(set(column) - {None}) <= 1 for column in columns)


class _IndexShares:
    def __init__(self, batches: Iterable[list[int]], shares: Shares) -> None:
        self._batches, self._shares = batches, shares

    def __iter__(self) -> Iterator[list[int]]:
        # After the first batch, augmentation has used a different amount of chance on each rank.
        iterator = iter(self._batches)
        first = list(itertools.islice(iterator, 1))
        for indices in itertools.chain(first, Chance().drawing(iterator)):
            rows = self._shares.rows(len(indices))
            yield [] if rows is None else indices[rows]


class _Collate:
    def __init__(self, collate: Any) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> Any:
        return self._collate(samples) if len(samples) else None


def _peek(loader: Any) -> list[str]:
    states = [(generator, generator.get_state()) for generator in generators_of(loader)]
    if isinstance(loader, DataLoader):
        loader = copy.copy(loader)
        vars(loader).update(persistent_workers=False, _iterator=None)
    with Chance().in_use():
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        first = list(itertools.islice(loader, 1))
    for generator, state in states:
        generator.set_state(state)
    return _fingerprint(first)


def _fingerprint(batch: Any) -> list[str]:
    digests = []

    def digest(leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray):
            digests.append(hashlib.sha256(leaf.tobytes()).hexdigest())
        else:
            digests.append(
                repr(leaf) if isinstance(leaf, str | int | float) else type(leaf).__name__
            )

    map_leaves(digest, batch)
    return digests
