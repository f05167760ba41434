"""Compares a split step with plain PyTorch on the whole batch, and names what differs."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum.accumulator import Accumulator
from autoaccum.errors import SplitWarning
from autoaccum.internals import engine
from autoaccum.internals.deterministic import Deterministic
from autoaccum.internals.modes import uncompiled, with_gradients
from autoaccum.loss import terms
from autoaccum.loss.objective import Objective
from autoaccum.model.default_loss import ComputeLoss, choose_loss
from autoaccum.model.tracked import TrackedModel
from autoaccum.rollback.gradients import Gradients

_RANDOMNESS = (
    "dropout or other random numbers. Each micro-batch draws its own, so the update is the same "
    "in distribution and nothing needs to change"
)
_BATCHNORM = (
    "BatchNorm, which sees one micro-batch at a time. Pass `batchnorm_group=`, or put those "
    "layers in eval mode"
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
    with with_gradients(), warnings.catch_warnings():
        warnings.simplefilter("ignore", SplitWarning)
        check = _Check(model, batch, compute_loss, grad_accum, options)
        errors, way = check.errors(), check.way
        with uncompiled():  # Causes are looked for by changing what functions do.
            causes = () if check.passes(errors) else tuple(check.causes())
    result = Verification(*errors, causes, way)
    print(result)
    return result


class _Quiet(Accumulator):
    _ANNOUNCES = False


class _Check:
    def __init__(
        self, model: nn.Module, data: Any, loss: Any, parts: int | None, options: dict[str, Any]
    ) -> None:
        accumulator = Accumulator(model, loss, **options)
        if accumulator.strategy.size > 1:
            raise ValueError(
                "`verify` runs in one process. Give it the model before it is wrapped."
            )
        if accumulator.reader.group is None:
            raise ValueError(
                '`batchnorm_group="batch"` cuts no batch, so there is nothing to verify.'
            )
        # The reference has a view of the model of its own, and shares nothing with the split step.
        group, precision = options.get("batchnorm_group"), options.get("precision", "fp32")
        self._model = TrackedModel(model, group, precision)
        compute_loss = choose_loss(loss, options.get("criterion"))
        self._objective = Objective(self._model, compute_loss, None, trains=True)
        self._batch = accumulator.reader.read(data)
        units = self._batch.units
        self._parts = (3 if units >= 6 else 2) if parts is None else parts
        self._accumulator = lambda: _Quiet(model, loss, grad_accum=self._parts, **options)
        self._accumulator()  # Checks `grad_accum`.
        if len(self._batch.cut(self._parts)) < 2:
            raise ValueError(
                "`verify` needs a split: give it at least two samples (or BatchNorm groups), and "
                "a `grad_accum` of 2 or more."
            )
        self._whole = slice(0, self._batch.samples)
        self._leaves = [p for p in dict.fromkeys(self._model.parameters) if p.requires_grad]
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
        return _relative(split_gradient, gradient), _relative(split_loss.cpu().double(), loss)

    def passes(self, errors: tuple[float, float]) -> bool:
        tolerance = self._objective.tolerance()
        return max(errors) <= (1e-9 if tolerance <= 1e-6 else tolerance)

    def causes(self) -> Iterator[str]:
        controlled = self.errors(Deterministic())
        exact_when_controlled = self.passes(controlled)
        for cause, mode in (
            (_RANDOMNESS, Deterministic(randomness=False)),
            (_BATCHNORM, Deterministic(batchnorm=False)),
        ):
            errors = self.errors(mode)
            if not self.passes(errors) and not math.isclose(
                max(errors), max(controlled), rel_tol=1e-3
            ):
                yield cause
        if not exact_when_controlled:
            with Deterministic():
                yield self._cause_in_loss()

    def _cause_in_loss(self) -> str:
        with self._untouched(), self._model.tracking():
            before = self._model.snapshot()
            loss = self._objective.call(self._model.copy_of(self._batch, self._whole)).loss
            if before.rng.has_moved():
                return _UNTESTABLE
        # If only the weights are wrong, some other mix of the parts' gradients gives the whole's.
        whole = self._plain(self._whole, sum)[1]
        count = 1 if isinstance(loss, Tensor) else len(loss)
        parts = [
            self._plain(rows, lambda values, index=index: values[index])[1].nan_to_num()  # type: ignore[misc]
            for rows in self._batch.cut(self._parts)
            for index in range(count)
        ]
        basis = torch.stack(parts, dim=1)
        mixed = basis @ torch.linalg.lstsq(basis, whole[:, None].nan_to_num()).solution[:, 0]
        return _COUNT if self.passes((_relative(mixed, whole), 0.0)) else _COUPLED

    def _plain(
        self, rows: slice, pick: Callable[[list[Tensor]], Any], finder: Gradients | None = None
    ) -> tuple[Tensor, Tensor]:
        """The loss of some samples and its gradient, by autograd alone."""
        with self._untouched() as gradients, self._model.tracking():
            returned = self._objective.call(self._model.copy_of(self._batch, rows)).loss
            loss = pick(terms.plain_values(returned))
            for holder in filter(None, (finder, gradients)):
                holder.adopt(engine.leaves_of(loss))
            if loss.requires_grad:
                loss.backward()
            return loss.detach().cpu().double(), self._flat([leaf.grad for leaf in self._leaves])

    @contextlib.contextmanager
    def _untouched(self) -> Iterator[Gradients]:
        before, gradients = self._model.snapshot(), Gradients(self._leaves)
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


def _relative(value: Tensor, reference: Tensor) -> float:
    error = float((value - reference).norm() / reference.norm().clamp(min=1e-300))
    return math.inf if math.isnan(error) else error
