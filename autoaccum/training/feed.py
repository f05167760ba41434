"""Reads a loader epoch by epoch, and finds its place again after a restart."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from autoaccum.memory.planner import is_count
from autoaccum.memory.policy import ceil_div
from autoaccum.step.snapshot import RandomState
from autoaccum.step.workspace import Workspace
from autoaccum.training.shares import NO_SHARE, Shares, generators_of, samplers_of

_END = object()


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def require_batches(loader: Any, argument: str, alone: bool) -> None:
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise TypeError(f"`{argument}` must be an iterable of batches, such as a DataLoader.")
    if alone and length_of(loader) == 0:
        raise ValueError(
            f"`{argument}` has no batches. Check that its data set is not empty, and that "
            "`drop_last=True` does not drop its only batch."
        )


class Feed:
    def __init__(
        self, loader: Any, space: Workspace, share: bool | None, batches_per_step: int | str = 1
    ) -> None:
        if batches_per_step != "all" and not is_count(batches_per_step):
            raise ValueError(
                f"batches_per_step={batches_per_step!r} is not a number of batches. Give an int of "
                '1 or more, or "all".'
            )
        self._loader, self._peers = loader, space.peers
        self._per_step = batches_per_step if isinstance(batches_per_step, int) else None
        self._shares = Shares(loader, space, share) if space.peers.size > 1 else None
        lengths = space.peers.gather(length_of(loader))
        self.epoch_steps: int | None = 1
        if self._per_step:
            self.epoch_steps = None if None in lengths else ceil_div(max(lengths), self._per_step)
        self._epoch_start: dict[str, Any] | None = None

    def batches(self) -> Iterator[Any]:
        return (batch for batch in self._shares or self._loader if batch is not NO_SHARE)

    def steps(self, epoch: int, skip: int = 0) -> Iterator[Iterable[Any]]:
        """The batches of each optimizer step. They must be read before the next are asked for."""
        for owner in (self._loader, *samplers_of(self._loader)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        if skip:
            batches = self._replay(skip)
        else:
            self._epoch_start = self._read_state()
            batches = iter(self._shares or self._loader)
        while True:
            first = next(batches, _END)
            if not self._peers.vote(first is not _END)[0]:
                break
            if self._per_step == 1:
                yield () if first is _END or first is NO_SHARE else (first,)
            else:
                group = itertools.islice(itertools.chain([first], batches), self._per_step)
                yield (batch for batch in group if batch is not _END and batch is not NO_SHARE)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch_start": self._epoch_start, "now": self._read_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch_start = state["epoch_start"]
        self._restore_state(state["now"])

    def _replay(self, steps: int) -> Iterator[Any]:
        """Draws the same order again and reads up to where the run stopped."""
        assert self._epoch_start is not None
        now = RandomState()
        self._restore_state(self._epoch_start)
        batches = iter(self._shares or self._loader)
        for _ in itertools.islice(batches, self._per_step and steps * self._per_step):
            pass
        now.restore()
        return batches

    def _read_state(self) -> dict[str, Any]:
        return {
            "random": RandomState().state,
            "shared": self._shares and self._shares.chance.state.state,
            "generators": [generator.get_state() for generator in generators_of(self._loader)],
        }

    def _restore_state(self, state: dict[str, Any]) -> None:
        RandomState.of(state["random"]).restore()
        if self._shares:
            self._shares.chance.state = RandomState.of(state["shared"] or state["random"])
        for generator, saved in zip(generators_of(self._loader), state["generators"], strict=False):
            generator.set_state(saved)
