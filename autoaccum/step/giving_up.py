"""The error for a batch that nothing makes fit: what holds the memory, and what was tried."""

from torch import nn

from autoaccum.batch.split import Batch
from autoaccum.errors import BatchDoesNotFitError
from autoaccum.layers.head import head_of
from autoaccum.layers.recompute import repeated_blocks
from autoaccum.loss.labels import labels_in
from autoaccum.memory.sizes import format_size
from autoaccum.memory.tracker import bytes_of
from autoaccum.parallel.strategy import Failure
from autoaccum.planning.planner import Planner
from autoaccum.step.transaction import Transaction


def does_not_fit(
    transaction: Transaction, planner: Planner, batch: Batch, tried: str, failure: Failure
) -> BatchDoesNotFitError:
    grouped = batch.units < batch.samples
    smallest = f"one BatchNorm group of {batch.group} samples" if grouped else "one sample"
    cure = ", a smaller `batchnorm_group`" * grouped
    if grouped and transaction.model.keeps_batches_whole:
        smallest, cure = "with all savings, the whole batch", ", a number for `batchnorm_group`"
    holders = _holders(transaction, planner, batch).items()
    sizes = [f"{name} {format_size(size)}" for name, size in holders if size]
    return BatchDoesNotFitError(
        f"Even {smallest} does not fit. Tried {tried}, on a batch of {batch.samples}. "
        f"{planner.budget.memory.describe()} {', '.join(sizes)}."
        f"{_place(transaction.model.module, failure.modules)}\n"
        f"Use smaller inputs{cure}, "
        '`precision="bf16"`, a smaller or partly frozen model, or more memory. Weights and '
        f"earlier gradients are unchanged.\nThe last error was: {failure.text}"
    )


def _holders(transaction: Transaction, planner: Planner, batch: Batch) -> dict[str, float]:
    model, budget, weights = transaction.model, planner.budget, set(transaction.model.parameters)
    state = (v for o in budget.optimizers for own in o.state.values() for v in own.values())
    head, labels = head_of(model.module), labels_in(batch.data)
    logits = 0.0
    if head is not None and labels is not None:
        logits = labels.numel() / batch.units * head.out_features * head.weight.element_size()
    return {
        "The weights take": bytes_of(weights),
        "their gradients": bytes_of(w for w in weights if w.requires_grad and transaction.backward),
        "the optimizer's state": bytes_of(value for value in state if hasattr(value, "nbytes"))
        + budget.for_optimizers(budget.device),
        "each whole copy of the logits": logits,
    }


def _place(model: nn.Module, running: tuple[int, ...]) -> str:
    """Names the block that was running, or else the innermost layer."""
    names = {id(module): name for name, module in model.named_modules() if name}
    blocks = [id(block) for block in repeated_blocks(model) if id(block) in running]
    found = next((key for key in (*blocks, *reversed(running)) if key in names), None)
    return "" if found is None else f" The rest ran out among the activations of `{names[found]}`."
