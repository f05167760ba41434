"""The plain values that pass between users and the library."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Loss:
    """A loss term whose value for the whole batch is sum of totals / sum of counts."""

    total: Tensor
    count: Tensor | float


@dataclass(frozen=True, slots=True)
class StepReport:
    """What one finished step did.

    Attributes:
        loss: The detached loss of the whole batch.
        samples: The samples in the step, on all ranks together.
        grad_accum: The micro-batches that the batch was cut into; the most, for several batches.
        retries: How often the step ran out of memory and was run again.
        peak_memory: The device's peak in bytes, where it is known.
        outputs: The extra outputs of `compute_loss`, detached and joined in order.
        whole_loss: Whether the loss ran once, on the whole batch, and its module calls were split.
        losses: Each named loss of the whole batch, detached, if `compute_loss` returns a dict.
        grad_norm: The gradient's norm before clipping. Only the Trainer sets it.
    """

    loss: Tensor
    samples: int
    grad_accum: int
    retries: int
    peak_memory: int | None = None
    outputs: Any = field(default=None, repr=False)
    whole_loss: bool = False
    losses: dict[str, Tensor] = field(default_factory=dict)
    grad_norm: Tensor | None = None
