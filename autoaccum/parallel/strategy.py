"""All that a step asks about the ranks, with the answers for one process."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from autoaccum.batch.split import Batch, BatchReader
from autoaccum.counts import Number, Packed
from autoaccum.memory.base import Memory
from autoaccum.memory.oom import Shortage, modules_running, recognise, release_frames
from autoaccum.planning.plan import Plan, Replan
from autoaccum.planning.policy import Split

T = TypeVar("T")

_NOTHING = contextlib.nullcontext()
_END = object()


class Failure(NamedTuple):
    out_of_memory: bool
    text: str | None = None  # None if it was not this rank that ran out.
    doubtful: BaseException | None = None  # An error that may have nothing to do with memory.
    modules: tuple[int, ...] = ()  # The ids of those that were running, from the outermost in.


class RankFailed(BaseException):
    """Another rank's attempt failed. Not an `Exception`, which the user's code might swallow."""

    def __init__(self, out_of_memory: bool) -> None:
        self.out_of_memory = out_of_memory


class Recalled(BaseException):
    """This rank began a step as if every rank had one batch, and has to begin it again."""


class Strategy:
    size, rank = 1, 0
    why_not_whole: str | None = None  # What keeps a loss from running whole, and the cure.
    memory: Memory  # Of this rank's device.
    notices: Callable[[], tuple[int, int]] | None = None  # Numbers that travel with every vote.
    is_settled = False  # Whether the step has had its last vote, so that it cannot be retried.

    @property
    def where(self) -> str:
        """For a line in the log."""
        return f" on rank {self.rank}" if self.size > 1 else ""

    # Talking. All ranks must make the same sequence of these calls.

    def vote(self, *numbers: int, place: int = 0) -> list[int]:
        """The largest of each number over the ranks, which must all be at the same `place`."""
        return list(numbers)

    def any(self, condition: object) -> bool:
        return bool(self.vote(bool(condition))[0])

    def gather(self, value: T) -> list[T]:
        return [value]

    def add_up(self, packed: Packed | None, leaves: list[Tensor] | None) -> list[Packed] | None:
        """Each rank's figures, with the tensors added up, or None if they have to be gathered.

        With `leaves`, only scaling is left to do before their gradients are reduced.
        """
        return None

    def confirm(self) -> None:
        """Returns only if no rank has failed."""

    def call_off(self, out_of_memory: bool) -> None:
        """Tells the others that this rank's attempt failed, so that all run it again."""

    def sharing_errors(self) -> contextlib.AbstractContextManager[None]:
        """An error inside is raised on every rank."""
        return _NOTHING

    def noticed(self) -> tuple[int, int]:
        """The largest `notices` of any rank, as of the latest vote."""
        return self.notices() if self.notices else (0, 0)

    def attempt(self, work: Callable[[], T], retry: bool = True) -> T | Failure:
        """Runs `work` on every rank, and gives its result if it succeeded on all of them."""
        try:
            result = work()
            self.confirm()
            return result
        except RankFailed as failed:
            return Failure(failed.out_of_memory)
        except Replan:
            failure = Failure(out_of_memory=False)
        except Exception as error:
            shortage = recognise(error)
            if shortage is None or not retry or self.is_settled:
                raise
            # The traceback holds the failed activations, so nothing can be freed inside `except`.
            doubtful = error if shortage is Shortage.POSSIBLE else None
            failure = Failure(True, str(error), doubtful, modules_running(error))
            del doubtful
            release_frames(error)
        self.call_off(failure.out_of_memory)
        return failure

    # Running the model.

    def unwrap(self, model: nn.Module) -> nn.Module:
        """What `compute_loss` is given."""
        return model

    @property
    def lockstep(self) -> "Strategy":
        """The strategy of only those ranks that must run each pass together with this one."""
        return self

    def alone(self, work: T) -> T | None:
        """`work`, if a rank can run the model as it likes without hanging the others."""
        return work

    def roll_call(self, batches: int | None, trains: bool, can_repeat: bool = True) -> bool:
        """Begins a step, with so many batches if that is known. True if a rank may have several.

        A step that `can_repeat` may be `Recalled`.
        """
        return batches is None or batches > 1

    def others_go_on(self) -> bool:
        """For a rank whose data has ended: whether another is beginning a training step."""
        return False

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the micro-batches of a step."""
        return _NOTHING

    def in_step(
        self, batches: Iterable[Any], read: Callable[[Any], Batch], several: bool
    ) -> Iterator[Batch | None]:
        """This rank's batches, and then None for as long as another rank has more."""
        iterator = iter(batches)
        while True:
            data = next(iterator, _END)
            any_has, batch = self.next_batch(None if data is _END else read(data), read)
            if any_has:
                yield batch
            if not (any_has and several):
                return

    def next_batch(
        self, batch: Batch | None, read: Callable[[Any], Batch]
    ) -> tuple[bool, Batch | None]:
        """Whether any rank has a batch, and the one that this rank is to run."""
        return batch is not None, batch

    def agree_on(self, split: Split) -> Split:
        return split

    def padded(self, plan: Plan) -> Plan:
        """With the idle micro-batches that it takes to keep step."""
        return plan

    def common(self, guess: Number) -> Number:
        """A guessed divisor that is the same for all gradients that backward adds together."""
        return guess

    def samples_to_check(
        self, batch: Batch | None, size: int, reader: BatchReader
    ) -> tuple[Batch | None, int]:
        """What this rank compares in a check, given its batch and its micro-batches' size."""
        return batch, size

    def is_retry(self, failure: Failure) -> bool:
        """Whether this rank reports it. One that only waited for another does not."""
        return failure.text is not None

    def reset(self) -> None:
        """Forgets a forward or backward pass that was not completed."""

    def protect_gradients(self) -> None:
        """Moves earlier gradients out of any buffer that the next reduction overwrites."""

    def reduce(self, leaves: list[Tensor]) -> None:
        """Replaces each gradient by its mean over the ranks."""

    def prepare_to_save(self) -> None:
        """Comes before a checkpoint."""


def known_to_all(error: BaseException) -> BaseException:
    """Marks an error that must not be voted on (again)."""
    vars(error)["known_to_all_ranks"] = True
    return error
