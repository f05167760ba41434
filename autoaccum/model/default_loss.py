"""The loss of a user who gives no `compute_loss`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum.batch.containers import map_tensors

ComputeLoss = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class DefaultLoss:
    criterion: Callable[..., Any] | None
    evaluating: bool = False

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        is_sequence = isinstance(batch, (list, tuple))
        if not is_sequence and isinstance(batch, Mapping) and self.criterion is None:
            output = model(**batch)
            loss = (
                output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
            )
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
        inputs, targets = batch
        if self.evaluating:
            with torch.no_grad():  # Only the criterion's graph is read.
                outputs = map_tensors(_as_leaf, model(inputs))
        else:
            outputs = model(inputs)
        if self.criterion is None:
            return nn.functional.cross_entropy(outputs, targets)
        return self.criterion(outputs, targets)


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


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
