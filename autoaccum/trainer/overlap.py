"""Compares batches by digests, and refuses ranks whose data overlap without being the same."""

import copy
import hashlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from autoaccum.batch.containers import leaves_in, map_leaves, on_host
from autoaccum.batch.layout import has_rows
from autoaccum.distributed.samplers import samplers_of
from autoaccum.distributed.strategy import Strategy

_ENOUGH_ROWS = 64  # Of labels that are equal on all ranks, for that to be no accident.
_MOST_BATCHES = 32
_FEWEST_CHANGES = 4  # From one label to the next. Shards of data that is sorted by class have few.
_SAMPLES_COMPARED = 8
_READ_ALL = (BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler)


def copied(leaf: Any) -> Any:
    """A loader may refill a batch's memory when it gives the next."""
    if isinstance(leaf, Tensor):
        if leaf.is_pinned():  # `clone` would unpin it, and its upload would no longer overlap.
            return torch.empty_like(leaf, pin_memory=True).copy_(leaf)
        return leaf.clone()
    # Graphs, packed sequences and the user's own batch classes have `to`.
    is_data = isinstance(leaf, np.ndarray) or hasattr(leaf, "to")
    return copy.deepcopy(leaf) if is_data and not isinstance(leaf, nn.Module) else leaf


def fingerprint(batch: Any) -> list[str]:
    """A digest of each value in the batch."""
    digests, opened = [], set()

    def digest(value: Any) -> None:
        for leaf in leaves_in(value):
            if isinstance(leaf, Tensor):
                leaf = leaf.detach().cpu().to_dense().flatten().contiguous()
                leaf = leaf.view(torch.uint8).numpy()
            if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
                digest(leaf.tolist())
            elif hasattr(leaf, "tobytes"):  # Arrays and images.
                digests.append(hashlib.sha256(leaf.tobytes()).hexdigest())
            elif isinstance(leaf, str | bytes | int | float):
                digests.append(repr(leaf))
            elif id(leaf) not in opened and not callable(leaf):  # Such as the user's own class.
                opened.add(id(leaf))
                digest(getattr(leaf, "__dict__", ()))

    digest(batch)
    return digests


def rows_by_field(batch: Any) -> list[list[str]]:
    """For each tensor or array in the batch, a digest of each of its first rows."""
    return [
        ["".join(fingerprint(row)) for row in on_host(array[:_ENOUGH_ROWS])]
        for array in leaves_in(batch)
        if has_rows(array)
    ]


def all_equal(values: Sequence[Any]) -> bool:
    return all(value == values[0] for value in values)


def require_own_labels(first: list[Any], rest: Iterator[Any], strategy: Strategy) -> list[Any]:
    """For ranks whose first batches differ. Raises if a field is the same on all of them.

    A few labels may be equal by chance, so it reads on while some are. It gives what it has read.
    """
    batches, equal = list(first), dict[int, list[list[str]]]()  # Each batch's rows, by field.
    for number in range(_MOST_BATCHES):
        ranks = strategy.gather(rows_by_field(batches[-1]) if len(batches) > number else None)
        if None in ranks:  # Some rank has no more.
            break
        equal = {
            field: [*equal.get(field, ()), rows[0]]
            for field, rows in enumerate(zip(*ranks, strict=False))
            if all_equal(rows) and (field in equal or not number)
        }
        most = max((sum(map(len, rows)) for rows in equal.values()), default=0)
        if not equal or (number and most >= _ENOUGH_ROWS):
            break
        batches[-1] = map_leaves(copied, batches[-1])
        batches += itertools.islice(rest, 1)
    if any(map(_are_labels, equal.values())):
        raise ValueError(
            "The ranks' batches have equal labels and different inputs, as when all read the same "
            "samples and each augments them in its own way. Each sample would then count once for "
            "each rank. Pass `share_batches=True` to share every batch out, or "
            "`share_batches=False` if the ranks do have data of their own."
        )
    return batches


