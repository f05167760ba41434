"""The model as a step runs it: where it lives, its precision, and what can be rolled back."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum.arguments import as_python, is_count
from autoaccum.batch.layout import Rows
from autoaccum.batch.split import Batch, MicroBatch, count_rows
from autoaccum.batch.text import Trim
from autoaccum.layers.batchnorm import GroupedBatchNorm
from autoaccum.memory.tracker import uncounted
from autoaccum.model.external import ExternalModules
from autoaccum.rollback.buffers import Changes
from autoaccum.rollback.snapshot import Snapshot, modules_of, parameters_in

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_NOTHING = contextlib.nullcontext()


class TrackedModel:
    def __init__(self, module: nn.Module, batchnorm_group: Any, precision: str) -> None:
        batchnorm_group = as_python(batchnorm_group)
        self.keeps_batches_whole = isinstance(batchnorm_group, str) and batchnorm_group == "batch"
        if self.keeps_batches_whole:
            batchnorm_group = None
        elif batchnorm_group is not None and not is_count(batchnorm_group):
            raise ValueError(
                f"batchnorm_group={batchnorm_group!r} is not a number of samples. Give an int "
                'such as 32, "batch" for the whole batch, or None.'
            )
        if precision not in _PRECISIONS:
            raise ValueError(f'precision={precision!r} is unknown. Give "fp32", "bf16" or "fp16".')
        self.module = module  # What `compute_loss` is given.
        self.running = 0  # The samples in the latest micro-batch.
        self.has_graphs = False  # Whether any batch has held some.
        self.batchnorm = batchnorm_group and GroupedBatchNorm(batchnorm_group, lambda: self.running)
        self.autocast_dtype = _PRECISIONS[precision]
        self.buffer_changes = Changes()
        self.external = ExternalModules(self.buffer_changes)
        self.device: torch.device
        self._own_modules: list[nn.Module] = []
        self.parameters: list[Tensor] = []  # The model's own.
        self._settle_on(self._look())

    @property
    def modules(self) -> list[nn.Module]:
        """The model's, and those outside it that the loss has called."""
        return self._own_modules + self.external.modules()

    def trained_weights(self) -> list[Tensor]:
        """The model's, and those of the modules outside it that the loss has called."""
        weights = self.parameters + parameters_in(self.external.modules())
        return [weight for weight in weights if weight.requires_grad and weight.is_leaf]

    def refresh(self) -> bool:
        """Takes in changes to the model since the last step. True if it moved to a new device."""
        if has_moved := (device := self._look()) != self.device:
            self._settle_on(device)
        return has_moved

    def snapshot(self, modules: list[nn.Module] | None = None) -> Snapshot:
        """Of `modules`, or else of all, with those that the loss has yet to call."""
        snapshot = Snapshot(modules or self.modules, self.devices, self.buffer_changes)
        if not modules:
            self.external.follow(snapshot)
        return snapshot

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.autocast_dtype is None:
            return _NOTHING
        return torch.autocast(self.device.type, self.autocast_dtype)

    def tracking(self) -> contextlib.AbstractContextManager[None]:
        """Inside, modules outside the model are noticed, and BatchNorm works in its groups."""
        if self.batchnorm:
            return self.external.grouping(self.batchnorm, self._own_modules)
        return self.external

    def copy_of(self, batch: Batch, rows: Rows, trim: Trim | None = None) -> MicroBatch:
        """Some samples to run next, in a pass that will be rolled back."""
        self.running, self.external.in_loss = count_rows(rows), True
        self.has_graphs |= batch.has_graphs
        # On the CPU a real micro-batch is a view, which costs nothing.
        with uncounted() if self.device.type == "cpu" else _NOTHING:
            return MicroBatch(
                batch.on_device(rows, self.device, True, trim), self.running, batch, rows
            )

    def _look(self) -> torch.device:
        self._own_modules = modules = modules_of(self.module)
        self.external.inside = set(map(id, modules))
        self.parameters = parameters_in(modules)
        first = self.parameters[0] if self.parameters else next(self.module.buffers(), None)
        return torch.device("cpu") if first is None else first.device

    def _settle_on(self, device: torch.device) -> None:
        tensors = [*self.parameters, *self.module.buffers()]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ValueError(
                "The model has lazy layers, whose first run could not be rolled back. Run one "
                "small batch through it first."
            )
        self.device = device
        self.devices = list(dict.fromkeys([device, *(tensor.device for tensor in tensors)]))
