"""Answers "will it fit?" with the probe's own measurements."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table
from torch import nn
from torch.optim import Optimizer

from autoaccum.accumulator import Accumulator
from autoaccum.memory.devices import resident_tensors
from autoaccum.memory.planner import Auto, is_count, parts_for
from autoaccum.memory.probe import missing_state_bytes, step_temporary_bytes, units_within
from autoaccum.memory.sizes import Size, format_size, parse_size
from autoaccum.memory.tracker import bytes_of
from autoaccum.step.batches import count_groups
from autoaccum.step.modes import with_gradients
from autoaccum.step.objective import ComputeLoss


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

    def __rich__(self) -> Table:
        verdict = f"fits with grad_accum {self.grad_accum}" if self.grad_accum else "does not fit"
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
    space, planner = accumulator._space, accumulator._planners.training
    sample = space.batch(batch)
    if space.ranks.sharded or len(space.batch(batch, grouped=False).cut(2)) < 2:
        raise ValueError("The estimate needs an unsharded model and at least two samples.")
    if batch_size is not None and not is_count(batch_size):
        raise ValueError(f"batch_size={batch_size!r} is not a number of samples. Give an int.")
    weights = bytes_of([*model.parameters(), *model.buffers()])
    gradients = bytes_of(p for p in model.parameters() if p.requires_grad)
    old_gradients = bytes_of(p.grad for p in model.parameters() if p.grad is not None)
    resident = bytes_of(resident_tensors(model, space.optimizers)) - old_gradients
    missing = missing_state_bytes(space.optimizers)
    if memory_limit is None:
        memory = (space.memory.available() or 0) + resident + old_gradients
    else:
        memory = parse_size(memory_limit, space.memory.total())

    job = accumulator._training_job(several=False)
    try:
        with with_gradients(), space.ranks.stepping(), space.grouping():
            cost = job.measure(sample, space.snapshot())
    finally:
        job.roll_back()

    samples = batch_size or sample.samples
    units = count_groups(samples, space.group)
    setting = planner.setting if isinstance(planner.setting, Auto) else Auto()
    capacity = units_within(cost, memory - resident - missing)
    parts = max(
        parts_for(units, capacity * (1 - setting.headroom), space.group),
        planner.required_parts(units),
    )
    at_update = resident + missing + gradients + step_temporary_bytes(space.optimizers)
    fits = capacity >= 1 and at_update <= memory
    return MemoryEstimate(
        weights=weights,
        gradients=gradients,
        optimizer_state=resident - weights + missing,
        activations_per_sample=int(cost[-1][1] / space.group),
        memory=memory,
        batch_size=samples,
        grad_accum=(min(parts, units) if capacity >= 2 else units) if fits else None,
    )
