"""One attempt at some batches: its plan, and what a pass over its micro-batches works with."""

import contextlib
import enum
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from autoaccum import _torch
from autoaccum.batch.layout import Rows
from autoaccum.batch.merge import DeviceOutputs, Outputs
from autoaccum.batch.split import Batch, MicroBatch, count_rows, prefetched
from autoaccum.batch.text import Padding
from autoaccum.distributed.strategy import Strategy
from autoaccum.facts import Facts, Lesson
from autoaccum.grads import GradStash, Placement
from autoaccum.loss.means import Number
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.planner import Planner, Split
from autoaccum.memory.tracker import bytes_of
from autoaccum.model import TrackedModel
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.rollback.variables import Change, are_rows

MOST_COMPILATIONS = 5  # For trimmed widths. With the plain cut's, that stays under torch's eight.


class Mode(enum.Enum):
    """How the micro-batches add up to the step."""

    UNSPLIT = enum.auto()  # There is only one in the whole step, or there is no loss.
    ONE_PASS = enum.auto()  # The loss is a function of sums, which are added up on the way.
    SUMS_FIRST = enum.auto()  # The same, after a forward pass that only takes the sums.
    WHOLE_BATCH = enum.auto()  # The loss runs once on all samples, under lazy rows.


class Cut(NamedTuple):
    """How one batch is cut."""

    batch: Batch
    split: Split
    rows: Sequence[Rows]  # The samples of each micro-batch.
    padding: Padding | None = None  # If each is trimmed.
    prefetch: bool = False
    chunks: int = 1  # Of its large tensors, if it runs as one micro-batch under lazy rows.

    @property
    def parts(self) -> int:
        return max(len(self.rows), self.chunks)


class Plan(NamedTuple):
    mode: Mode
    cuts: list[Cut]  # A rank without a batch has none.
    saving: int = 0
    idle: int = 0  # Further micro-batches of weight 0, which keep step with the other ranks.
    is_careful: bool = False  # Whether the step has had a check, and so may wait for the device.
    runner: Any = None  # The `Runner` of `whole_batch/`, for cuts that have chunks.
    joined: Any = None  # What runs the loss on the samples of all ranks, or in two stages.

    @property
    def calls(self) -> int:
        """How often this rank runs the loss in a pass."""
        return sum(len(cut.rows) for cut in self.cuts)


class Result(NamedTuple):
    """What an attempt has found, on all ranks together. Gradients and extra outputs lie apart."""

    samples: int = 0
    values: Mapping[str, Tensor] = {}  # The loss and the named losses.
    has_gradient: bool = True
    outputs: Any = None  # Of the whole batch, in place of the micro-batches'.
    carried: Any = None  # What a stream keeps for its next batch.


class Pass(Protocol):
    """A kind of work."""

    @property
    def outputs_of(self) -> Any:
        """Makes a call of the loss and gives its outputs. None if padding cannot be trimmed."""

    def run(self, attempt: "Attempt") -> Result | Lesson: ...

    def probe(self, micro_batch: MicroBatch, facts: Facts) -> None:
        """Uses the memory that one micro-batch of `run` would."""


