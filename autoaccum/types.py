"""The public values and errors, and the arguments that several classes read."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor


class BatchDoesNotFitError(torch.OutOfMemoryError):
    """Even the smallest micro-batch runs out of memory. The failed step left no trace."""


class SplitWarning(UserWarning):
    """A step cannot be split, so it runs whole."""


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


@dataclass(frozen=True)
class TwoStage:
    """A `compute_loss` for contrastive, ranking, Dice and other losses that couple samples.

    Attributes:
        encode: `encode(model, micro_batch)` gives tensors with a row per sample, alone or in a
            tuple or dict. It passes on any labels that the loss needs.
        loss: `loss(model, encoded)` gives the scalar loss from the rows of the whole batch.
    """

    encode: Callable[[Any, Any], Any]
    loss: Callable[[Any, Any], Any]

    def __call__(self, model: Any, batch: Any) -> Any:
        return self.loss(model, self.encode(model, batch))


@dataclass(frozen=True)
class Auto:
    """`grad_accum="auto"` with its settings spelled out.

    Attributes:
        probe: Whether to measure a starting split, or to start whole and double.
        headroom: The share of the memory free for activations that the probe leaves unused.
        max_microbatch_size: The most samples in a micro-batch, whatever the memory.
        trim_padding: Whether to group padded rows by length, and trim each micro-batch.
    """

    probe: bool = True
    headroom: float = 0.1
    max_microbatch_size: int | None = None
    trim_padding: bool = True

    def __post_init__(self) -> None:
        vars(self).update({name: as_python(value) for name, value in vars(self).items()})
        for name, switch in (("probe", self.probe), ("trim_padding", self.trim_padding)):
            if not isinstance(switch, bool):
                raise ValueError(f"{name}={switch!r} is no switch. Give True or False.")
        if not isinstance(self.headroom, int | float) or not 0 <= self.headroom < 1:
            raise ValueError(
                f"headroom={self.headroom!r} is not a share of the free memory. "
                "Give a number from 0 up to 1, such as 0.1."
            )
        if self.max_microbatch_size is not None and not is_count(self.max_microbatch_size):
            raise ValueError(
                f"max_microbatch_size={self.max_microbatch_size!r} is not a number of samples. "
                "Give an int of 1 or more, or None."
            )


def parse_grad_accum(grad_accum: object) -> Auto | int:
    if isinstance(grad_accum, str) and grad_accum == "auto":
        return Auto()
    if isinstance(grad_accum, Auto) or is_count(grad_accum):
        return as_python(grad_accum)
    raise ValueError(
        f'grad_accum={grad_accum!r} is not a number of micro-batches. Give "auto", an int of 1 '
        "or more, or Auto(...)."
    )


def as_python(value: Any) -> Any:
    """A NumPy scalar would spread into reports and stored state, which hold plain values."""
    return value.item() if isinstance(value, np.generic) else value


def is_count(value: object) -> TypeGuard[int]:
    value = as_python(value)
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


def as_list(value: Any) -> list[Any]:
    """For arguments that take one, several or none."""
    return [] if value is None else list(value) if isinstance(value, Iterable) else [value]


Size = int | float | str

_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_size(size: Size, total: int) -> int:
    """Bytes for a byte count, a text such as "6GB", or a fraction of `total`."""
    size, amount = as_python(size), 0.0
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", size.lower())
        if match and match[2] in _UNITS:
            amount = float(match[1]) * _UNITS[match[2]]
    elif isinstance(size, float) and size <= 1:
        amount = size * total
    elif isinstance(size, int | float) and not isinstance(size, bool) and size % 1 == 0:
        amount = size
    if amount < 1:
        raise ValueError(
            f"memory_limit={size!r} is not an amount of memory. Give bytes (an int), a size such "
            'as "512MiB" or "6GB", or a fraction of the device such as 0.5.'
        )
    return int(amount)


def format_size(nbytes: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(nbytes) >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"