def _are_labels(batches: list[list[str]]) -> bool:
    """A field that is the same in every batch, such as positions, says nothing about samples."""
    changes = sum(itertools.starmap(operator.ne, itertools.pairwise(itertools.chain(*batches))))
    return changes >= _FEWEST_CHANGES and (len(batches) == 1 or not all_equal(batches))


def require_own_indices(
    loader: Any, strategy: Strategy, is_shared: bool, peek: Callable[[Any], list[str]]
) -> None:
    """Raises if the ranks draw from different subsets of one data set, and those overlap, or if
    each goes through all of it in an order of its own. `peek` digests a loader's first batch."""
    places, indices, length = _pool_of(loader)
    reads_all = not is_shared and all(
        type(sampler) in _READ_ALL and not getattr(sampler, "replacement", False)
        for sampler in samplers_of(loader)
    )
    lengths, digests, read = zip(
        *strategy.gather((length, fingerprint(indices), reads_all)), strict=True
    )
    if not all(lengths) or not all_equal(lengths) or (all_equal(digests) and not all(read)):
        return
    pools = strategy.gather(np.unique(indices))
    values, counts = np.unique(np.concatenate(pools), return_counts=True)
    if counts.sum() - len(values) < strategy.size:  # A few repeats pad shards to one length.
        return
    pair = [rank for rank, pool in enumerate(pools) if values[counts.argmax()] in pool][:2]
    common = np.intersect1d(pools[pair[0]], pools[pair[1]])
    # Each rank may have its own data under the same indices, so two of them compare samples.
    tries: list[list[str]] = [[], []]
    if strategy.rank in pair:
        chosen = [int(places[np.argmax(indices == index)]) for index in common[:_SAMPLES_COMPARED]]
        tries = [peek(_loader_of(loader, chosen)) for _ in tries]
    ours, theirs = operator.itemgetter(*pair)(strategy.gather(tries))
    # What differs between two tries on one rank is augmentation that we cannot seed.
    if any(a == b != c == d for a, b, c, d in zip(*ours, *theirs, strict=False)):
        return
    if all_equal(digests):
        raise ValueError(
            "Every rank reads the whole data set in an order of its own, so each sample would "
            "count once for each rank. Give the loader's generator the same seed on all ranks, "
            "or use a DistributedSampler. If this is meant, pass `share_batches=False`."
        )
    raise ValueError(
        f"The ranks' subsets of one data set differ, but those of ranks {pair[0]} and {pair[1]} "
        f"share {len(common)} indices. One rank would train on what another holds out. Seed the "
        "split, as in `random_split(data, lengths, generator=torch.Generator().manual_seed(0))`. "
        "If the overlap is meant, pass `share_batches=False`."
    )


def _pool_of(loader: Any) -> tuple[np.ndarray, np.ndarray, int]:
    """What a loader draws from: places in its data set, their indices in the one behind any
    `Subset`s, and the length of that one, which is 0 where it is unknown."""
    dataset: Any = getattr(loader, "dataset", None)
    is_indexed = isinstance(loader, DataLoader) and not isinstance(dataset, IterableDataset)
    if not is_indexed or loader.batch_sampler is None or not hasattr(dataset, "__len__"):
        return np.arange(0), np.arange(0), 0
    chosen = [s.indices for s in samplers_of(loader) if isinstance(s, SubsetRandomSampler)]
    # A whole data set may be vast, and its first indices stand for the rest.
    count = len(dataset) if isinstance(dataset, Subset) else min(len(dataset), _ENOUGH_ROWS)
    indices = places = np.asarray(chosen[0]) if chosen else np.arange(count)
    while isinstance(dataset, Subset) and indices.dtype.kind in "iu":
        dataset, indices = dataset.dataset, np.asarray(dataset.indices)[indices]
    return places, indices, operator.length_hint(dataset) if indices.dtype.kind in "iu" else 0


def _loader_of(loader: Any, places: list[int]) -> DataLoader[Any]:
    """In a worker if the loader has any, since a data set may open files that forks would share."""
    return DataLoader(
        loader.dataset,
        batch_sampler=[places],
        num_workers=min(loader.num_workers, 1),
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
