"""Answers "will it fit?" with the probe's own measurements."""

import inspect
import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import nn
from torch.optim import Optimizer

from autoaccum.accumulator import Accumulator
from autoaccum.arguments import is_count
from autoaccum.batch.containers import tensors_in
from autoaccum.batch.split import count_groups
from autoaccum.memory.sizes import Size, format_size, parse_size
from autoaccum.memory.tracker import bytes_of
from autoaccum.model.default_loss import ComputeLoss
from autoaccum.planning.optimizers import (
    is_known,
    missing_state_bytes,
    step_temporary_bytes,
    unwrapped,
)
from autoaccum.planning.planner import parts_for, required_parts
from autoaccum.planning.probe import units_within
from autoaccum.planning.setting import Auto, parse_grad_accum
from autoaccum.rollback.rng import RNGState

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
    sample, measure = reader.read(batch), accumulator.strategy.alone(accumulator.costs)
    if measure is None or len(reader.read(batch, grouped=False).cut(2)) < 2:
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
    group = min(reader.group or samples, samples)
    units, costs = count_groups(samples, group), measure(batch)
    cost, saving = next(costs)
    setting = parse_grad_accum(options.get("grad_accum", "auto"))
    headroom = (setting if isinstance(setting, Auto) else Auto()).headroom
    capacity = units_within(cost, room) / group
    while capacity < 1 and isinstance(setting, Auto) and (following := next(costs, None)):
        capacity, saving = min(units_within(following[0], room) / group, 1), following[1]
    parts = max(
        parts_for(units, capacity * (1 - headroom), group),
        required_parts(setting, units, reader.group or 1),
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
