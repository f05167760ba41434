"""Reads a loader epoch by epoch, and finds its place again after a restart."""

import inspect
import io
import itertools
import logging
import math
import operator
import pickle
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from autoaccum.accumulator import Accumulator
from autoaccum.batch.containers import children, map_leaves, rebuilt
from autoaccum.distributed.samplers import samplers_of, without_padding
from autoaccum.rollback.rng import RNGState
from autoaccum.trainer.clock import Interrupts
from autoaccum.trainer.overlap import copied, fingerprint, rows_by_field
from autoaccum.trainer.sharding import NO_SHARD, Sharding, generators_of
from autoaccum.trainer.storage import storable
from autoaccum.types import is_count

logger = logging.getLogger("autoaccum")

_ARRAY = "autoaccum.ndarray"
_END = object()
_GOES_ON = (
    "`%s` starts with another batch than it did before, so the resumed run skips none of it. To "
    "go on from a saved place, give it `state_dict` and `load_state_dict` methods."
)


class DataIterator:
    """This rank's batches of a loader. `argument` is the loader's name in error messages."""

    def __init__(
        self,
        loader: Any,
        argument: str,
        accumulator: Accumulator,
        share: bool | None,
        batches_per_step: int | str = 1,
    ) -> None:
        strategy = accumulator.strategy
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"`{argument}` must be an iterable of batches, such as a DataLoader.")
        length = operator.length_hint(loader, -1) if hasattr(loader, "__len__") else -1
        if length == 0 and strategy.size == 1:
            raise ValueError(
                f"`{argument}` has no batches. Check that its data set is not empty, and that "
                "`drop_last=True` does not drop its only batch."
            )
        if batches_per_step != "all" and not is_count(batches_per_step):
            raise ValueError(
                f"batches_per_step={batches_per_step!r} is not a number of batches. Give an int of "
                '1 or more, or "all".'
            )
        self.loader, self._argument, self._strategy = loader, argument, strategy
        self._per_step = None if batches_per_step == "all" else int(batches_per_step)
        self._sharding = (
            Sharding(loader, strategy, accumulator.reader, share) if strategy.size > 1 else None
        )
        lengths = strategy.gather(length)
        self.epoch_steps: int | None = 1
        if self._per_step:
            self.epoch_steps = None if -1 in lengths else math.ceil(max(lengths) / self._per_step)
        self.loader_state = LoaderState(loader, strategy.size)
        self._epoch_start: dict[str, Any] | None = None  # The random state that drew the order.
        self._is_resuming = False
        self._workers_started = False
        self._read_too_far = False  # Whether batches were read for a step that did not finish.
        self._may_go_on = False  # Whether it may not give the same batches when it is read again.

    def keep_place(self) -> None:
        """For a run that saves checkpoints."""
        self.loader_state.switch_on()
        self._may_go_on = operator.length_hint(self.loader, -1) == -1

    def require_rereading(self) -> None:
        if inspect.isgenerator(self.loader):
            raise ValueError(
                f"`{self._argument}` is a generator, which can be read only once, and this run "
                "needs it again. Use a list or a DataLoader."
            )

    def __iter__(self) -> Iterator[Any]:
        """All batches, outside any epoch of training."""
        loader = without_padding(self.loader, self._strategy)
        batches = self._sharding.of(loader) if self._sharding else loader
        yield from (batch for batch in batches if batch is not NO_SHARD)

    def steps(self, epoch: int, skip: int, interrupts: Interrupts) -> Iterator[Any]:
        """The batches of each optimizer step after the first `skip`, and then None for ever.

        A step's batches come as a list, or under `batches_per_step="all"` as an iterator.
        """
        state, size = self.loader_state, self._per_step
        with interrupts.reading():
            batches = self._start_epoch(epoch, skip)
            for first in batches:
                if size == 1:
                    yield [] if first is NO_SHARD else [first]
                elif size:
                    yield self._listed(itertools.chain([first], batches), size)
                else:
                    stream = interrupts.until_signal(itertools.chain([first], batches))
                    yield (batch for batch in stream if batch is not NO_SHARD)
                state.committed = state.latest
        yield from itertools.repeat(None)

    def no_batches(self) -> Iterable[Any]:
        """A step of a rank whose data has ended, in the form that the other ranks' steps have."""
        return [] if self._per_step else iter(())

    def roll_back(self, epoch: int, epoch_step: int) -> None:
        """Forgets what was read for a step that did not finish."""
        self.loader_state.latest = self.loader_state.committed
        if epoch_step:
            self._read_too_far = True
        elif self._epoch_start and self._epoch_start["epoch"] == epoch:
            self._set_random_state(self._epoch_start)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch_steps": self.epoch_steps,
            "epoch_start": self._epoch_start,
            "now": self._random_state(),
            "read_too_far": self._read_too_far,
            "place": self.loader_state.state_dict(),
            "sharing": self._sharding and self._sharding.is_active,
        }

    def require_same_epoch(self, state: dict[str, Any]) -> None:
        """Steps of another size would find the wrong place in an epoch that has begun."""
        before = state.get("epoch_steps")
        if before and self.epoch_steps and before != self.epoch_steps:
            raise ValueError(
                f"The checkpoint is from the middle of an epoch of {before} steps, but an epoch "
                f"now has {self.epoch_steps}. Keep the data and the batch size until an epoch has "
                "ended, or give `Checkpoints` a new folder."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch_start, self._read_too_far = state["epoch_start"], state["read_too_far"]
        self._set_random_state(state["now"])
        self.loader_state.load_state_dict(state.get("place"))
        self._is_resuming = True
        if self._sharding:
            self._sharding.is_active = state.get("sharing")

    def _listed(self, batches: Iterator[Any], size: int) -> list[Any]:
        """A loader may refill a batch's memory, so each is copied before the next is read."""
        in_memory = isinstance(self.loader, list | tuple)
        return [
            batch if in_memory or number == size else map_leaves(copied, batch)
            for number, batch in enumerate(itertools.islice(batches, size), start=1)
            if batch is not NO_SHARD
        ]

    def _start_epoch(self, epoch: int, skip: int) -> Iterator[Any]:
        """Draws the order of an epoch, again if it has begun, and reads past `skip` steps."""
        done = min(skip * (self._per_step or sys.maxsize), sys.maxsize)
        position = self._resume_position(epoch, done)
        self._set_epoch(epoch)
        now, sharding = self._random_state(), self._sharding
        start = self._epoch_start = (self._epoch_start if skip else None) or now | {"epoch": epoch}
        try:
            persistent = getattr(self.loader, "persistent_workers", False)
            if persistent and epoch and not self._workers_started:
                # Starting them draws a seed, which an unbroken run does in its first epoch only.
                indexed = sharding and sharding.indexed_loader
                next(sharding.of(self.loader) if sharding and indexed else iter(self.loader), None)
            self._workers_started = True
            self._set_random_state(start)
            source = self.loader_state.read(epoch, position)
            is_another: list[bool] = []
            if self._may_go_on and not position:
                source = _noting_first(source, start, is_another)
            batches = sharding.of(source, begun=bool(skip)) if sharding else iter(source)
            for batch in itertools.islice(batches, done - (position.batches if position else 0)):
                if is_another:
                    logger.warning(_GOES_ON, self._argument)
                    batches = itertools.chain([batch], batches)
                    break
        finally:
            if skip and self._read_too_far:  # Skipping has left the loader's own generators right.
                RNGState.of(now["random"]).restore()
            elif skip:
                self._set_random_state(now)
        self._read_too_far = False
        return batches

    def _resume_position(self, epoch: int, done: int) -> "Position | None":
        """Where the loader can go on from, if its own state was saved in this epoch."""
        position = self.loader_state.before(epoch, done)
        is_resuming, self._is_resuming = self._is_resuming, False
        if position is None or not is_resuming:
            return None
        self._workers_started = True
        if position.epoch == epoch:
            return position
        # The state is from the last epoch's last batch. Let the loader finish that epoch.
        now = self._random_state()
        try:
            self._set_epoch(position.epoch)
            self.loader.load_state_dict(pickle.loads(position.state))
            for _ in itertools.islice(self.loader, position.stride + 1):
                pass
        finally:
            self._set_random_state(now)
        return None

    def _set_epoch(self, epoch: int) -> None:
        for owner in (self.loader, *samplers_of(self.loader)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)

    def _random_state(self) -> dict[str, Any]:
        return {
            "random": RNGState().state,
            "shared": self._sharding and self._sharding.rng.state.state,
            "generators": [generator.get_state() for generator in generators_of(self.loader)],
        }

    def _set_random_state(self, state: dict[str, Any]) -> None:
        # One process draws its order from the global generators, where ranks had a shared one.
        RNGState.of((not self._sharding and state["shared"]) or state["random"]).restore()
        if self._sharding:
            self._sharding.rng.state = RNGState.of(state["shared"] or state["random"])
        for generator, saved in zip(generators_of(self.loader), state["generators"], strict=False):
            generator.set_state(saved)


def _noting_first(
    source: Iterable[Any], start: dict[str, Any], is_another: list[bool]
) -> Iterator[Any]:
    """Keeps digests of a stream's first batch in its epoch's `start`, or compares it with those.

    A queue goes on by itself, so reading past the steps that are done would throw new data away.
    Augmentation may change the inputs, so one field that is as it was shows a stream that repeats.
    """
    for number, batch in enumerate(source):
        if not number:
            fields = [*rows_by_field(batch), fingerprint(batch)]
            before = start.setdefault("first_batch", fields)
            # A field whose rows are all alike, such as a mask, is the same in any batch.
            pairs = zip(fields, before, strict=False)
            if fields != before and not any(a == b and len(set(a)) > 1 for a, b in pairs):
                is_another.append(True)
        yield batch
        del batch


class Position(NamedTuple):
    epoch: int
    batches: int  # Of that epoch, before this position.
    state: bytes  # The loader's. It is pickled as the quickest deep copy, and never stored so.
    stride: int = 1  # The batches until the next position. Stored checkpoints may have more.


class LoaderState:
    """Keeps the position of a loader that has `state_dict` and `load_state_dict`.

    The state is taken before a batch, and that batch is read again on resuming. So a loader is
    never given the state of a finished epoch, which each kind of loader reads differently.
    """

    def __init__(self, loader: Any, ranks: int) -> None:
        self._loader, self._ranks = loader, ranks
        self._is_on = False
        self.latest: Position | None = None
        self.committed: Position | None = None  # As of the last finished step.

    def switch_on(self) -> None:
        loader = self._loader
        is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        # Loading a state restarts persistent workers, whose new seed shifts the sampler's order.
        reseeds = getattr(loader, "persistent_workers", False) and not isinstance(
            getattr(loader, "dataset", None), IterableDataset
        )
        self._is_on = is_stateful and getattr(loader, "in_order", True) and not reseeds

    def before(self, epoch: int, batches: int) -> Position | None:
        """The position from which to reach that point, in its epoch or the one before."""
        if self.latest and not (epoch - 1, 0) < self.latest[:2] < (epoch, batches):
            self.latest = None
        self.committed = self.latest
        return self.latest

    def read(self, epoch: int, start: Position | None) -> Iterable[Any]:
        """The epoch's batches from `start` on, or else from its first."""
        return self._read_and_track(epoch, start) if self._is_on else self._loader

    def state_dict(self) -> dict[str, Any] | None:
        if self.latest is None:
            return None
        try:
            state = storable(map_leaves(_packed, pickle.loads(self.latest.state)), "state_dict()")
        except (TypeError, ValueError) as error:
            self._switch_off(error)
            return None
        return self.latest._asdict() | {"state": state, "set_up": self._set_up()}

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        self.latest = None
        if saved and self._is_on and saved["set_up"] == self._set_up():
            state = pickle.dumps(_unpacked(saved["state"]))
            self.latest = Position(saved["epoch"], saved["batches"], state, saved["stride"])

    def _read_and_track(self, epoch: int, start: Position | None) -> Iterator[Any]:
        if start:
            self._loader.load_state_dict(pickle.loads(start.state))
        first, batches = start.batches if start else 0, iter(self._loader)
        for index in itertools.count(first):
            # Before its first batch, a loader may not have drawn its order yet.
            position = self._position(epoch, index) if index > first and self._is_on else None
            if (batch := next(batches, _END)) is _END:
                return
            self.latest = position or self.latest
            yield batch
            del batch

    def _position(self, epoch: int, batches: int) -> Position | None:
        try:
            state = self._loader.state_dict()
            return None if state is None else Position(epoch, batches, pickle.dumps(state))
        except Exception as error:  # A wrapper has `state_dict` even if what it wraps does not.
            self._switch_off(error)
            return None

    def _switch_off(self, error: Exception) -> None:
        self._is_on, self.latest, self.committed = False, None, None
        logger.warning(
            "A resumed run will read its epoch again, as the loader's state cannot be saved. %s",
            error,
        )

    def _set_up(self) -> list[Any]:
        """A saved state is used only if all of this is unchanged."""
        loader = self._loader
        sizes = (getattr(loader, name, None) for name in ("num_workers", "batch_size"))
        return [type(loader).__name__, self._ranks, operator.length_hint(loader), *map(str, sizes)]


def _packed(leaf: Any) -> Any:
    """`storable` would turn an array into a list, which the loader may not accept."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    np.save(file := io.BytesIO(), leaf, allow_pickle=False)
    return {_ARRAY: file.getvalue()}


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        return np.load(io.BytesIO(value[_ARRAY]), allow_pickle=False)
    items = children(value)
    return value if items is None else rebuilt(value, [_unpacked(item) for _, item in items])