class Attempt:
    def __init__(
        self,
        plan: Plan,
        facts: Facts,
        model: TrackedModel,
        strategy: Strategy,
        start: Snapshot,
        outputs: Outputs,
        before_each: Callable[[], None] | None,
        backward: "Backward | None" = None,
    ) -> None:
        self._backward = backward
        self._lazy: Any = None  # The context of the running micro-batch, if it has lazy rows.
        self.plan, self.facts, self.model, self.strategy = plan, facts, model, strategy
        self.start, self.outputs, self._before_each = start, outputs, before_each
        self.collected: dict[str, Outputs] = {}  # What the micro-batches have appended to lists.
        self.notes_first_call = False  # Whether to find out what that changes.
        self.first_changes: dict[str, Change] = {}
        self.cut: Cut | None = None  # The one that is running.
        self.left = 0  # The micro-batches that follow the one that is running.
        self.compilations = facts.compilations  # That trimmed widths have caused.

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """If a pass has left a micro-batch early, what is lazy in it is never computed."""
        if self._lazy:
            lazy, self._lazy, error = self._lazy, None, error or GeneratorExit()
            lazy.__exit__(type(error), error, error.__traceback__)

    def _enter(self, lazy: _torch.Context) -> Any:
        rows, self._lazy = lazy.__enter__(), lazy
        return rows

    def end(self, micro_batch: MicroBatch) -> None:
        """Afterwards its gradients and its results are real."""
        micro_batch.data = None  # Or the caller's loop would hold it beside the next.
        if self._lazy:
            lazy, self._lazy = self._lazy, None
            lazy.__exit__(None, None, None)

    def micro_batches(self, duplicate: bool = False) -> Iterator[MicroBatch]:
        """Brings them to the device one at a time. Duplicates are safe from changes in place."""
        model, cuts = self.model, self.plan.cuts
        self.left, model.in_loss, self.collected = self.plan.idle, True, {}
        for cut in cuts:
            self.left += len(cut.rows)
        for cut in cuts:
            self.cut, batch, padding = cut, cut.batch, cut.padding
            model.has_graphs |= batch.has_graphs
            is_early = cut.prefetch and not duplicate
            early = prefetched(batch, cut.rows, model.device) if is_early else None
            for rows in cut.rows:
                if self._before_each:
                    self._before_each()
                self.left, model.running = self.left - 1, count_rows(rows)
                trim, graphs = padding and padding.trim(rows), padding and _torch.graphs_compiled()
                if cut.chunks > 1:
                    runner, chunks = self.plan.runner, batch.cut(cut.chunks)
                    running = runner.running(self, batch.samples, chunks, self._backward)
                    data = runner.data_of(batch, self._enter(running), duplicate)
                else:
                    data = (
                        next(early)
                        if early
                        else batch.on_device(rows, model.device, duplicate, trim)
                    )
                    if self.plan.saving:
                        self._enter(model.saving())
                micro_batch = MicroBatch(data, model.running, batch, rows)
                del data
                yield micro_batch
                self.end(micro_batch)
                if self.facts.collected and self.plan.calls > 1:
                    self._collect(micro_batch.samples)
                if self.notes_first_call:
                    self.notes_first_call, self.first_changes = False, self.start.changes()
                self.compilations += bool(padding) and graphs != _torch.graphs_compiled()
            for outputs in filter(None, (self.outputs, *self.collected.values())):
                outputs.end_batch(batch, cut.rows)
        if self.plan.idle:
            before = model.snapshot()
            for _ in range(self.plan.idle):
                self.left -= 1
                micro_batch = model.copy_of(cuts[-1].batch, next(reversed(cuts[-1].rows), None))
                micro_batch.real = False
                yield micro_batch
            before.restore()

    def _collect(self, samples: int) -> None:
        """Takes a call's entries off the lists, so that the next finds them as the first did."""
        for name, items, length in self.start.lists(self.facts.collected):
            if are_rows(added := tuple(items[length:]), samples):  # Or the step finds them there.
                entries = DeviceOutputs(self.strategy.memory, False)
                self.collected.setdefault(name, entries).add(added, samples)
                del items[length:]

    def append_collected(self) -> None:
        """Gives each list the entries that one call on the whole batch would have."""
        for name, items, _ in self.start.lists(self.collected) if self.collected else ():
            items += self.collected[name].joined()


