"""An unsplit batch needs no weights, only a guard against a term with nothing to count."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum.memory.tracker import bytes_of
from autoaccum.step import graph
from autoaccum.step.batchnorm import wrapped_forward
from autoaccum.step.graph import Kind, Reduction
from autoaccum.step.numbers import Number, as_is
from autoaccum.step.recording import Recorder
from autoaccum.step.terms import Rule

Flag = bool | Tensor

_NOWHERE, _OUTSIDE_MODEL, _OUTSIDE_BACKBONE, _EVERYWHERE = range(4)
_NO_VALUES: Any = contextlib.nullcontext({})


class GuardedLoss:
    """Makes an empty term add 0, not 0/0, to the gradient. The host never waits for the device."""

    def __init__(
        self, loss: Tensor, samples: int, rule: Rule, values: Mapping[Any, Number]
    ) -> None:
        self._loss = loss.detach().reshape(()) if loss.ndim else loss.detach()
        readable = loss.grad_fn is not None and not rule.reduction
        if readable and graph.recomputes_when_read(loss):
            readable = not loss.isfinite()  # Waiting costs less than another forward pass.
        terms = graph.reductions(loss, values, samples, rule.open_stacks, as_is) if readable else []
        self._terms = [(term, _guard(term)) for term in terms]
        self.any_empty = _either([empty for _, empty in self._terms])

    @property
    def lacks_values(self) -> bool:
        """Whether a term's NaN may hide other terms, whose values the graph does not keep."""
        several = len(self._terms) > 1 and self.any_empty is not False
        return several and any(term.value is None for term, _ in self._terms)

    def value(self) -> Tensor:
        """The loss as a tensor of its own, without the empty terms."""
        if self.any_empty is False:
            return self._loss.clone()
        shares = [
            _unless(empty, term.value)
            for term, empty in self._terms
            if len(self._terms) > 1 and isinstance(term.value, Tensor)
        ]
        if not shares:
            return _unless(self.any_empty, self._loss)
        rest = functools.reduce(operator.add, shares)
        return rest if self.any_empty is True else torch.where(self.any_empty, rest, self._loss)


class Scalars:
    """Records the values of a loss's scalars, but in no more of the model than has proved
    necessary, since it costs a Python call for each torch function."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._reach = _NOWHERE

    def learn(self, loss: GuardedLoss) -> bool:
        """Whether the next pass will record more, since this one has missed some terms."""
        if widens := loss.lacks_values and self._reach < _EVERYWHERE:
            self._reach += 1
        return widens

    def recording(self) -> contextlib.AbstractContextManager[Mapping[Any, Number]]:
        return _NO_VALUES if self._reach == _NOWHERE else self._recording()

    @functools.cached_property
    def _backbone(self) -> list[nn.Module]:
        return sorted(self._model.children(), key=lambda child: bytes_of(child.parameters()))[-1:]

    @contextlib.contextmanager
    def _recording(self) -> Iterator[Mapping[Any, Number]]:
        skipped = [self._model] if self._reach == _OUTSIDE_MODEL else []
        if self._reach == _OUTSIDE_BACKBONE:
            skipped = self._backbone
        # After `module.compile()`, a new forward would be compiled anew.
        eager = [module for module in skipped if module._compiled_call_impl is None]
        with Recorder() as recorder, wrapped_forward(eager, recorder.paused):
            yield recorder.values


def _guard(term: Reduction) -> Flag:
    """Whether the term is empty; False where that is certain without looking at the device."""
    if term.kind not in (Kind.MEAN, Kind.SUM):
        return False
    flags: list[Flag] = [term.count == 0] if term.kind is Kind.MEAN else []
    if term.divisor is not None and (by_zero := term.divisor == 0) is not False:
        term.division.register_hook(lambda grads, _: (_unless(by_zero, grads[0]), *grads[1:]))
        flags.append(by_zero)
    return _either(flags)


def _either(flags: list[Flag]) -> Flag:
    if any(flag is True for flag in flags):
        return True
    unknown = [flag for flag in flags if flag is not False]
    return functools.reduce(operator.or_, unknown) if unknown else False


def _unless(empty: Flag, value: Tensor) -> Tensor:
    if isinstance(empty, Tensor):
        return value.masked_fill(empty.reshape(()), 0)
    return torch.zeros_like(value) if empty else value
