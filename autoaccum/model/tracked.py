"""The model as a step sees it: where it lives, and how micro-batches are brought to it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum.batch.batch import Batch, SplitBatch
from autoaccum.batch.containers import on_host
from autoaccum.batch.layout import Layout
from autoaccum.layers.batchnorm import GroupedBatchNorm
from autoaccum.layers.recompute import recomputing
from autoaccum.memory.devices import memory_of, resident_tensors
from autoaccum.memory.sizes import Size
from autoaccum.memory.tracker import uncounted
from autoaccum.model.external import ExternalModules
from autoaccum.parallel.consensus import Strategy
from autoaccum.parallel.ddp import Ranks
from autoaccum.planning.policy import Split
from autoaccum.planning.setting import is_count
from autoaccum.rollback.buffers import Changes
from autoaccum.rollback.snapshot import Snapshot, modules_of, parameters_in

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}

_NOTHING = contextlib.nullcontext()
_END = object()


def as_list(value: Any) -> list[Any]:
    """For arguments that take one, several or none."""
    return [] if value is None else list(value) if isinstance(value, Iterable) else [value]


@dataclass(slots=True)
class MicroBatch:
    data: Any
    samples: int
    real: bool = True  # False if it runs only to keep step with the other ranks.


class TrackedModel:
    def __init__(
        self,
        ranks: Ranks,
        optimizers: list[torch.optim.Optimizer],
        memory_limit: Size | None,
        split_batch: SplitBatch | None,
        batchnorm_group: int | None,
        precision: str,
    ) -> None:
        if batchnorm_group is not None and not is_count(batchnorm_group):
            raise ValueError(
                f"batchnorm_group={batchnorm_group!r} is not a number of samples. Give an int "
                "such as 32, or None."
            )
        if precision not in PRECISIONS:
            raise ValueError(f'precision={precision!r} is unknown. Give "fp32", "bf16" or "fp16".')
        self.ranks, self.model, self.peers = ranks, ranks.model, ranks.peers
        self.optimizers = optimizers
        self.group = batchnorm_group or 1
        self.batchnorm = batchnorm_group and GroupedBatchNorm(batchnorm_group, lambda: self.running)
        self.autocast_dtype = PRECISIONS[precision]
        self.rewind: Callable[[], None] | None = None  # Comes before each micro-batch.
        self.warned: set[str] = set()
        self.buffer_changes = Changes()
        self.changes_batch: dict[object, bool] = {}  # By planner: whether its job ever has.
        self.outsiders = ExternalModules(self.buffer_changes)
        self._memory_limit = memory_limit
        self._layout, self._split_batch = Layout(), split_batch
        self.device: torch.device
        self._own_modules: list[nn.Module] = []
        self.parameters: list[Tensor] = []  # The model's own.
        self._settle_on(self._look())

    @property
    def modules(self) -> list[nn.Module]:
        """The model's, and those outside it that the loss has called."""
        return self._own_modules + self.outsiders.modules()

    def trained_weights(self) -> list[Tensor]:
        """The model's, and those of the modules outside it that the loss has called."""
        weights = self.parameters + parameters_in(self.outsiders.modules())
        return [weight for weight in weights if weight.requires_grad and weight.is_leaf]

    def refresh(self) -> bool:
        """Takes in changes to the model since the last step. True if it moved to a new device."""
        self.rewind = None
        self.ranks.reset()  # After a forward pass alone, FSDP2 shows other parameters.
        if has_moved := (device := self._look()) != self.device:
            self._settle_on(device)
        return has_moved

    def snapshot(self, modules: list[nn.Module] | None = None) -> Snapshot:
        """Of `modules`, or else of all, with those that the loss has yet to call."""
        snapshot = Snapshot(modules or self.modules, self.devices, self.buffer_changes)
        if not modules:
            self.outsiders.follow(snapshot)
        return snapshot

    def limited(self) -> contextlib.AbstractContextManager[object]:
        if self.memory.limit is None:
            return _NOTHING
        return self.memory.limited(lambda: resident_tensors(self.model, self.optimizers))

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.autocast_dtype is None:
            return _NOTHING
        return torch.autocast(self.device.type, self.autocast_dtype)

    def grouping(self) -> contextlib.AbstractContextManager[None]:
        """Inside, modules outside the model are noticed, and BatchNorm works in its groups."""
        if self.batchnorm:
            return self.outsiders.grouping(self.batchnorm, self._own_modules)
        return self.outsiders

    def recomputing(self, plan: Split) -> contextlib.AbstractContextManager[None]:
        return recomputing(self.model, self.snapshot) if plan.recompute else _NOTHING

    def batch(self, data: Any, grouped: bool = True) -> Batch:
        return Batch(data, self._layout, self._split_batch, self.group if grouped else 1)

    @contextlib.contextmanager
    def alone(self) -> Iterator["TrackedModel"]:
        """For work that needs no other rank, unless the model is sharded."""
        peers = self.peers
        try:
            self.peers = peers if self.ranks.sharded else Strategy()
            yield self
        finally:
            self.peers = peers

    def in_step(
        self, batches: Iterable[Any], grouped: bool, several: bool
    ) -> Iterator[Batch | None]:
        """This rank's batches, and then None for as long as another rank has more."""
        iterator = iter(batches)
        while True:
            data = next(iterator, _END)
            batch = None if data is _END else self.batch(data, grouped)
            some_have, some_lack = self.peers.vote(batch is not None, batch is None)
            if not some_have:
                return
            yield self._lend(batch) if some_lack and self.ranks.sharded else batch
            if not several:
                return

    def piece(self, batch: Batch, rows: slice) -> MicroBatch:
        """A copy of some samples, for a pass that will be rolled back."""
        self.running, self.outsiders.in_loss = rows.stop - rows.start, True
        # On the CPU a real micro-batch is a view, which costs nothing.
        with uncounted() if self.device.type == "cpu" else _NOTHING:
            return MicroBatch(batch.piece(rows, self.device, True), self.running)

    def pieces(
        self, batch: Batch | None, plan: Split, duplicate: bool = False, ahead: bool = False
    ) -> Iterator[MicroBatch]:
        """The micro-batches of a plan, padded to its number where the ranks must keep step."""
        if batch is None:
            return
        self.outsiders.in_loss = True
        cuts = [] if batch.borrowed else batch.cut(1 if batch.refusal else plan.parts)
        early = batch.copied_ahead(cuts, self.device) if ahead and len(cuts) > 1 else None
        for rows in cuts:
            if self.rewind:
                self.rewind()
            self.running = samples = rows.stop - rows.start
            piece = MicroBatch(
                next(early) if early else batch.piece(rows, self.device, duplicate), samples
            )
            yield piece
            piece.data = None  # Or the caller's loop would hold it beside the next.
        if self.ranks.sharded and plan.parts > len(cuts):
            before = self.snapshot()
            for _ in range(plan.parts - len(cuts)):
                rows = cuts[-1] if cuts else slice(0, batch.samples)
                piece = self.piece(batch, rows)
                piece.real = False
                yield piece
            before.restore()

    def _lend(self, batch: Batch | None) -> Batch:
        """Gives the ranks without data a sample to run with a weight of zero."""
        offer = []
        if batch is not None:
            rows = batch.cut(1 if batch.refusal else batch.samples)[0]
            offer = [on_host(batch.take(rows))]
        offers = self.peers.gather(offer)
        if batch is None:
            batch = self.batch(next(filter(None, offers))[0])
            batch.borrowed = True
        return batch

    def _look(self) -> torch.device:
        self._own_modules = modules = modules_of(self.model)
        self.outsiders.inside = set(map(id, modules))
        self.parameters = parameters_in(modules)
        first = self.parameters[0] if self.parameters else next(self.model.buffers(), None)
        return torch.device("cpu") if first is None else first.device

    def _settle_on(self, device: torch.device) -> None:
        tensors = [*self.parameters, *self.model.buffers()]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ValueError(
                "The model has lazy layers, whose first run could not be rolled back. Run one "
                "small batch through it first."
            )
        self.device = device
        self.devices = list(dict.fromkeys(tensor.device for tensor in tensors))
        self.memory = self.ranks.memory = memory_of(device, self._memory_limit)
        others = (other for other in self.devices if other.type == device.type and other != device)
        self.cards = [self.memory, *map(memory_of, others)]  # Of a model that spans several.
        self.running = 0  # The samples in the latest micro-batch.
