"""Questions that are answered without training: will it fit, and is a split step exact?"""

import contextlib
import inspect
import io
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torch.optim import Optimizer

from autoaccum import _torch
from autoaccum._torch import uncompiled, with_gradients
from autoaccum.accumulator import Accumulator
from autoaccum.batch.containers import tensors_in
from autoaccum.batch.split import count_groups
from autoaccum.grads import GradStash
from autoaccum.loss.compare import GRADIENT, Observation, Tolerance, relative_errors, uses_tf32
from autoaccum.loss.deterministic import Deterministic
from autoaccum.loss.objective import ComputeLoss, Objective, choose_loss, value_of
from autoaccum.loss.record import LOSS
from autoaccum.memory.budget import is_known, missing_state_bytes, step_temporary_bytes, unwrapped
from autoaccum.memory.planner import parts_for, required_parts
from autoaccum.memory.probe import units_within
from autoaccum.memory.tracker import bytes_of
from autoaccum.model import TrackedModel
from autoaccum.rollback.rng import RNGState
from autoaccum.types import (
    Auto,
    Size,
    format_size,
    is_count,
    parse_grad_accum,
    parse_size,
)

_STAND_IN = (512, 512)  # Large enough for factored and block-quantised state to show as such.


@dataclass(frozen=True)
class MemoryEstimate:
    """Where a step's memory goes, in bytes. `grad_accum` is None if no split is expected to fit."""

    weights: int
    gradients: int
    optimizer_state: int
    activations_per_sample: int
    memory: int
    batch_size: int
    grad_accum: int | None
    saving: str | None = None  # What else it takes, where no cut is fine enough.

    def __rich__(self) -> Table:
        verdict = f"fits with grad_accum {self.grad_accum}" if self.grad_accum else "does not fit"
        verdict += f", {self.saving}" if self.saving else ""
        table = Table("Memory for", "Size", caption=f"A batch of {self.batch_size} {verdict}")
        table.columns[1].justify = "right"
        table.min_width = 48
        for name, size in (
            ("Weights and buffers", self.weights),
            ("Gradients", self.gradients),
            ("Optimizer state", self.optimizer_state),
            ("Activations, per sample", self.activations_per_sample),
            ("Activations, unsplit batch", self.activations_per_sample * self.batch_size),
        ):
            table.add_row(name, format_size(size))
        table.add_section()
        table.add_row("Memory to fit in", format_size(self.memory))
        return table

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, force_jupyter=False, force_terminal=False).print(self)
        return text.getvalue().rstrip()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def estimate_memory(
    model: nn.Module,
    batch: Any,
    optimizers: Optimizer | Iterable[Optimizer] | None = None,
    compute_loss: ComputeLoss | None = None,
    *,
    memory_limit: Size | None = None,
    batch_size: int | None = None,
    **options: Any,
) -> MemoryEstimate:
    """Tells where the memory goes and which split is needed, without training.

    Args:
        batch: At least two samples of the size that training will see.
        memory_limit: The memory to plan for, which may be more than this device has. By default,
            what is free on the model's device.
        batch_size: The batch to plan for; by default, the size of `batch`.
        options: The Accumulator's.
    """
    accumulator = Accumulator(model, compute_loss, optimizers=optimizers, **options)
    budget, reader = accumulator.budget, accumulator.reader
    sample = reader.read(batch)
    if accumulator.strategy.is_sharded or len(reader.read(batch, grouped=False).cut(2)) < 2:
        raise ValueError("The estimate needs an unsharded model and at least two samples.")
    if batch_size is not None and not is_count(batch_size):
        raise ValueError(f"batch_size={batch_size!r} is not a number of samples. Give an int.")
    weights = bytes_of([*model.parameters(), *model.buffers()])
    gradients = bytes_of(p for p in model.parameters() if p.requires_grad)
    old_gradients = bytes_of(p.grad for p in model.parameters() if p.grad is not None)
    resident = bytes_of(budget.residents()) - old_gradients
    unknown = (o for o in map(unwrapped, budget.optimizers) if not is_known(o) and not o.state)
    missing = missing_state_bytes(budget.optimizers) + sum(map(_measured_state, unknown))
    if memory_limit is None:
        memory = (budget.memory.usable() or 0) + resident + old_gradients
    else:
        memory = parse_size(memory_limit, budget.memory.total())

    samples, room = int(batch_size or sample.samples), memory - resident - missing
    group = min(reader.group, samples)
    units, costs = count_groups(samples, group), accumulator.costs(batch)
    cost, saving = next(costs)
    setting = parse_grad_accum(options.get("grad_accum", "auto"))
    headroom = (setting if isinstance(setting, Auto) else Auto()).headroom
    capacity = units_within(cost, room) / group
    while capacity < 1 and isinstance(setting, Auto) and (following := next(costs, None)):
        capacity, saving = min(units_within(following[0], room) / group, 1), following[1]
    parts = max(
        parts_for(units, capacity * (1 - headroom), group),
        required_parts(setting, units, reader.group),
    )
    at_update = resident + missing + gradients + step_temporary_bytes(budget.optimizers)
    fits = capacity >= 1 and at_update <= memory
    return MemoryEstimate(
        weights=weights,
        gradients=gradients,
        optimizer_state=resident - weights + missing,
        activations_per_sample=int(cost[-1][1]),
        memory=memory,
        batch_size=samples,
        grad_accum=(min(parts, units) if capacity >= 2 else units) if fits else None,
        saving=saving if fits and saving else None,
    )


