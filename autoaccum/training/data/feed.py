"""Reads a loader epoch by epoch, and finds its place again after a restart."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from autoaccum.accumulator import Accumulator
from autoaccum.arguments import is_count
from autoaccum.planning.policy import ceil_div
from autoaccum.rollback.rng import RNGState
from autoaccum.training.data.bookmark import Bookmark, Place
from autoaccum.training.data.interrupts import Interrupts
from autoaccum.training.data.shares import NO_SHARE, Shares, generators_of, samplers_of

_END = object()


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _require_batches(loader: Any, argument: str, alone: bool) -> None:
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise TypeError(f"`{argument}` must be an iterable of batches, such as a DataLoader.")
    if alone and _length_of(loader) == 0:
        raise ValueError(
            f"`{argument}` has no batches. Check that its data set is not empty, and that "
            "`drop_last=True` does not drop its only batch."
        )


class Feed:
    def __init__(
        self,
        loader: Any,
        argument: str,
        accumulator: Accumulator,
        share: bool | None,
        batches_per_step: int | str = 1,
    ) -> None:
        strategy = accumulator.strategy
        _require_batches(loader, argument, alone=strategy.size == 1)
        if batches_per_step != "all" and not is_count(batches_per_step):
            raise ValueError(
                f"batches_per_step={batches_per_step!r} is not a number of batches. Give an int of "
                '1 or more, or "all".'
            )
        self._loader, self._argument = loader, argument
        self._per_step = None if batches_per_step == "all" else int(batches_per_step)
        self._shares = (
            Shares(loader, strategy, accumulator.reader, share) if strategy.size > 1 else None
        )
        lengths: list[Any] = strategy.gather(_length_of(loader))
        self.epoch_steps: int | None = 1
        if self._per_step:
            self.epoch_steps = None if None in lengths else ceil_div(max(lengths), self._per_step)
        self.bookmark = Bookmark(loader, strategy.size)
        self._is_resuming = False
        self._epoch_start: dict[str, Any] | None = None
        self._has_read = False
        self._read_too_far = False

    def require_rereading(self) -> None:
        if inspect.isgenerator(self._loader):
            raise ValueError(
                f"`{self._argument}` is a generator, which can be read only once, and this run "
                "needs it again. Use a list or a DataLoader."
            )

    @contextlib.contextmanager
    def one_pass(self) -> Iterator[Iterator[Any]]:
        """All batches. The loader's generators, which another may share, are put back after."""
        states = [(generator, generator.get_state()) for generator in generators_of(self._loader)]
        try:
            yield (batch for batch in self._shares or self._loader if batch is not NO_SHARE)
        finally:
            for generator, state in states:
                generator.set_state(state)

    def steps(
        self, epoch: int, skip: int, interrupts: Interrupts
    ) -> Iterator[Iterable[Any] | None]:
        """The batches of each optimizer step, and then None for ever. They must be read before
        the next are asked for."""
        # A step over the whole data set is too long to wait for.
        batches = interrupts.watching(self._epoch(epoch, skip), to_the_end=bool(self._per_step))
        while True:
            self.bookmark.commit()
            first = next(batches, _END)
            if first is _END:
                yield None
            elif self._per_step == 1:
                yield () if first is NO_SHARE else (first,)
            else:
                group = itertools.islice(itertools.chain([first], batches), self._per_step)
                yield (batch for batch in group if batch is not NO_SHARE)

    def take_back(self, epoch: int, epoch_step: int) -> None:
        """Forgets what was read for a step that did not finish."""
        self.bookmark.take_back()
        if epoch_step:
            self._read_too_far = True
        elif self._epoch_start and self._epoch_start["epoch"] == epoch:
            self._restore_state(self._epoch_start)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch_steps": self.epoch_steps,
            "epoch_start": self._epoch_start,
            "now": self._read_state(),
            "read_too_far": self._read_too_far,
            "place": self.bookmark.state_dict(),
            "sharing": self._shares and self._shares.is_sharing,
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
        self._restore_state(state["now"])
        self.bookmark.load_state_dict(state.get("place"))
        self._is_resuming = True
        if self._shares:
            self._shares.is_sharing = state.get("sharing")

    def _epoch(self, epoch: int, skip: int) -> Iterator[Any]:
        """Draws the order of an epoch, again if it has begun, and reads past `skip` steps."""
        done = skip * (self._per_step or math.inf) if skip else 0
        place = self._place_in(epoch, done)
        self._set_epoch(epoch)
        now = self._read_state()
        start = self._epoch_start = (self._epoch_start if skip else None) or now | {"epoch": epoch}
        try:
            if epoch and not self._has_read and getattr(self._loader, "persistent_workers", False):
                self._start_workers()
            self._has_read = True
            self._restore_state(start)
            source = self.bookmark.reading(epoch, place)
            batches = self._shares.of(source, begun=bool(skip)) if self._shares else iter(source)
            left = done - place.batches if place else done
            for _ in itertools.islice(batches, None if left == math.inf else int(left)):
                pass
        finally:
            if skip and self._read_too_far:  # The loader's own generators are right as replayed.
                RNGState.of(now["random"]).restore()
            elif skip:
                self._restore_state(now)
        self._read_too_far = False
        yield from batches

    def _place_in(self, epoch: int, batches: float) -> Place | None:
        """Where the loader can go on from, if its own state has been saved in this epoch."""
        place = self.bookmark.before(epoch, batches)
        is_resuming, self._is_resuming = self._is_resuming, False
        if place is None or not is_resuming:
            return None
        self._has_read = True
        if place.epoch == epoch:
            return place
        now = self._read_state()
        try:
            self._set_epoch(place.epoch)
            self.bookmark.finish_epoch(place)
        finally:
            self._restore_state(now)
        return None

    def _set_epoch(self, epoch: int) -> None:
        for owner in (self._loader, *samplers_of(self._loader)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)

    def _start_workers(self) -> None:
        """Their start draws a seed, as it did in the first epoch."""
        shares = self._shares
        next(iter(shares if shares and shares.has_own_loader else self._loader), None)

    def _read_state(self) -> dict[str, Any]:
        return {
            "random": RNGState().state,
            "shared": self._shares and self._shares.rng.state.state,
            "generators": [generator.get_state() for generator in generators_of(self._loader)],
        }

    def _restore_state(self, state: dict[str, Any]) -> None:
        # One process draws its order from the global generators, where ranks had a shared one.
        RNGState.of((not self._shares and state["shared"]) or state["random"]).restore()
        if self._shares:
            self._shares.rng.state = RNGState.of(state["shared"] or state["random"])
        for generator, saved in zip(generators_of(self._loader), state["generators"], strict=False):
            generator.set_state(saved)
