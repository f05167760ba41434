"""How ranks talk about a step: small votes on a side group, where bad news can always be told.

Every exchange begins with the same vote. A rank that fails casts one, and the others hear it at
their next, wherever in the step that is.
"""

import contextlib
import datetime
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from autoaccum.memory.tracker import uncounted

_FINE, _AGAIN, _OUT_OF_MEMORY, _FATAL = range(4)
_NUMBERS = 4
# A failed rank waits this long to be heard. Then it exits, which stops the others too.
_PATIENCE = datetime.timedelta(seconds=60)

_side_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class PeerFailed(BaseException):
    """Another rank's attempt failed. Not an `Exception`, which the user's code might swallow."""

    def __init__(self, out_of_memory: bool) -> None:
        self.out_of_memory = out_of_memory


class _Fatal(BaseException):
    """Stops every rank. No `RuntimeError` on its way out, or its text could pass for an OOM's."""


class Strategy:
    """The only process."""

    size = 1
    rank = 0

    def vote(self, *numbers: int, place: int = 0) -> list[int]:
        """The largest of each number over the ranks, which must all be at the same `place`."""
        return list(numbers)

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def call_off(self, out_of_memory: bool) -> None:
        """Tells the others that this rank's attempt failed, so that all run it again."""

    def sharing_errors(self) -> contextlib.AbstractContextManager[None]:
        """An error inside is raised on every rank."""
        return contextlib.nullcontext()


class Peers(Strategy):
    def __init__(self) -> None:
        self.size, self.rank = dist.get_world_size(), dist.get_rank()
        # On gloo, so that a vote needs no device memory and does not queue behind NCCL.
        if dist.group.WORLD not in _side_groups:
            _side_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_timeout())
        self._group = _side_groups[dist.group.WORLD]

    def vote(self, *numbers: int, place: int = 0) -> list[int]:
        status, highest, lowest, *largest = self._cast(_FINE, place, numbers)
        if status != _FINE:
            raise PeerFailed(status == _OUT_OF_MEMORY)
        if highest != -lowest:
            raise _Fatal(
                "The ranks are out of step. All must make the same calls, and under FSDP2 run the "
                "same layers and loss terms for every micro-batch. For branches inside one sharded "
                "module, call `model.set_reduce_scatter_unused_params(True)`."
            )
        return largest[: len(numbers)]

    def gather(self, value: Any) -> list[Any]:
        self.vote(place=1)
        return self._gather(value)

    def call_off(self, out_of_memory: bool) -> None:
        self._cast(_OUT_OF_MEMORY if out_of_memory else _AGAIN)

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

    def _cast(
        self, status: int, place: int = 0, numbers: tuple[int, ...] = (), cause: str | None = None
    ) -> list[int]:
        with uncounted():
            padding = [0] * (_NUMBERS - len(numbers))
            ballot = torch.tensor([status, place, -place, *numbers, *padding], device="cpu")
            work = dist.all_reduce(ballot, dist.ReduceOp.MAX, self._group, async_op=True)
            work.wait(_PATIENCE) if cause else work.wait()
            result = ballot.tolist()
        if result[0] == _FATAL:
            causes = [f"Rank {r} failed: {c}" for r, c in enumerate(self._gather(cause)) if c]
            raise _Fatal("\n".join(causes))
        return result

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


def known_to_all(error: BaseException) -> BaseException:
    """Marks an error that must not be voted on (again)."""
    vars(error)["known_to_all_ranks"] = True
    return error
