"""Runs a batch that must not be cut: once, under lazy rows, with some modules as opaque nodes."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoaccum import _torch
from autoaccum.attempt import Attempt, Backward
from autoaccum.batch.containers import map_tensors, moved, on_host
from autoaccum.batch.split import Batch
from autoaccum.distributed.strategy import Failure, Strategy
from autoaccum.facts import Facts, Learned, Restart
from autoaccum.layers.batchnorm import uses_batch_statistics
from autoaccum.layers.savings import LAZY_ROWS
from autoaccum.lazy.keep import Keeper
from autoaccum.lazy.layout import Cut
from autoaccum.lazy.mode import LazyRows, lazy_rows
from autoaccum.lazy.store import Room
from autoaccum.memory.planner import Planner
from autoaccum.model import TrackedModel
from autoaccum.types import Auto, format_size
from autoaccum.whole_batch.splitter import Splitter
from autoaccum.whole_batch.trial import ChunkSpecs

_LESS = 0.75  # Of the memory for kept tensors, after each OOM.
_FIXED_SHARE = 0.75  # Of the free memory, under a fixed split, which has no `headroom`.
# Of the free memory, for operators that run whole. Beyond it, their modules become opaque nodes.
_MOST_WHOLE = 0.25
_TRIES = 2  # After an OOM in something that no chunk size affects. The shortage may have passed.


class Whole(NamedTuple):
    """A tensor that had to exist whole."""

    nbytes: int
    reason: str
    layer: str | None


class Runner:
    """It lasts from step to step, and knows how its latest run went."""

    def __init__(self, model: TrackedModel, planner: Planner, trains: bool) -> None:
        self._model, self._planner = model, planner
        self.specs, self._keeper = ChunkSpecs(model, trains), Keeper()
        self.begin_batch()

    def begin_batch(self) -> None:
        self._tries, self._largest = 0, Whole(0, "", None)
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self._unserved: set[type] = set()  # Classes of modules in which something has run whole.
        self._whole_bytes = 0
        self._work, self._has_nodes = 1.0, False  # The first is over that of an unsplit run.
        self._has_run = self._was_in_chunk = self._has_kept = self._has_many_graphs = False

    @contextlib.contextmanager
    def running(
        self,
        attempt: Attempt,
        samples: int,
        cuts: Sequence[slice],
        backward: Backward | None,
        ranks: Strategy | None = None,
        has_nodes: bool = False,
    ) -> Iterator[LazyRows | None]:
        """Of so many `samples`, this rank has those in `cuts`, and other `ranks` the rest.

        With `has_nodes`, the caller will make opaque nodes itself.
        """
        model, facts, setting = self._model, attempt.facts, self._planner.setting
        share = 1 - setting.headroom if isinstance(setting, Auto) else _FIXED_SHARE
        placement = backward.placement if backward else None
        room = Room.of(self._planner.budget.memory, share * facts.keep_share, placement)
        is_cut = len(cuts) > 1
        cuts_all = facts.cuts_all_calls or attempt.plan.saving > LAZY_ROWS
        cuts_all &= not model.has_batch_statistics()
        is_opaque = partial(self._is_opaque, facts.opaque, cuts_all)
        splitter = rows = None
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self._note_end(splitter, rows))
            if is_cut:
                on_whole = partial(self._note_whole, facts, room.free * _MOST_WHOLE)
                edges = _edges(cuts, samples)
                rows = stack.enter_context(
                    lazy_rows(model.modules(), model.device, edges, room, self._keeper)
                )
                rows.store.on_whole, rows.cuts_draws = on_whole, ranks is None
            if (
                ranks
                or has_nodes
                or (is_cut and (facts.opaque or any(map(is_opaque, model.modules()))))
            ):
                splitter = Splitter(model, self.specs, samples, cuts, is_opaque, ranks, rows)
                splitter.most_bytes = (
                    math.inf if cuts_all or not is_cut else room.free * facts.keep_share / 2
                )
                if backward:
                    splitter.backward_pass, splitter.keeps_last = (
                        backward.around,
                        facts.keep_share == 1,
                    )
                stack.enter_context(splitter.active())
            elif is_cut:
                stack.enter_context(_torch.uncompiled())
            yield rows

    def data_of(self, batch: Batch, rows: LazyRows | None, duplicate: bool) -> Any:
        """The whole batch, whose large fields stay where they are until a chunk is needed."""
        device, data = self._model.device, batch.data
        if rows is None:
            return batch.on_device(slice(0, batch.samples), device, duplicate)
        store, known = rows.store, dict[int, Tensor]()

        def lazily(tensor: Tensor) -> Tensor:
            is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.numel()
            if not is_plain or tensor.is_nested or tensor.requires_grad or tensor.is_complex():
                return tensor
            # Labels and masks are mostly small, and are soon needed whole, to be counted.
            is_worth_it = tensor.is_floating_point() or tensor.nbytes > 16 * store.room.small
            if not is_worth_it or tensor.shape[:1] != (batch.samples,):
                return tensor
            if id(tensor) not in known:
                own = (
                    on_host(tensor)
                    if duplicate and tensor.is_cpu and device.type == "cpu"
                    else tensor
                )
                with store.below():
                    known[id(tensor)] = store.from_host(own, Cut(0, rows.cuts.edges))
            return known[id(tensor)]

        with rows.switched(False):
            return moved(map_tensors(lazily, data), device, duplicate)

    def _is_opaque(self, classes: frozenset[type], cuts_all: bool, module: nn.Module) -> bool:
        """Whether its calls have to run in micro-batches, because operators cannot serve it."""
        model, modules = self._model, _torch.modules_of(module)
        if model.needs_whole_batch(modules) or model.gradient_hook(modules):
            return False
        return cuts_all or any(
            type(own) in classes
            or _torch.compiled_part(own) is not None
            or uses_batch_statistics(own)
            for own in modules
        )

    def _note_whole(self, facts: Facts, most: float, reason: str, nbytes: int) -> None:
        running = _torch.modules_being_called()
        if nbytes >= self._largest.nbytes:
            self._largest = Whole(nbytes, reason, type(running[0]).__name__ if running else None)
        self._unserved.update(type(module) for module in running[:1])
        self._whole_bytes += nbytes * bool(running)
        if self._whole_bytes > most and not self._unserved <= facts.opaque:
            raise Restart(Learned({"opaque": facts.opaque | self._unserved}, False))

    def _note_end(self, splitter: Splitter | None, rows: LazyRows | None) -> None:
        self._has_run, self._has_nodes = True, bool(splitter and splitter.has_replays)
        self._was_in_chunk = not (rows or splitter) or bool(splitter and splitter.is_in_chunk)
        graphs = splitter.calls_begun if splitter and splitter.keeps_last else 0
        self._has_kept, self._has_many_graphs = graphs > 0, graphs > 1
        if rows:
            store = rows.store
            self._was_in_chunk |= store.is_sweeping
            self._has_kept |= store.has_kept
            self._work = store.work_done / store.work_recorded if store.work_recorded else 1.0
            self._planner.gauge.reached(store.peak)

    def describe(self, facts: Facts) -> str:
        """Why the latest run was not cut, and what that has cost."""
        cost = f"about {self._work:.1f} times the computation of an unsplit step"
        cost = "one more forward pass" if self._has_nodes else cost
        if facts.whole_batch or not self._model.needs_whole_batch():
            reason = f", since {facts.whole_batch}" if facts.whole_batch else ""
            return f"The loss runs once on the whole batch{reason}. That takes {cost}"
        return (
            f"BatchNorm keeps the statistics of the whole batch, which takes {cost}. "
            "`batchnorm_group=N` is faster, and normalises each N samples by themselves"
        )

    # After an OOM.

    def give_way(self, facts: Facts, is_finest: bool) -> tuple[str | None, Learned] | None:
        """What to change, in words and in the facts. Without words, the split is doubled too.
        None if nothing is left that could help."""
        if not self._has_run:
            return None, Learned(is_shared=False)
        if new := self._unserved - facts.opaque:
            names = ", ".join(sorted(kind.__name__ for kind in new))
            return f"running {names} in micro-batches", Learned(
                {"opaque": facts.opaque | new}, False
            )
        less = Learned({"keep_share": facts.keep_share * _LESS**self._has_kept}, False)
        can_double = self._planner.may_retry and not is_finest
        if self._has_many_graphs:
            return "keeping no activations between forward and backward", less
        if self._was_in_chunk and can_double:
            return None, less
        self._tries += 1
        if self._tries <= _TRIES and (can_double or self._has_kept):
            return None if can_double else "keeping fewer tensors", less
        if not (facts.cuts_all_calls or self._model.has_batch_statistics()):
            self._tries = 0
            return "running each module call in micro-batches", Learned(
                {"cuts_all_calls": True}, False
            )
        # The savings for a long sample do nothing for a tensor that has to be whole.
        is_crowded = self._largest.nbytes > _MOST_WHOLE * (
            self._planner.budget.memory.usable() or 0
        )
        may_save = self._planner.may_retry and self._was_in_chunk and not is_crowded
        return (None, less) if may_save else None

    def shortage(self, failure: Failure) -> str:
        """What did not fit."""
        nbytes, reason, layer = self._largest
        last = f"The last error was: {(failure.text or '').splitlines()[0].rstrip('.')}"
        if reason:
            size = f"all {format_size(nbytes)}" if nbytes else "all of its tensors"
            return f"In {layer or 'the loss'}, {reason} needs {size} at once. {last}"
        return f"It does not fit even in chunks. {last}"


def _edges(cuts: Sequence[slice], samples: int) -> tuple[int, ...]:
    """The other ranks' rows get chunks of the same size."""
    size = cuts[0].stop - cuts[0].start
    return (
        *range(0, cuts[0].start, size),
        *(cut.start for cut in cuts),
        *range(cuts[-1].stop, samples, size),
        samples,
    )