def _measured_state(optimizer: Optimizer) -> int:
    """Steps a new optimizer of the same kind on a stand-in for each group of parameters."""
    accepted = inspect.signature(type(optimizer)).parameters
    defaults = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    total = 0.0
    for group in optimizer.param_groups:
        if trained := [parameter for parameter in group["params"] if parameter.requires_grad]:
            stand_in = nn.Parameter(trained[0].new_ones(_STAND_IN))
            stand_in.grad = torch.ones_like(stand_in)
            rng = RNGState([stand_in.device])
            try:
                twin = type(optimizer)([group | {"params": [stand_in]}], **defaults)
                twin.step()
                copies = bytes_of(tensors_in(list(twin.state.values()))) / bytes_of([stand_in])
            except Exception:  # It may need a closure, or arguments that it does not keep.
                copies = 2  # Adam's.
            rng.restore()
            total += copies * bytes_of(trained)
    return int(total)


_RANDOMNESS = (
    "dropout or other random numbers. Each micro-batch draws its own, so the update is the same "
    "in distribution and nothing needs to change"
)
_COUNT = (
    "a wrong count: the micro-batches are right but their weights are not. Return "
    "`Loss(total, count)` with the count that the whole batch's loss divides by"
)
_COUPLED = (
    "a coupled loss, in which samples depend on each other. Return it as a plain tensor, with "
    '`reduction="whole"` or none'
)
_UNTESTABLE = (
    "random numbers that cannot be switched off, which would hide a loss that mixes its samples. "
    '`reduction="whole"` is right either way'
)


@dataclass(frozen=True)
class Verification:
    """Relative errors of a split step, and their likely causes; true if there are none."""

    gradient_error: float
    loss_error: float
    causes: tuple[str, ...]
    way: str = ""  # How a step runs this loss, and what the check found.

    def __bool__(self) -> bool:
        return not self.causes

    def __str__(self) -> str:
        verdict = [f"Likely cause: {cause}." for cause in self.causes] or ["The split is exact."]
        way = [self.way] if self.way else []
        errors = f"gradient {self.gradient_error:.1e}, loss {self.loss_error:.1e}"
        return "\n".join([f"Relative error of split against unsplit: {errors}.", *way, *verdict])


def verify(
    model: nn.Module,
    batch: Any,
    compute_loss: ComputeLoss | None = None,
    *,
    grad_accum: int | None = None,
    **options: Any,
) -> Verification:
    """Prints how far a split step is from the unsplit one, and why. It changes nothing.

    `batch` must fit in memory whole. `options` are the Accumulator's. The default split is into
    three parts, or two for fewer than six samples.
    """
    with with_gradients():
        check = _Verifier(model, batch, compute_loss, grad_accum, options)
        errors, way = check.errors(), check.way
        with uncompiled():  # Causes are looked for by changing what functions do.
            causes = () if check.passes(errors) else tuple(check.causes())
    result = Verification(*errors, causes, way)
    print(result)
    return result


class _Quiet(Accumulator):
    _IS_QUIET = True


