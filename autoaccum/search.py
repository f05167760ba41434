"""The search for splits that fit: probe first, and after an OOM make room, double the split, save
memory in other ways, or give up."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator

import torch
from torch import nn

from autoaccum import _torch
from autoaccum.attempt import Backward, Pass
from autoaccum.batch.split import Batch
from autoaccum.batch.text import Padding, Trim, has_mask
from autoaccum.distributed.strategy import Failure, Strategy
from autoaccum.facts import Facts
from autoaccum.layers.checkpointing import repeated_blocks
from autoaccum.layers.savings import OFFLOAD, Saving
from autoaccum.lazy.keep import Keeper
from autoaccum.lazy.mode import current_rows, lazy_rows
from autoaccum.lazy.store import Room
from autoaccum.memory.overhead import count_overhead
from autoaccum.memory.planner import Planner, Split, doubled, load_of, parts_within
from autoaccum.memory.probe import Cost, measure
from autoaccum.memory.tracker import bytes_of
from autoaccum.model import TrackedModel
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.types import BatchDoesNotFitError, format_size

logger = logging.getLogger("autoaccum")

_DOUBTFUL_RETRIES = 3  # For an error that may have nothing to do with memory.
_KEEP_SHARE = 0.5  # Of the free memory, for what lazy rows keep of one long sample.


class Search:
    """For the batches of one attempt. `drop` rolls back what has run since `start`."""

    def __init__(
        self,
        work: Pass,
        planner: Planner,
        model: TrackedModel,
        strategy: Strategy,
        backward: Backward | None,
        start: Snapshot,
        drop: Callable[[], None],
    ) -> None:
        self._work, self._planner, self._model, self._strategy = work, planner, model, strategy
        self._backward, self._start, self._drop = backward, start, drop
        self.facts = Facts()
        self.batches: list[Batch] = []
        self.splits: list[Split] = []
        self.failed: dict[Batch, list[Split]] = {}
        self._doubtful: list[BaseException] = []

    def begin(self, batches: list[Batch], facts: Facts) -> None:
        self.batches, self.splits, self.facts = batches, [], facts
        for batch in batches:
            split = self._planner.choose(batch, self.reserve, self._probe)
            if self._strategy.is_sharded and self._model.needs_whole_batch():
                split = split._replace(parts=batch.units)  # It is never cut, so savings come next.
            self.splits.append(split)

    def reserve(self, device: torch.device) -> int:
        return self._backward.reserve(device) if self._backward else 0

    def after(self, batch: Batch, split: Split, failure: Failure) -> str:
        """Changes the splits after `batch` has run out of memory at `split`, and says how."""
        is_finest, place = split.parts >= batch.units, self.batches.index(batch)
        self.failed.setdefault(batch, []).append(split)
        if failure.doubtful:
            self._doubtful.append(failure.doubtful)
            if len(self._doubtful) > _DOUBTFUL_RETRIES or is_finest or batch.refusal:
                raise self._doubtful[0]
        if batch.refusal:
            raise ValueError(f"{batch.refusal} It must be split because: {failure.text}")
        if is_finest:
            if (level := next(iter(self.levels_above(split.saving)), None)) is None:
                raise self._does_not_fit(batch, failure)
            self.splits[place] = split._replace(saving=level)
            return str(self.saving(level))
        self.splits[place] = finer = split._replace(parts=doubled(split.parts, batch.units))
        for index, (other, own) in enumerate(zip(self.batches, self.splits, strict=True)):
            if load_of(other, own.parts) >= load_of(batch, split.parts) and not other.refusal:
                parts = parts_within(other, load_of(batch, finer.parts))  # It would fail too.
                self.splits[index] = own._replace(parts=parts)
        return f"{self._planner.name} {split.parts} -> {finer.parts}"

    def start_over(self) -> None:
        """The splits that have failed were not at fault."""
        pairs = zip(self.batches, self.splits, strict=True)
        self.splits = [self.failed.pop(batch, [split])[0] for batch, split in pairs]

    # The probe.

    def cost(self, batch: Batch, level: int = 0, free: float = 0.0) -> Cost:
        """Runs a few samples with that level of saving, and rolls them back."""
        model, budget, backward = self._model, self._planner.budget, self._backward
        rooms = {budget.device: free}
        for card in budget.cards[1:]:
            rooms[card.device] = free and (card.usable() or 0) - self.reserve(card.device)

        def run(samples: int) -> None:
            micro_batch = model.copy_of(batch, batch.typical(samples))
            with model.saving():
                self._work.probe(micro_batch, self.facts)

        self._start.buffers.watch_frozen()
        try:
            if backward:
                backward.begin_probe()
            with _torch.uncompiled(), self.saved(level, keep_share=0.0):
                # Padded rows are long beside the others, and their models can run just one.
                few = 1 if has_mask(batch.data) else 2
                cost = measure(run, min(few, batch.samples - 1), rooms)
            if backward:
                backward.note_gradients()
        finally:
            self._drop()
        # It is measured by samples, since a few whole BatchNorm groups may not fit.
        return [(fixed, per_sample * batch.group) for fixed, per_sample in cost]

    def _probe(self, batch: Batch, free: float) -> Cost | None:
        """None if it fails: the probe is a hint, and the retry is the guarantee."""
        if self._strategy.is_sharded:  # A rank cannot run the model by itself.
            return None
        batch.keep_original(self._model.device)  # A batch of a new size is the likeliest to fail.
        try:
            return self.cost(batch, 0, free)
        except Exception as error:
            logger.debug("The probe failed: %s", str(error))
        self._planner.budget.memory.free()
        return None

    def overhead(self, batch: Batch, padding: Padding) -> float:
        """Of a micro-batch, in tokens. If it cannot be counted, it is taken to be a row's."""
        model, backward = self._model, self._backward

        def run(rows: list[int], trim: Trim) -> None:
            self._work.probe(model.copy_of(batch, rows, trim), self.facts)

        gradient_bytes = bytes_of(model.trained_weights()) if backward else 0
        self._start.buffers.watch_frozen()
        try:
            if backward:
                backward.begin_probe()
            with _torch.uncompiled():
                return count_overhead(run, self._drop, padding, gradient_bytes, model.device)
        except Exception as error:
            logger.debug("The count of a micro-batch's work failed: %s", str(error))
        self._planner.budget.memory.free()
        return float(sum(group.width for group in padding.groups))

    # Savings, for a batch that cannot be cut any finer.

    def saving(self, level: int) -> Saving:
        model, unsaveable = self._model, self.facts.unsaveable
        blocks = [b for b in self._blocks if type(b) not in unsaveable] if self._backward else []
        can_offload = self._backward is not None and model.device.type == "cuda"
        # FSDP2 frees the weights that a recipe would read.
        return Saving.at(level, not self._strategy.is_sharded, blocks, can_offload)

    def saved(self, level: int, keep_share: float = _KEEP_SHARE) -> _torch.Context:
        """Applies a level of saving."""
        return self._saved(self.saving(level), keep_share) if level else _torch.NOTHING

    @contextlib.contextmanager
    def _saved(self, saving: Saving, keep_share: float) -> Iterator[None]:
        model, budget = self._model, self._planner.budget

        def by_position() -> _torch.Context:
            if current_rows() or not saving.is_lazy:
                return _torch.NOTHING
            room = Room.of(
                budget.memory, keep_share, self._backward.placement if self._backward else None
            )
            edges = (0,) * saving.chunks + (1,)  # As for one sample, which leaves its positions.
            return lazy_rows(model.modules(), model.device, edges, room, Keeper())

        host_room = functools.partial(budget.host_room, self._strategy.size)
        model.saving = by_position
        try:
            with saving.applied(model.module, model.snapshot, host_room):
                yield
        finally:
            model.saving = contextlib.nullcontext

    def levels_above(self, level: int) -> list[int]:
        """Those that save more for this model."""
        levels = range(level + 1, OFFLOAD + 1)
        return [higher for higher in levels if self.saving(higher) != self.saving(higher - 1)]

    @functools.cached_property
    def _blocks(self) -> list[nn.Module]:
        return repeated_blocks(self._model.module)

    # Giving up.

    def _does_not_fit(self, batch: Batch, failure: Failure) -> BatchDoesNotFitError:
        failed, is_grouped = self.failed[batch], batch.units < batch.samples
        smallest = f"one BatchNorm group of {batch.group} samples" if is_grouped else "one sample"
        cure = ", a smaller `batchnorm_group`" * is_grouped
        if self._model.needs_whole_batch() and batch.samples > 1:
            smallest, cure = "with all savings, the whole batch", ", `batchnorm_group=N`"
        tried = f"{self._planner.name} " + ", ".join(dict.fromkeys(str(s.parts) for s in failed))
        if saving := str(self.saving(failed[-1].saving)):
            tried += f", and then {saving}"
        sizes = [f"{name} {format_size(size)}" for name, size in self._holders() if size]
        return BatchDoesNotFitError(
            f"Even {smallest} does not fit. Tried {tried}, on a batch of {batch.samples}. "
            f"{self._planner.budget.memory.describe()} {', '.join(sizes)}."
            f"{self._place_of(failure)}\n"
            f"Use smaller inputs{cure}, "
            '`precision="bf16"`, a smaller or partly frozen model, or more memory. Weights and '
            f"earlier gradients are unchanged.\nThe last error was: {failure.text}"
        )

    def _holders(self) -> list[tuple[str, float]]:
        budget, weights = self._planner.budget, set(self._model.parameters)
        states = (v for o in budget.optimizers for own in o.state.values() for v in own.values())
        state = bytes_of(value for value in states if hasattr(value, "nbytes"))
        return [
            ("The weights take", bytes_of(weights)),
            ("their gradients", bytes_of(w for w in weights if w.requires_grad and self._backward)),
            ("the optimizer's state", state + budget.for_optimizers(budget.device)),
        ]

    def _place_of(self, failure: Failure) -> str:
        """Names the block that was running, or else the innermost layer."""
        names = {id(module): name for name, module in self._model.module.named_modules() if name}
        blocks = [id(block) for block in self._blocks if id(block) in failure.modules]
        found = next((key for key in (*blocks, *reversed(failure.modules)) if key in names), None)
        return f" The rest ran out among the activations of `{names[found]}`." if found else ""
