"""All that a step asks about the ranks: the answers for one process, and the votes between several.

Ranks vote by an all-gather of a status on a side group. Every exchange begins with such a vote, so
a rank that fails casts one, and the others hear it at their next, wherever in the step that is.
"""

import contextlib
import datetime
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from autoaccum._torch import NOTHING, Context
from autoaccum.batch.split import Batch
from autoaccum.facts import Lesson
from autoaccum.interrupts import safe_point
from autoaccum.memory.devices import Memory
from autoaccum.memory.oom import Shortage, modules_running, recognise, release_frames
from autoaccum.memory.tracker import uncounted

T = TypeVar("T")

_FINE, _LESSON, _OUT_OF_MEMORY, _FATAL = range(4)
_STATUS, _PLACE, _NUMBERS = 0, 1, 4  # Columns of a vote. The two notices lie between.
_MOST_NUMBERS = 60
_GATHERING, _ADDING_UP = 1, 2  # Places in a step.
# A failed rank waits this long to be heard. Then it exits, which stops the others too.
_PATIENCE = datetime.timedelta(seconds=60)

_side_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Failure(Lesson):
    """An attempt has run out of memory here, or has been called off by another rank."""

    out_of_memory: bool
    text: str | None = None  # Of the error, if it is this rank's own.
    doubtful: BaseException | None = None  # An error that may have nothing to do with memory.
    modules: tuple[int, ...] = ()  # The ids of those that were running, from the outermost in.

    @property
    def is_own(self) -> bool:
        return self.text is not None


class CalledOff(BaseException):
    """Another rank's attempt failed. Not an `Exception`, which the user's code might swallow."""

    def __init__(self, out_of_memory: bool) -> None:
        self.out_of_memory = out_of_memory


class _Fatal(BaseException):
    """Stops every rank. No `RuntimeError` on its way out, or its text could pass for an OOM's."""


class Strategy:
    """One process."""

    size, rank = 1, 0
    is_sharded = False  # Whether the ranks have to run every forward and backward pass together.
    memory: Memory  # Of this rank's device.
    notices: Callable[[], tuple[int, int]] | None = None  # Numbers that travel with every vote.

    @property
    def where(self) -> str:
        """For a line in the log."""
        return f" on rank {self.rank}" if self.size > 1 else ""

    @property
    def lockstep(self) -> "Strategy":
        """The strategy of only those ranks that must run each pass together with this one."""
        return self

    # Talking. All ranks must make the same sequence of these calls.

    def vote(self, *numbers: int, place: int = 0) -> list[int]:
        """The largest of each number over the ranks, which must all be at the same `place`."""
        return list(numbers)

    def any(self, condition: object) -> bool:
        return bool(self.vote(bool(condition))[0])

    def gather(self, value: T) -> list[T]:
        return [value]

    def add_up(
        self, layout: int, numbers: list[float], tensors: list[Any]
    ) -> tuple[list[list[float]], list[Tensor]] | None:
        """Each rank's numbers, and the tensors added up in float64. None unless all ranks give
        the same `layout`, and that is not 0."""
        return None

    def attempt(self, work: Callable[[], T], retries: bool = True) -> T | Failure:
        """Runs `work` on every rank. Its result is given only if no rank has run out of memory or
        ended with a lesson. A rank's own lesson is given too."""
        try:
            result = work()
            safe_point()  # The last before a step commits.
            if self.size > 1:
                self._end_attempt(_LESSON if isinstance(result, Lesson) else _FINE)
            return result
        except CalledOff as other:
            return Failure(other.out_of_memory)
        except Exception as error:
            shortage = recognise(error)
            if shortage is None or not retries:
                raise
            # The traceback holds the failed activations, so nothing can be freed inside `except`.
            doubtful = error if shortage is Shortage.POSSIBLE else None
            failure = Failure(True, str(error), doubtful, modules_running(error))
            del doubtful
            release_frames(error)
        self._end_attempt(_OUT_OF_MEMORY)
        return failure

    def _end_attempt(self, status: int) -> None:
        pass

    def sharing_errors(self) -> Context:
        """An error inside is raised on every rank."""
        return NOTHING

    def noticed(self) -> tuple[int, int]:
        """The largest `notices` of any rank, as of the latest vote."""
        return self.notices() if self.notices else (0, 0)

    # Running the model.

    def unwrap(self, model: nn.Module) -> nn.Module:
        """What `compute_loss` is given."""
        return model

    def stepping(self) -> Context:
        """Surrounds the micro-batches of a step."""
        return NOTHING

    def borrow(self, batches: list[Batch], read: Callable[[Any], Batch]) -> list[Batch]:
        """The batches that this rank is to run, given its own."""
        return batches

    def extra_roots(self) -> list[Tensor]:
        """Tensors from which every backward pass has to start as well."""
        return []

    def reset(self) -> None:
        """Forgets a forward or backward pass that was not completed."""

    def protect_gradients(self) -> None:
        """Moves earlier gradients out of any buffer that the next reduction overwrites."""

    def prepare_reduction(self, leaves: list[Tensor]) -> None:
        """Does the part of `reduce` that can fail on one rank. A vote has to follow."""

    def reduce(self) -> None:
        """Replaces each gradient by its mean over the ranks."""

    def prepare_to_save(self) -> None:
        """Comes before a checkpoint."""