class _Verifier:
    def __init__(
        self, model: nn.Module, data: Any, loss: Any, parts: int | None, options: dict[str, Any]
    ) -> None:
        accumulator = Accumulator(model, loss, **options)
        if accumulator.strategy.size > 1:
            raise ValueError(
                "`verify` runs in one process. Give it the model before it is wrapped."
            )
        # The reference has a view of the model of its own, and shares nothing with the split step.
        group, precision = options.get("batchnorm_group"), options.get("precision", "fp32")
        self._model = TrackedModel(model, group, precision)
        compute_loss = choose_loss(loss, options.get("criterion"))
        self._objective = Objective(self._model, compute_loss, None, trains=True)
        self._batch = accumulator.reader.read(data)
        units = self._batch.units
        self._parts = (3 if units >= 6 else 2) if parts is None else parts
        if isinstance(parts, str | Auto):
            raise TypeError(f"`verify` needs a fixed split, such as `grad_accum=3`, not {parts!r}.")
        self._accumulator = lambda: _Quiet(model, loss, grad_accum=self._parts, **options)
        self._accumulator()  # Checks `grad_accum`.
        if len(self._batch.cut(self._parts)) < 2:
            raise ValueError(
                "`verify` needs a split: give it at least two samples (or BatchNorm groups), and "
                "a `grad_accum` of 2 or more."
            )
        self._whole = slice(0, self._batch.samples)
        self._leaves = [p for p in dict.fromkeys(self._model.parameters) if p.requires_grad]
        self._dtypes: set[Any] = set()  # Of the loss.
        self.way = ""
        with self._untouched() as gradients:  # Finds those outside the model.
            self._plain(self._whole, sum, gradients)
            self._leaves = list(gradients.leaves.values())

    def errors(self, mode: Any = None) -> tuple[float, float]:
        with mode or contextlib.nullcontext():
            loss, gradient = self._plain(self._whole, sum)
            with self._untouched():
                data = self._model.copy_of(self._batch, self._whole).data
                accumulator = self._accumulator()
                split_loss = accumulator.backward(data).loss
                self.way = accumulator.findings()
                split_gradient = self._flat([leaf.grad for leaf in self._leaves])
        return self._errors((loss, gradient), (split_loss.cpu().double(), split_gradient))

    def _errors(self, expected: Any, found: Any) -> tuple[float, float]:
        first, second = (Observation({LOSS: v}, {0: g}, frozenset()) for v, g in (expected, found))
        errors = relative_errors(first, second, floors=Tolerance(1e-300, 1e-300))
        gradient, loss = (
            math.inf if math.isnan(e) else e for e in (errors[GRADIENT], errors[LOSS])
        )
        return gradient, loss

    def passes(self, errors: tuple[float, float]) -> bool:
        model = self._model
        dtypes = self._dtypes | {model.autocast_dtype, *(p.dtype for p in model.parameters)}
        if torch.is_autocast_enabled(model.device.type):
            dtypes.add(torch.get_autocast_dtype(model.device.type))
        if dtypes <= {None, torch.float64}:
            return max(errors) <= 1e-9
        rounding = Tolerance.of(filter(None, dtypes), uses_tf32(model.device)).values
        return max(errors) <= max(rounding, 1e-4)

    def causes(self) -> Iterator[str]:
        controlled = self.errors(Deterministic())
        errors = self.errors(Deterministic(randomness=False))
        if not (self.passes(errors) or math.isclose(max(errors), max(controlled), rel_tol=1e-3)):
            yield _RANDOMNESS
        if not self.passes(controlled):
            with Deterministic():
                yield self._cause_in_loss()

    def _cause_in_loss(self) -> str:
        with self._untouched(), self._model:
            before = self._model.snapshot()
            returned = self._objective.call(self._model.copy_of(self._batch))
            if before.rng.has_moved():
                return _UNTESTABLE
        # If only the weights are wrong, some other mix of the parts' gradients gives the whole's.
        whole = self._plain(self._whole, sum)[1]
        count = len(returned.terms)
        parts = [
            self._plain(rows, lambda values, index=index: values[index])[1].nan_to_num()  # type: ignore[misc]
            for rows in self._batch.cut(self._parts)
            for index in range(count)
        ]
        basis = torch.stack(parts, dim=1)
        mixed = basis @ torch.linalg.lstsq(basis, whole[:, None].nan_to_num()).solution[:, 0]
        return _COUNT if self.passes(self._errors((whole, whole), (whole, mixed))) else _COUPLED

    def _plain(
        self, rows: slice, pick: Callable[[list[Any]], Any], finder: GradStash | None = None
    ) -> tuple[Tensor, Tensor]:
        """The loss of some samples and its gradient, by autograd alone."""
        with self._untouched() as gradients, self._model:
            terms = self._objective.call(self._model.copy_of(self._batch, rows)).terms
            loss = pick([value_of(term) for term in terms])
            self._dtypes.add(loss.dtype)
            for holder in filter(None, (finder, gradients)):
                holder.adopt(_torch.leaves_of([loss]))
            if loss.requires_grad:
                loss.backward()
            return loss.detach().cpu().double().reshape(()), self._flat(
                [leaf.grad for leaf in self._leaves]
            )

    @contextlib.contextmanager
    def _untouched(self) -> Iterator[GradStash]:
        before, gradients = self._model.snapshot(), GradStash(self._leaves)
        try:
            yield gradients
        finally:
            gradients.roll_back()
            before.restore()

    def _flat(self, grads: list[Tensor | None]) -> Tensor:
        filled = (
            torch.zeros_like(leaf) if grad is None else grad.to_dense()
            for leaf, grad in zip(self._leaves, grads, strict=True)
        )
        return torch.cat([grad.cpu().double().flatten() for grad in filled])
