"""How ranks talk about a step: small votes on a side group, where bad news can always be told.

Every exchange begins with the same ballot. A rank that fails casts one, and the others hear it at
their next, wherever in the step that is.
"""

import contextlib
import datetime
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from autoaccum.batch.split import Batch
from autoaccum.memory.tracker import uncounted
from autoaccum.parallel.strategy import RankFailed, Recalled, Strategy, known_to_all

T = TypeVar("T")

MOST_NUMBERS = 59

_FINE, _REPLAN, _OUT_OF_MEMORY, _FATAL = range(4)
_STATUS, _PLACE, _AHEAD, _NUMBERS = 0, 1, 2, 5  # In a ballot. The two notices lie between.
# A failed rank waits this long to be heard. Then it exits, which stops the others too.
_PATIENCE = datetime.timedelta(seconds=60)

_side_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class _Fatal(BaseException):
    """Stops every rank. No `RuntimeError` on its way out, or its text could pass for an OOM's."""


class _Roll(NamedTuple):
    several: bool
    some_have: bool
    is_irregular: bool


class Distributed(Strategy):
    """What DDP and FSDP2 share."""

    def __init__(self, model: nn.Module) -> None:
        self.size, self.rank = dist.get_world_size(), dist.get_rank()
        self._synced = [m for m in model.modules() if isinstance(m, nn.SyncBatchNorm)]
        self.refuse_synced_layers()
        # On gloo, so that a vote needs no device memory and does not queue behind NCCL.
        if dist.group.WORLD not in _side_groups:
            _side_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_timeout())
        self._group = _side_groups[dist.group.WORLD]
        self._noticed = 0, 0
        self._is_regular = False  # Whether every rank had one batch in the last training step.
        self._is_ahead = False  # Whether this one has taken that for granted, and not yet voted.
        self._is_reducing = False  # From the last vote to the end of the gradients' reduction.
        self._early: _Roll | None = None  # The answer to the next step's roll call.

    def refuse_synced_layers(self) -> None:
        if self.size > 1 and any(layer.training for layer in self._synced):
            raise ValueError(
                "SyncBatchNorm communicates in forward, and would hang ranks whose splits differ. "
                "Keep plain BatchNorm and pass `batchnorm_group=`."
            )

    def roll_call(self, batches: int | None, trains: bool, can_repeat: bool = True) -> bool:
        """It is skipped after a regular step. The first vote shows if that was right."""
        early, self._early, self.is_settled = self._early, None, False
        self._is_ahead = trains and can_repeat and batches == 1 and self._is_regular
        if self._is_ahead:
            return False
        return (early or self._call_roll(batches, trains, can_repeat)).several

    def others_go_on(self) -> bool:
        roll = self._call_roll(0, trains=True)
        self._early = roll if roll.some_have else None
        return roll.some_have

    def next_batch(
        self, batch: Batch | None, read: Callable[[Any], Batch]
    ) -> tuple[bool, Batch | None]:
        return self._is_ahead or self.any(batch), batch

    def vote(self, *numbers: int, place: int = 0) -> list[int]:
        return list(map(int, self.ballots(numbers, place).max(0)))

    def ballots(self, numbers: Sequence[float], place: int = 0) -> np.ndarray:
        """A row for each rank with its `numbers`."""
        ballots = self._cast(_FINE, place, numbers)
        if status := ballots[:, _STATUS].max():
            raise RankFailed(bool(status == _OUT_OF_MEMORY))
        if (ballots[:, _PLACE] != float(place)).any():
            raise _Fatal(
                "The ranks are out of step. All must make the same calls, and under FSDP2 run the "
                "same layers and loss terms for every micro-batch. For branches inside one sharded "
                "module, call `model.set_reduce_scatter_unused_params(True)`."
            )
        return ballots[:, _NUMBERS : _NUMBERS + len(numbers)]

    def gather(self, value: T) -> list[T]:
        self.vote(place=1)
        return self._gather(value)

    def confirm(self) -> None:
        if not self.is_settled:
            self.vote()

    def call_off(self, out_of_memory: bool) -> None:
        self._cast(_OUT_OF_MEMORY if out_of_memory else _REPLAN)

    def noticed(self) -> tuple[int, int]:
        return self._noticed

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except _Fatal as fatal:
            raise known_to_all(RuntimeError(str(fatal))) from None
        except BaseException as error:
            if self._is_reducing:  # The others are in the reduction, and cannot hear a vote.
                self._is_reducing = False
                known_to_all(error)
            if not getattr(error, "known_to_all_ranks", False):
                known_to_all(error)
                with contextlib.suppress(_Fatal, RuntimeError):  # The others may be gone already.
                    self._cast(_FATAL, cause=f"{type(error).__name__}: {error}")
            raise

    def _call_roll(self, batches: int | None, trains: bool, can_repeat: bool = True) -> _Roll:
        several = batches is None or batches > 1
        answers = self.vote(several, batches != 0, batches != 1 or not can_repeat)
        roll = _Roll(*map(bool, answers))
        if trains and roll.some_have:
            self._is_regular = not roll.is_irregular
        return roll

    def _cast(
        self, status: int, place: int = 0, numbers: Sequence[float] = (), cause: str | None = None
    ) -> np.ndarray:
        was_ahead, self._is_ahead, self.is_settled = self._is_ahead, False, False
        self._is_reducing = False
        own = [status, place, was_ahead, *super().noticed(), *numbers]
        ballots = np.zeros((self.size, _NUMBERS + MOST_NUMBERS))
        ballots[self.rank, : len(own)] = own
        with uncounted():
            rows = [torch.from_numpy(row) for row in ballots]
            work = self._group.allgather([rows], [torch.from_numpy(ballots[self.rank].copy())])
            work.wait(_PATIENCE) if cause else work.wait()
        worst, _, some_are_ahead, first, second = ballots[:, :_NUMBERS].max(0).tolist()
        self._noticed = int(first), int(second)
        if worst == _FATAL:
            causes = [f"Rank {r} failed: {c}" for r, c in enumerate(self._gather(cause)) if c]
            raise _Fatal("\n".join(causes))
        if some_are_ahead and not ballots[:, _AHEAD].all():
            self._is_regular = False
            if was_ahead:
                raise Recalled
            return self._cast(status, place, numbers)  # They go back, and meet this one.
        return ballots

    def _gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        with uncounted():
            dist.all_gather_object(values, value, self._group)
        return values


def _timeout() -> datetime.timedelta | None:
    """The one that the user gave the default group, where its backend tells."""
    world: Any = dist.group.WORLD
    try:
        return world._get_backend(world._device_types[0]).options._timeout
    except (AttributeError, IndexError):
        return None


def require_all_ranks(size: int, name: str) -> None:
    if size != dist.get_world_size():
        raise ValueError(
            f"{name} over a part of the ranks (tensor or pipeline parallelism) cannot be retried "
            "safely. Use it over the whole default process group."
        )


def require_shared(leaves: list[Tensor], shared: list[Any]) -> None:
    known = set(map(id, shared))
    for leaf in leaves:
        if leaf.requires_grad and id(leaf) not in known:
            raise ValueError(
                f"A parameter of shape {tuple(leaf.shape)} is trained but not shared between the "
                "ranks. Make it a trainable part of the model before the model is wrapped."
            )
