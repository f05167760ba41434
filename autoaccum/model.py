"""The model as a step runs it: where it lives, its precision, and all the modules that its loss
calls. Those may lie outside it, as a discriminator, a teacher or a criterion does."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from autoaccum import _torch
from autoaccum._torch import NOTHING, Context, is_torchs_own, modules_of, parameters_in
from autoaccum.batch.containers import tensors_in
from autoaccum.batch.layout import Rows
from autoaccum.batch.split import Batch, MicroBatch, count_rows
from autoaccum.batch.text import Trim
from autoaccum.layers.batchnorm import GroupedBatchNorm, keeps_statistics, uses_batch_statistics
from autoaccum.memory.tracker import uncounted
from autoaccum.rollback.attributes import SavedAttributes
from autoaccum.rollback.buffers import Changes, SavedBuffers
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.types import as_python, is_count

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class TrackedModel:
    """Inside `with`, it meets the outside modules that the loss calls, so that snapshots cover
    them, and BatchNorm works in its groups."""

    def __init__(self, module: nn.Module, batchnorm_group: Any, precision: str) -> None:
        batchnorm_group = as_python(batchnorm_group)
        if isinstance(batchnorm_group, str) and batchnorm_group == "batch":
            batchnorm_group = None
        elif batchnorm_group is not None and not is_count(batchnorm_group):
            raise ValueError(
                f"batchnorm_group={batchnorm_group!r} is not a number of samples. Give an int "
                'such as 32, or None or "batch" for the whole batch.'
            )
        if precision not in _PRECISIONS:
            raise ValueError(f'precision={precision!r} is unknown. Give "fp32", "bf16" or "fp16".')
        self.module = module  # What `compute_loss` is given.
        self.running = 0  # The samples in the latest micro-batch.
        self.in_loss = False  # A loader's transforms and the metrics are modules too.
        self.has_graphs = False  # Whether any batch has held some.
        # Whether a layer has taken statistics over its samples in this attempt. Its flags may not
        # show that afterwards, since a loss can call `train()` and then `eval()`.
        self.has_pooled = False
        self.batchnorm = batchnorm_group and GroupedBatchNorm(batchnorm_group, lambda: self.running)
        self.roots: dict[str, Any] = {}  # From which the variables of the loss can be reached.
        self.splitter: Any = None  # While whole-batch mode runs module calls in micro-batches.
        # Surrounds each call of the loss and its backward pass, where one sample is too large.
        self.saving: Callable[[], Context] = contextlib.nullcontext
        self.autocast_dtype = _PRECISIONS[precision]
        self.buffer_changes = Changes()
        # Outside modules are remembered, since a compiled loss shows them only when uncompiled.
        self._outside: dict[int, weakref.ref[nn.Module]] = {}
        self._snapshots: list[weakref.ref[Snapshot]] = []  # Those of the running step.
        self._grouping: contextlib.ExitStack | None = None
        self.device = torch.device("cpu")
        self.devices: list[torch.device] = []
        self.refresh()

    def refresh(self) -> bool:
        """Takes in changes to the model since the last step. True if it moved to a new device."""
        self._own = modules_of(self.module)
        self.inside = set(map(id, self._own))
        self.parameters = parameters_in(self._own)
        first = self.parameters[0] if self.parameters else next(self.module.buffers(), None)
        device = torch.device("cpu") if first is None else first.device
        if self.devices and device == self.device:
            return False
        tensors = [*self.parameters, *self.module.buffers()]
        self.device = device
        self.devices = list(dict.fromkeys([device, *(tensor.device for tensor in tensors)]))
        return True

    def __enter__(self) -> None:
        if self.batchnorm:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self.batchnorm.applied(self._own))
                stack.enter_context(self.batchnorm.applied(self._outside_modules(), lasting=False))
                self._grouping = stack.pop_all()
        _torch.listen_to_calls(self)
        self._outer, _torch.thread.model = _torch.thread.model, self

    def __exit__(self, *_: object) -> None:
        _torch.thread.model, self._outer = self._outer, None
        _torch.stop_listening(self)
        self.in_loss, self._snapshots = False, []
        if self._grouping:
            self._grouping.close()
            self._grouping = None

    def modules(self) -> list[nn.Module]:
        """The model's, and those outside it that the loss has called."""
        return self._own + self._outside_modules() if self._outside else self._own

    def trained_weights(self) -> list[Tensor]:
        return [p for p in parameters_in(self.modules()) if p.requires_grad and p.is_leaf]

    def has_batch_statistics(self) -> bool:
        """Whether some layer normalises by the samples that it is given."""
        return any(map(uses_batch_statistics, self.modules()))

    def needs_whole_batch(self, modules: list[nn.Module] | None = None) -> bool:
        """Whether some layer takes statistics that would differ in a micro-batch."""
        return any(
            not self.batchnorm if uses_batch_statistics(module) else keeps_statistics(module)
            for module in modules or self.modules()
        )

    def snapshot(self, modules: list[nn.Module] | None = None) -> Snapshot:
        """Of `modules`, or else of all that the loss can reach or has yet to call."""
        roots = None if modules else self.roots
        snapshot = Snapshot(modules or self.modules(), self.devices, self.buffer_changes, roots)
        if not modules:
            self._snapshots = [
                *filter(weakref.ref.__call__, self._snapshots),
                weakref.ref(snapshot),
            ]
        return snapshot

    def before_write(self, target: Any) -> None:
        """The loss is about to change this tensor, or each of this list, in place."""
        with _torch.without_modes():
            for tensor in tensors_in(target):
                if tensor.grad_fn is None and type(tensor) in (Tensor, nn.Parameter):
                    for snapshot in filter(None, (ref() for ref in self._snapshots)):
                        snapshot.buffers.before_write(_torch.storage_id(tensor))

    def gradient_hook(self, modules: list[nn.Module] | None = None) -> str | None:
        """Names a hook that would see each micro-batch's gradient, and not the batch's."""
        for module in modules or self.modules():
            if module._backward_hooks or module._backward_pre_hooks:
                return f"the backward hook of {type(module).__name__}"
            for name, parameter in module._parameters.items():
                if parameter is not None and parameter._backward_hooks:
                    return f"the gradient hook on `{type(module).__name__}.{name}`"
        return None

    def autocast(self) -> Context:
        if self.autocast_dtype is None:
            return NOTHING
        return torch.autocast(self.device.type, self.autocast_dtype)

    def copy_of(
        self, batch: Batch, rows: Rows | None = None, trim: Trim | None = None
    ) -> MicroBatch:
        """Some samples, or all, to run next in a pass that will be rolled back."""
        rows = slice(0, batch.samples) if rows is None else rows
        self.running, self.in_loss = count_rows(rows), True
        self.has_graphs |= batch.has_graphs
        # On the CPU a real micro-batch is a view, which costs nothing.
        with uncounted() if self.device.type == "cpu" else NOTHING:
            data = batch.on_device(rows, self.device, True, trim)
        return MicroBatch(data, self.running, batch, rows)

    # For the hook on module calls.

    def is_stranger(self, module: nn.Module) -> bool:
        """Whether a module outside the model is new, and has anything to roll back."""
        has_parts = module._modules or module._parameters or isinstance(module, _NormBase)
        is_plain = not has_parts and is_torchs_own(module)  # Such as `nn.MSELoss()`.
        return self.in_loss and not is_plain and self._is_new(module)

    def first_call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        saved = self._meet(module)
        try:
            return module._wrapped_call_impl(*args, **kwargs)
        finally:
            saved.attributes.keep_only_changes()

    def _meet(self, module: nn.Module) -> SavedBuffers:
        with _torch.without_modes():  # Or the copies would be recorded as part of the loss.
            new = list(filter(self._is_new, modules_of(module)))
            saved = SavedBuffers(new, self.buffer_changes)
        for ref in self._snapshots:
            if snapshot := ref():
                snapshot.buffers.include(new, saved)
        if self.batchnorm and self._grouping:
            self._grouping.enter_context(self.batchnorm.applied(new, lasting=False))
        self._outside.update({id(m): weakref.ref(m) for m in new})
        return saved

    def _is_new(self, module: nn.Module) -> bool:
        ref = self._outside.get(id(module))
        if (ref and ref() is module) or id(module) in self.inside or type(module).__hash__ is None:
            return False
        return "_initialize_hook" not in vars(module)  # A lazy layer's first run cannot be undone.

    def _outside_modules(self) -> list[nn.Module]:
        alive = {key: module for key, ref in self._outside.items() if (module := ref()) is not None}
        self._outside = {key: self._outside[key] for key in alive if key not in self.inside}
        return [alive[key] for key in self._outside]


_torch.hide_from_compiler(TrackedModel._meet)
_torch.hide_from_compiler(SavedAttributes.keep_only_changes)
_torch.hide_from_compiler(TrackedModel.first_call, with_callees=False)
