"""Keeps the place of a loader that has `state_dict` and `load_state_dict`.

The state is taken before a batch, and that batch is read again on resuming. So a loader is never
given the state of a finished epoch, which each kind reads differently, and one that draws its order
only when first asked does so with the epoch's random state.
"""

import io
import itertools
import logging
import operator
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from autoaccum.batch.containers import children, map_leaves, rebuilt
from autoaccum.training.checkpoint.storage import storable

logger = logging.getLogger("autoaccum")

_ARRAY = "autoaccum.ndarray"
_END = object()


class Place(NamedTuple):
    epoch: int
    batches: int  # Of that epoch, before this place.
    stride: int  # Always 1, except in stored checkpoints.
    state: bytes  # Pickled, as the quickest deep copy. It is never stored so.


class Bookmark:
    def __init__(self, loader: Any, ranks: int) -> None:
        self._loader, self._ranks = loader, ranks
        self._is_on = False
        self._latest: Place | None = None
        self._committed: Place | None = None  # As of the last finished step.

    def switch_on(self) -> None:
        loader = self._loader
        is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        # Loading a state restarts persistent workers, whose new seed shifts the sampler's order.
        reseeds = getattr(loader, "persistent_workers", False) and not isinstance(
            getattr(loader, "dataset", None), IterableDataset
        )
        self._is_on = is_stateful and getattr(loader, "in_order", True) and not reseeds

    def commit(self) -> None:
        self._committed = self._latest

    def take_back(self) -> None:
        self._latest = self._committed

    def before(self, epoch: int, batches: float) -> Place | None:
        """The place from which to reach that point, in its epoch or the one before."""
        place = self._latest
        if place and not (epoch - 1, 0) < (place.epoch, place.batches) < (epoch, batches):
            place = None
        self._latest = self._committed = place
        return place

    def finish_epoch(self, place: Place) -> None:
        """Lets the loader do what it does at an epoch's end."""
        self._load(place)
        for _ in itertools.islice(self._loader, place.stride + 1):
            pass

    def reading(self, epoch: int, place: Place | None) -> Iterable[Any]:
        """The epoch's batches from `place` on, or else from its start."""
        return self._noting_places(epoch, place) if self._is_on else self._loader

    def state_dict(self) -> dict[str, Any] | None:
        if self._latest is None:
            return None
        try:
            state = storable(map_leaves(_packed, pickle.loads(self._latest.state)), "state_dict()")
        except (TypeError, ValueError) as error:
            self._give_up(error)
            return None
        return self._latest._asdict() | {"state": state, "set_up": self._set_up()}

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        self._latest = None
        if saved and self._is_on and saved["set_up"] == self._set_up():
            state = pickle.dumps(_unpacked(saved["state"]))
            self._latest = Place(saved["epoch"], saved["batches"], saved["stride"], state)

    def _noting_places(self, epoch: int, start: Place | None) -> Iterator[Any]:
        if start:
            self._load(start)
        first = start.batches if start else 0
        batches = iter(self._loader)
        for index in itertools.count(first):
            place = self._take_place(epoch, index) if index > first and self._is_on else None
            if (batch := next(batches, _END)) is _END:
                return
            self._latest = place or self._latest
            yield batch
            del batch

    def _take_place(self, epoch: int, batches: int) -> Place | None:
        try:
            state = self._loader.state_dict()
            copy = pickle.dumps(state)
        except Exception as error:  # Wrappers have the method, whatever they wrap.
            self._give_up(error)
            return None
        return None if state is None else Place(epoch, batches, 1, copy)

    def _load(self, place: Place) -> None:
        self._loader.load_state_dict(pickle.loads(place.state))

    def _give_up(self, error: Exception) -> None:
        self._is_on, self._latest, self._committed = False, None, None
        logger.warning(
            "A resumed run will read its epoch again, as the loader's state cannot be saved. %s",
            error,
        )

    def _set_up(self) -> list[Any]:
        """What a state is good for."""
        loader = self._loader
        sizes = (getattr(loader, name, None) for name in ("num_workers", "batch_size"))
        return [type(loader).__name__, self._ranks, operator.length_hint(loader), *map(str, sizes)]


def _packed(leaf: Any) -> Any:
    """A checkpoint would turn an array into a list."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    np.save(file := io.BytesIO(), leaf, allow_pickle=False)
    return {_ARRAY: file.getvalue()}


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        return np.load(io.BytesIO(value[_ARRAY]), allow_pickle=False)
    items = children(value)
    return value if items is None else rebuilt(value, [_unpacked(item) for _, item in items])
