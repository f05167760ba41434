"""Counts the shapes that a small Llama is given. It uses no clock, so an emulator will do."""

from collections import UserList
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum import Accumulator, Auto
from benchmarks.language import data
from benchmarks.language.llama import llama
from benchmarks.models import Batch
from benchmarks.reporting import Row, Run, verdict

TARGET = 48
STEPS, ROWS, MEDIAN = 1000, 64, 200


def count_shapes(run: Run, is_full_width: bool) -> Row:
    """In four parts or more, of rows that are padded to 1,024 or to their longest."""
    model: Any = llama(run).to(run.device)
    shapes = UserList[tuple[int, ...]]()  # A list would be state of the loss.
    is_planned = False

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        shapes.append(tuple(batch["input_ids"].shape))
        if is_planned:  # The overhead has been counted, so a cheap loss gets the same shapes.
            batch = {name: rows[:, :2] for name, rows in batch.items()}
        return model(**batch).loss

    setting = Auto(max_microbatch_size=ROWS // 4)
    accumulator, distinct = Accumulator(model, loss, grad_accum=setting), set[tuple[int, ...]]()
    steps, median = (3, MEDIAN // 10) if run.quick else (STEPS, MEDIAN)
    computed = real = 0
    for _ in range(steps):
        rows = data.documents(ROWS, median, model.config.vocab_size)
        extra = [torch.ones(data.LONGEST, dtype=torch.long)] * is_full_width
        batch = {name: field[:ROWS] for name, field in data.padded(rows + extra).items()}
        parts = accumulator.backward(batch).grad_accum
        own = shapes[-parts:]
        distinct.update(own)
        computed += sum(count * width for count, width in own)
        real += sum(map(len, rows))
        is_planned = True
    return {
        "padded to": "1,024" if is_full_width else "their longest",
        "shapes": len(distinct),
        "widths that are no multiple of 8": len({width for _, width in distinct if width % 8}),
        "tokens ÷ real": computed / real,
        "target": verdict(len(distinct) <= TARGET),
    }
