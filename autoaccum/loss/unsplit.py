"""An unsplit batch needs no weights, only a guard against a term with nothing to count."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum.counts import Number, as_is, unless_zero
from autoaccum.internals.call_hook import is_compiled
from autoaccum.internals.modes import wrapped_forward
from autoaccum.internals.recording import Recorder
from autoaccum.loss import graph
from autoaccum.loss.graph import Kind, Reduction
from autoaccum.loss.terms import Rule
from autoaccum.memory.tracker import bytes_of

_NOWHERE, _OUTSIDE_MODEL, _OUTSIDE_BACKBONE, _EVERYWHERE = range(4)
_NO_VALUES: Any = contextlib.nullcontext({})


class GuardedLoss:
    """Makes an empty term add 0, not 0/0, to the gradient. The host never waits for the device."""

    def __init__(
        self, loss: Tensor, samples: int, rule: Rule, values: Mapping[Any, Number]
    ) -> None:
        self._loss = loss.detach().reshape(()) if loss.ndim else loss.detach()
        self._terms: list[tuple[Reduction, list[Number]]] = []
        self._counts: list[Any] = []
        self._constants: list[Any] = []
        if loss.grad_fn is None or rule.reduction:
            return
        if entropy := graph.plain_entropy(loss):
            self._counts = [entropy[0]]
        # Waiting for the device costs less than another forward pass.
        elif not (graph.recomputes_when_read(loss) and loss.isfinite()):
            terms = graph.reductions(loss, values, samples, rule.opened, as_is, self._constants)
            self._terms = [(term, _guard(term)) for term in terms]
            self._counts = [count for _, counts in self._terms for count in counts]

    @property
    def lacks_values(self) -> bool:
        """Whether a term's NaN may hide other terms, whose values the graph does not keep."""
        several = len(self._terms) + len(self._constants) > 1 and bool(self._counts)
        return several and any(term.value is None for term, _ in self._terms)

    def any_empty(self) -> bool:
        """Makes the host wait."""
        return not all(self._counts)

    def value(self) -> Tensor:
        """The loss as a tensor of its own, without the empty terms."""
        if not self._counts:
            return self._loss.clone()
        if len(self._terms) + len(self._constants) < 2 or self.lacks_values:
            return _unless_empty(self._counts, self._loss)
        shares = [_unless_empty(counts, term.value) for term, counts in self._terms]
        constant = sum(filter(None, self._constants))
        rest = functools.reduce(operator.add, [*shares, constant] if constant else shares)
        if not all(isinstance(count, Tensor) for count in self._counts):
            return rest
        # The loss itself wherever it is sound, since it may hold constants that are in no term.
        sound = functools.reduce(torch.logical_and, self._counts).bool()
        return torch.where(sound, self._loss, rest)


class Scalars:
    """Records the values of a loss's scalars, but in no more of the model than has proved
    necessary, since it costs a Python call for each torch function."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._reach = _NOWHERE
        # The same at every step, or a compiled loss would be compiled anew.
        self._recorder, self._bind = Recorder(), functools.cache(functools.partial)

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
        eager = [module for module in skipped if not is_compiled(module)]
        try:
            with self._recorder as recorder, wrapped_forward(eager, recorder.paused, self._bind):
                yield recorder.values
        finally:
            self._recorder.values = {}


def _guard(term: Reduction) -> list[Number]:
    """What the term is divided by, as far as that is 0 or may be."""
    if term.kind not in (Kind.MEAN, Kind.SUM):
        return []
    counts = [term.count] if term.kind is Kind.MEAN and _may_be_zero(term.count) else []
    if (divisor := term.divisor) is not None and _may_be_zero(divisor):
        term.division.register_hook(
            lambda grads, _: (_unless_empty([divisor], grads[0]), *grads[1:])
        )
        counts.append(divisor)
    for weight in term.learned if counts else ():
        weight.product.register_hook(
            lambda grads, _: tuple(g if g is None else _unless_empty(counts, g) for g in grads)
        )
    return counts


def _may_be_zero(count: Number) -> bool:
    return isinstance(count, Tensor) or count == 0


def _unless_empty(counts: list[Number], value: Any) -> Tensor:
    for count in counts:
        value = unless_zero(count, value) if isinstance(count, Tensor) else torch.zeros_like(value)
    return value