class Backward:
    """Runs training's backward passes, and arranges the memory for their gradients."""

    def __init__(
        self, model: TrackedModel, strategy: Strategy, planner: Planner, scaler: Any
    ) -> None:
        self._model, self._strategy, self._planner, self._scaler = model, strategy, planner, scaler
        self.placement = Placement(planner.budget, strategy.size)
        self.grads = GradStash(())
        self._dense: list[int] = []  # The ids of the parameters that last had a dense gradient.
        self._explored: set[Hashable] = set()
        self._is_stream = self._is_split = self._is_short = self._can_go_finer = False

    def begin(self, is_stream: bool) -> None:
        model, scaler, self._is_stream = self._model, self._scaler, is_stream
        self.placement.ran_out = False
        if self._strategy.size > 1 or self._strategy.lockstep is not self._strategy:
            self._strategy.protect_gradients()
            if scaler is not None:  # It makes its scale on first use, and a rank may get no data.
                outlasting_oom(lambda: scaler.scale(torch.zeros((), device=model.device)))
        self.grads = GradStash(model.parameters, self.placement)

    def reserve(self, device: torch.device) -> int:
        """Bytes that will soon be needed beside the micro-batches."""
        reserve = self._planner.budget.for_optimizers(device)
        if self._is_stream and not self.grads.held:
            reserve += bytes_of(
                leaf for leaf in self.grads.leaves.values() if leaf.device == device
            )
        return reserve

    def begin_probe(self) -> None:
        self._is_split = False

    def begin_attempt(self, plan: Plan, rise: float | None) -> None:
        """`rise` is how far its micro-batches are expected to raise the memory in use."""
        planner, placement = self._planner, self.placement
        self._explored, placement.rise, placement.took_device = set(), rise, False
        self._is_split = plan.mode is not Mode.UNSPLIT
        self._is_short = planner.is_short_of_memory or placement.ran_out
        # The finest split is run just as a plain loop would run it.
        self._can_go_finer = is_cut = False
        for cut in plan.cuts:
            self._can_go_finer |= not cut.batch.refusal and cut.parts < cut.batch.units
            is_cut |= len(cut.rows) > 1
        if self.grads.held:
            self.grads.fold_held()
        if self._is_short:
            planner.budget.memory.prevent_fragmentation()
            if is_cut and self._can_go_finer:
                self.grads.place(self._dense)

    def adopt_leaves(self, roots: list[Tensor], kind: Hashable = None) -> None:
        """Takes in leaves outside the model, such as a criterion's. Walking a graph takes time, so
        one of the same `kind` as an earlier one of the attempt is taken to have its leaves."""
        if kind is None or kind not in self._explored:
            self._explored.add(kind)
            self.grads.adopt(_torch.leaves_of(roots))

    def run(self, seeds: list[tuple[Tensor, Number]], more_follow: bool = False) -> None:
        """Adds the gradient of each root, times its number."""
        scaler, roots, grads = self._scaler, [], []
        for root, value in seeds:
            seed = _torch.seed_for(root, value)
            roots.append(root)
            grads.append(seed if scaler is None else scaler.scale(seed))
        if not roots:
            return
        if splitter := self._model.splitter:
            splitter.require_no_leaks(roots)
        if self._strategy.is_sharded:
            extra = self._strategy.extra_roots()
            roots, grads = roots + extra, grads + list(map(torch.zeros_like, extra))
        unborn = self._before(roots)
        _torch.backward(roots, grads)
        self.grads.after_pass(unborn, more_follow)

    @contextlib.contextmanager
    def around(self, roots: list[Tensor], more_follow: bool = True) -> Iterator[None]:
        """Surrounds a backward pass that is run elsewhere."""
        unborn = self._before(roots)
        yield
        self.grads.after_pass(unborn, more_follow)

    def _before(self, roots: list[Tensor]) -> list[Tensor]:
        """Gives the leaves whose new gradients a CUDA graph's next run would overwrite."""
        gauge = self._planner.gauge
        if gauge.passes_to_sample:
            gauge.passes_to_sample -= 1
            for node in _torch.nodes_of(roots):
                if node.next_functions:  # A leaf's node may outlive the pass.
                    node.register_hook(gauge.sample)
        if self._is_split and _torch.replays_cuda_graphs(self._model.device):
            return [leaf for leaf in self.grads.leaves.values() if leaf.grad is None]
        return []

    def end_attempt(self) -> None:
        planner = self._planner
        self.grads.complete()
        if self._is_short:
            self.note_gradients()
        if planner.may_retry and not self.grads.held:
            if self._is_short and not planner.learned.batches:
                planner.budget.memory.empty_cache()  # Or the optimizer's state would settle in it.
            if self._can_go_finer and planner.budget.optimizers:
                planner.budget.require_room_for_update(always=self._is_short)

    def note_gradients(self) -> None:
        """Remembers which can be placed in advance: none that is sparse or a shard."""
        grads = ((id(parameter), parameter.grad) for parameter in self._model.parameters)
        dense = [key for key, g in grads if type(g) is Tensor and g.layout is torch.strided]
        self._dense = dense or self._dense
