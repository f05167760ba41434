"""Calls the user's loss on a micro-batch, and reads what it returns."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from autoaccum import _torch
from autoaccum.batch.containers import detached
from autoaccum.batch.split import MicroBatch
from autoaccum.facts import Doubt, Facts, Restart
from autoaccum.loss import labels
from autoaccum.loss.means import FUNCTIONS, EmptyMeans, Kind, Number, OpaqueModules, ratio
from autoaccum.loss.record import INPUT, LOSS, Node, Record, Recorder, numbers_in
from autoaccum.model import TrackedModel
from autoaccum.types import Loss

ComputeLoss = Callable[[Any, Any], Any]
Term = Tensor | Loss | float

# What an output that is not read from the record is a mean over, beside `labels.COUNTS`.
SAMPLES, SUM = "samples", "sum"
SHOWN = "mean"  # The count that the record shows, or else the samples.

_TWO_COUNTS = Doubt(
    "it divides by a count and then by the number of samples, so only `Loss(total, count)` can "
    "say which of the two it is a mean over"
)


class Returned(NamedTuple):
    """What `compute_loss` gave."""

    terms: list[Term]  # Their sum is trained.
    named: dict[str, Term]
    outputs: Any

    def loss(self) -> Tensor:
        """With its graph, for a call that has seen the whole batch."""
        loss: Any = value_of(self.terms[0])
        for term in self.terms[1:]:
            loss = loss + value_of(term)
        return loss

    def values(self, loss: Tensor) -> dict[str, Tensor]:
        """The detached loss and named losses of such a call."""
        values = {LOSS: loss.detach().clone()}  # A CUDA graph's next run would overwrite it.
        for name, term in self.named.items():
            value = value_of(term)
            wide = None if isinstance(value, Tensor) else torch.float64
            values[name] = torch.as_tensor(value, dtype=wide).detach().clone()
        return values


class Objective:
    """One use of a loss, for training or for evaluation."""

    def __init__(
        self, model: TrackedModel, compute_loss: ComputeLoss, reduction: str | None, trains: bool
    ) -> None:
        if reduction not in (None, "mean", "sum", "whole"):
            raise ValueError(
                f'reduction={reduction!r} is unknown. Give "mean" or "sum" (over the samples), '
                '"whole" to run the loss once on the whole batch, or None to have it found out.'
            )
        self.model, self.compute_loss, self.trains = model, compute_loss, trains
        self.is_whole = reduction == "whole"
        self.reduction = None if self.is_whole else reduction
        self.has_pairs = False  # Whether an adapter vouches that its cuts take a sample's own rows.
        # An adapter passes what its user logs as named losses. Those are each rank's own, and are
        # left out once each rank calls the loss only once.
        self.has_logs = self.skips_logs = False
        self.graph_size = 0  # The autograd nodes that the latest call made.
        self._opaque = OpaqueModules()
        self._has_returned = False

    def call(self, micro_batch: MicroBatch, mode: EmptyMeans | None = None) -> Returned:
        model, nodes = self.model, _torch.nodes_made()
        with model.autocast(), mode or EmptyMeans(self._opaque):
            result = self.compute_loss(model.module, micro_batch.data)
        self.graph_size = _torch.nodes_made() - nodes
        if type(result) is Tensor and not result.ndim and not result.dtype.is_complex:
            return Returned([result], {}, None)
        returned = unpack(result, may_wait=not self._has_returned)
        self._has_returned = True
        return returned._replace(named={}) if self.skips_logs else returned

    def record(self, micro_batch: MicroBatch, answers: Any = (), deep: bool = False) -> "Recording":
        return self.record_with(Recorder(self._opaque, answers, deep), micro_batch)

    def record_with(self, recorder: Recorder, micro_batch: MicroBatch) -> "Recording":
        return Recording(recorder, self.call(micro_batch, recorder), micro_batch, self.reduction)

    def modules_met(self) -> list[tuple[type, bool]]:
        """While this changes, so do the records, since a module is open until it has been met."""
        return list(self._opaque.known.items())

    def needs_graph(self, error: BaseException, facts: Facts) -> bool:
        """Whether an error shows that the loss takes a gradient itself, as a penalty may."""
        lacks_graph = not self.trains and "require grad" in str(error)
        return not facts.differentiates and (lacks_graph or _torch.lacks_activations(error))

    def forward_only(self, differentiates: bool) -> _torch.Context:
        """Surrounds a call that no backward pass will follow."""
        if differentiates:
            return _torch.NOTHING
        return _torch.graph_without_activations() if self.trains else torch.no_grad()


class Recording(NamedTuple):
    """One recorded call of the loss."""

    recorder: Recorder
    returned: Returned
    micro_batch: MicroBatch
    reduction: str | None

    def read(self, counts: Mapping[str, str], without: frozenset[str] = frozenset()) -> Record:
        """The record, in which each output named in `counts` is one mean with that count."""
        terms, named = self.returned.terms, self.returned.named
        if LOSS in counts and not isinstance(terms[0], Loss):
            trained = [self._node(self.returned.loss(), counts[LOSS])]
            outputs = {"loss": trained[0]} if "loss" in named else {}
        else:
            trained = []
            for term in terms:
                trained.append(self._node(term, self.reduction))
            outputs = dict(zip(["loss"] if "loss" in named else named, trained, strict=False))
        if named:
            known, outputs = outputs, {}
            for name in (name for name in named if name not in without):
                taken = outputs.values()
                outputs[name] = known.get(name) or self._node(named[name], counts.get(name), taken)
        outputs[LOSS] = trained[0] if len(trained) == 1 else self.recorder.add_up(trained)
        return self.recorder.record(outputs, trained)

    def outline(self) -> Hashable:
        """What has to stay the same for the counts of unreadable outputs to hold. Unlike a key,
        it does not change with the number of turns that a loop takes."""
        calls = frozenset((node.name, node.site) for node in self.read({}).nodes)
        return calls, labels.kind_of(self.micro_batch.batch)

    def _node(self, term: Term, count: str | None, taken: Any = ()) -> Node:
        recorder, samples = self.recorder, self.micro_batch.samples
        if isinstance(term, Loss):
            number = term.count if isinstance(term.count, Tensor) else float(term.count)
            return recorder.declare(term.total, _as_scalar(number), True, _size_of(number, samples))
        if count is None:
            if isinstance(term, Tensor):
                return recorder.node_of(term)
            return recorder.number(term, taken)
        value = term if isinstance(term, Tensor) else torch.tensor(term, dtype=torch.float64)
        found: Number | None = float(samples)
        if count == SUM:
            found = None
        elif count in labels.COUNTS:
            found = labels.count(self.micro_batch, count)
        elif count == SHOWN and (shown := _shown_count(recorder.node_of(value), samples)):
            return recorder.declare(value, shown[0], False, shown[1])
        if found is not None and not value.is_floating_point():
            value = value.double()
        return recorder.declare(value, found, False, _size_of(found, samples))


def _as_scalar(number: Number) -> Number:
    return number.reshape(()) if isinstance(number, Tensor) else number


def _size_of(count: Number | None, samples: int) -> int:
    """About how large a count is, without waiting for the device."""
    return max(samples, int(count) if isinstance(count, float) else 0)


def _shown_count(loss: Node, samples: int) -> tuple[Number, int] | None:
    """The first count that depends on the data, and the elements that it counts among.

    Inside `total / len(x)` it may be a single sample's, as where a detector divides each image's
    loss by that image's boxes. Or the division may be by a constant, so neither weight is safe.
    """
    nodes = [(loss, False)]
    for node, is_averaged in nodes:
        is_division = bool(node.func) and FUNCTIONS[node.func].kind is Kind.DIVISION
        if found := _count_of(node, is_division):
            if is_averaged:
                raise Restart(_TWO_COUNTS)
            return found
        if is_division:
            is_averaged |= samples in numbers_in(node.args)
            nodes += [(total, is_averaged) for total in node.parents[:1]]
        elif not node.reduced and node.shape.numel() == 1:
            nodes += [(parent, is_averaged) for parent in node.parents]
    return None


def _count_of(node: Node, is_division: bool) -> tuple[Number, int] | None:
    if node.reduced:
        count = node.reduced.count
        if isinstance(count, Tensor) or (count is not None and node.is_selection):
            return count, node.reduced.elements
    elif is_division and len(node.parents) == 2:
        total, divisor = node.parents
        while not divisor.reduced and len(divisor.parents) == 1:  # Such as a clamp.
            divisor = divisor.parents[0]
        is_count = not divisor.shape and (divisor.reduced or divisor.name == INPUT)
        if total.reduced and total.is_plain_sum and is_count and not divisor.has_grad:
            return divisor.value, total.reduced.elements
    return None


def value_of(term: Term) -> Number:
    if not isinstance(term, Loss):
        return term
    return ratio(term.total, _as_scalar(term.count))


def unpack(result: Any, may_wait: bool = False) -> Returned:
    """Checks what `compute_loss` has returned, and takes it apart. A count that is on a GPU is
    read only if the host `may_wait` for it."""
    outputs = None
    if isinstance(result, tuple) and len(result) == 2 and not isinstance(result[1], Loss):
        result, outputs = result
        if isinstance(outputs, Tensor) and outputs.ndim == 0 and outputs.requires_grad:
            if isinstance(result, Tensor) and result.numel() != 1:
                raise TypeError(
                    "`compute_loss` returned (outputs, loss). Return the loss first: "
                    "`return loss, logits`, or the loss alone."
                )
            raise TypeError(
                "`compute_loss` returned two losses, but a pair means (loss, extra outputs). "
                "Add them up, name them in a dict, or detach the second."
            )
        outputs = detached(outputs)
    if isinstance(result, Mapping):
        named = {name: _checked_named(name, term, may_wait) for name, term in result.items()}
        terms = [named["loss"]] if "loss" in named else list(named.values())
        if not any(isinstance(term, Tensor | Loss) for term in terms):
            raise TypeError(
                '`compute_loss` returned a dict with no tensor to train. Its "loss" is trained, or '
                "else the sum of its values, so leave out `.item()` there."
            )
        return Returned(terms, named, outputs)
    if isinstance(result, Tensor):
        _require_scalar(result, "The loss")
        return Returned([result], {}, outputs)
    terms = list(result) if isinstance(result, list | tuple) else [result]
    if not terms or not all(isinstance(term, Loss) for term in terms):
        raise TypeError(
            f"`compute_loss` returned {type(result).__name__}. It must return a scalar tensor, a "
            "dict of scalars, a `Loss` or a list of `Loss`, alone or as `(loss, extra outputs)`. "
            "A weight penalty in such a list is `Loss(penalty, 1)`. A detector in eval mode gives "
            "predictions and no loss, so use `predict` for it."
        )
    return Returned([_checked_declared(term, may_wait) for term in terms], {}, outputs)


def _checked_named(name: Any, term: Any, may_wait: bool) -> Term:
    if not isinstance(name, str):
        raise TypeError(f"`compute_loss` named a loss {name!r}. Give each a string for a name.")
    if isinstance(term, Loss):
        return _checked_declared(term, may_wait)
    if isinstance(term, int | float | np.integer | np.floating):
        return term  # type: ignore[return-value]
    if not isinstance(term, Tensor) or term.numel() != 1:
        shape = getattr(term, "shape", None)
        what = f"a {type(term).__name__}" + (f" of shape {tuple(shape)}" if shape else "")
        raise TypeError(
            f"`compute_loss` returned a dict whose {name!r} is {what}, but named losses must be "
            "scalars. Reduce it, or return it among the extra outputs: `(losses, outputs)`. Of a "
            "model's output, return its `.loss`."
        )
    _require_scalar(term, f"The named loss {name!r}")
    return term


def _checked_declared(loss: Any, may_wait: bool) -> Loss:
    _require_scalar(loss.total, "`Loss.total`")
    count = loss.count
    if isinstance(count, Tensor):
        _require_scalar(count, "`Loss.count`")
        if count.requires_grad:
            raise ValueError(
                "`Loss.count` needs a gradient, so this is no mean over samples. Return "
                "`total / count` as a plain tensor, or use `TwoStage`."
            )
        if not (count.is_cpu or may_wait) or count.is_meta:
            return loss
    elif not hasattr(count, "__float__"):
        raise TypeError(f"`Loss.count` is {count!r}. Give a number or a scalar tensor.")
    if float(count) < 0:
        raise ValueError(
            f"`Loss.count` is {float(count):g}, but a count cannot be negative. To turn the loss's "
            "sign, negate `total`."
        )
    return loss


def _require_scalar(value: Any, what: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{what} is a {type(value).__name__}. It must be a scalar tensor.")
    if value.numel() != 1:
        raise ValueError(
            f"{what} has the shape {tuple(value.shape)}, but must be a scalar. Reduce it with "
            "`.mean()` or `.sum()`."
        )
    if value.dtype.is_complex:
        raise TypeError(f"{what} is complex, but must be real. Take its `.abs()` or `.real`.")


@dataclasses.dataclass(frozen=True)
class DefaultLoss:
    """The loss of a user who gives no `compute_loss`."""

    criterion: Callable[..., Any] | None

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        is_sequence = isinstance(batch, (list, tuple))
        if not is_sequence and isinstance(batch, Mapping) and self.criterion is None:
            output = model(**batch)
            is_mapping = isinstance(output, Mapping)
            loss = output.get("loss") if is_mapping else getattr(output, "loss", None)
            if loss is None:
                raise ValueError(
                    "`model(**batch)` gave no `.loss`. Put the labels in the batch, or pass "
                    "`compute_loss=`."
                )
            return loss
        if not is_sequence or len(batch) != 2:
            raise TypeError(
                f"A batch ({type(batch).__name__}) is not an (inputs, targets) pair for the "
                "criterion. Pass `compute_loss=` to say how its loss is computed."
            )
        criterion = nn.functional.cross_entropy if self.criterion is None else self.criterion
        return criterion(model(batch[0]), batch[1])


def choose_loss(compute_loss: Any, criterion: Any) -> ComputeLoss:
    if isinstance(criterion, type) and issubclass(criterion, nn.Module):
        name = criterion.__name__
        raise TypeError(f"`criterion` is the class {name}. Pass an instance: `{name}()`.")
    if criterion is not None and not callable(criterion):
        raise TypeError(
            f"`criterion` must be a function of (outputs, targets), not {criterion!r}. Pass one "
            "such as `nn.CrossEntropyLoss()`."
        )
    if compute_loss is None:
        return DefaultLoss(criterion)
    if criterion is not None:
        raise ValueError("Give `compute_loss` or `criterion`, not both: call one from the other.")
    kind = compute_loss if isinstance(compute_loss, type) else type(compute_loss)
    if not callable(compute_loss) or issubclass(kind, nn.modules.loss._Loss):
        raise TypeError(
            f"`compute_loss` must be a function of (model, batch), not {compute_loss!r}. "
            "Pass a loss of (outputs, targets) as `criterion=`."
        )
    return compute_loss