class Distributed(Strategy):
    """What DDP and FSDP2 share."""

    def __init__(self, device_group: Any) -> None:
        self.size, self.rank = dist.get_world_size(), dist.get_rank()
        # On gloo, so that a vote needs no device memory and does not queue behind NCCL.
        if dist.group.WORLD not in _side_groups:
            _side_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_timeout())
        self._group, self._device_group = _side_groups[dist.group.WORLD], device_group
        self._noticed = 0, 0
        self._mark = 0  # A number that travels with the vote at the end of an attempt.
        self._marks_differ = False

    def vote(self, *numbers: int, place: int = 0) -> list[int]:
        return list(map(int, self._votes(numbers, place).max(0)))

    def gather(self, value: T) -> list[T]:
        self.vote(place=_GATHERING)
        return self._gather(value)

    def add_up(
        self, layout: int, numbers: list[float], tensors: list[Any]
    ) -> tuple[list[list[float]], list[Tensor]] | None:
        if len(numbers) >= _MOST_NUMBERS:
            layout, numbers = 0, []
        options: Any = {"dtype": torch.float64, "device": self.memory.device}
        tensors = [
            t.to(**options) if isinstance(t, Tensor) else torch.full((), t, **options)
            for t in tensors
        ]
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]) if tensors else None
        self.memory.leave_room()
        rows = self._votes([layout, *numbers], _ADDING_UP).tolist()
        if not layout or any(row[0] != layout for row in rows):
            return None
        if flat is not None:
            self._device_group.allreduce([flat]).wait()
            parts = flat.split([tensor.numel() for tensor in tensors])
            tensors = [part.view(t.shape) for part, t in zip(parts, tensors, strict=True)]
        return [row[1:] for row in rows], tensors

    def _end_attempt(self, status: int) -> None:
        if status == _FINE:
            self._marks_differ = len(set(self._votes([self._mark], 0)[:, 0])) > 1
        else:
            self._cast(status)

    def noticed(self) -> tuple[int, int]:
        return self._noticed if self.size > 1 else super().noticed()

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except _Fatal as fatal:
            raise known_to_all(RuntimeError(str(fatal))) from None
        except BaseException as error:
            if not getattr(error, "known_to_all_ranks", False):
                known_to_all(error)
                with contextlib.suppress(_Fatal, RuntimeError):  # The others may be gone already.
                    self._cast(_FATAL, cause=f"{type(error).__name__}: {error}")
            raise

    def _votes(self, numbers: Sequence[float], place: int) -> np.ndarray:
        """A row for each rank with its `numbers`."""
        votes = self._cast(_FINE, place, numbers)
        if status := votes[:, _STATUS].max():
            raise CalledOff(bool(status == _OUT_OF_MEMORY))
        if (votes[:, _PLACE] != float(place)).any():
            raise _Fatal(
                "The ranks are out of step. All must make the same calls, and under FSDP2 run the "
                "same layers and loss terms for every micro-batch. For branches inside one sharded "
                "module, call `model.set_reduce_scatter_unused_params(True)`."
            )
        return votes[:, _NUMBERS : _NUMBERS + len(numbers)]

    def _cast(
        self, status: int, place: int = 0, numbers: Sequence[float] = (), cause: str | None = None
    ) -> np.ndarray:
        own = [status, place, *super().noticed(), *numbers]
        votes = np.zeros((self.size, _NUMBERS + _MOST_NUMBERS))
        votes[self.rank, : len(own)] = own
        with uncounted():
            rows = [torch.from_numpy(row) for row in votes]
            work = self._group.allgather([rows], [torch.from_numpy(votes[self.rank].copy())])
            work.wait(_PATIENCE) if cause else work.wait()
        worst, _, first, second = votes[:, :_NUMBERS].max(0).tolist()
        self._noticed = int(first), int(second)
        if worst == _FATAL:
            causes = [f"Rank {r} failed: {c}" for r, c in enumerate(self._gather(cause)) if c]
            raise _Fatal("\n".join(causes))
        return votes

    def _gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        with uncounted():
            dist.all_gather_object(values, value, self._group)
        return values


def known_to_all(error: BaseException) -> BaseException:
    """Marks an error that must not be voted on (again)."""
    vars(error)["known_to_all_ranks"] = True
    return error


def _timeout() -> datetime.timedelta | None:
    """The one that the user gave the default group, where its backend tells."""
    world: Any = dist.group.WORLD
    try:
        return world._get_backend(world._device_types[0]).options._timeout
    except (AttributeError, IndexError):
        return None


def require_shared(leaves: list[Tensor], shared: list[Any]) -> None:
    known = set(map(id, shared))
    for leaf in leaves:
        if leaf.requires_grad and id(leaf) not in known:
            raise ValueError(
                f"A parameter of shape {tuple(leaf.shape)} is trained but not shared between the "
                "ranks. Make it a trainable part of the model before the model is wrapped."
            )
