"""Trimmed micro-batches come in a few shapes, chosen by what they cost. Their checks are cheap."""

import time
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from autoaccum import Accumulator, messages
from autoaccum.batch.split import BatchReader, count_rows
from autoaccum.batch.text import Padding
from autoaccum.memory.grouping import group_by_length
from autoaccum.memory.planner import Split
from autoaccum.search import Search
from tests.support import assert_matches, cpu_only, each_device, on_device, unsplit

device = each_device()

WORDS = 9
LENGTHS = [5, 7, 9, 10, 12, 20, 25, 28, 30, 44, 45]


class Reader(nn.Module):
    """It has a table of 100 positions, which count from a row's first token."""

    def __init__(self, width=4, layers=1, dtype=torch.float64):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, width), nn.Embedding(100, width)
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self.head = nn.Linear(width, WORDS)
        on_device(self.to(dtype))

    def forward(self, batch):
        tokens, mask = batch["input_ids"], batch["attention_mask"]
        assert tokens.shape[1] <= len(self.positions.weight)
        x = self.words(tokens) + self.positions((mask.cumsum(1) - 1).clamp(min=0))
        attention = (mask - 1.0).mul(1e4).softmax(1).to(x.dtype)[..., None]
        return self.head(self.layers(x + (x * attention).sum(1, keepdim=True)).tanh())


def text(lengths, side="right"):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask if side == "right" else mask.flip(1)
    tokens = torch.randint(1, WORDS, mask.shape) * mask
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def next_token(model, batch):
    return functional.cross_entropy(model(batch)[:, :-1].mT, batch["labels"][:, 1:])


class Run:
    """Each step is compared with plain PyTorch."""

    def __init__(self, model=None, loss=next_token, tolerance=1e-9):
        self.model, self.loss, self.tolerance, self.calls = (
            model or Reader(),
            loss,
            tolerance,
            UserList(),
        )
        self.accumulator = Accumulator(self.model, self._noting)

    def _noting(self, model, batch):
        self.calls.append(tuple(batch["input_ids"].shape))
        return self.loss(model, batch)

    def step(self, batch):
        """The shapes of its micro-batches."""
        self.model.zero_grad()
        self.calls.clear()
        self.report = self.accumulator.backward(batch)
        assert_matches(
            self.report, self.model, unsplit(self.model, self.loss, batch), self.tolerance
        )
        return self.calls[-self.report.grad_accum :]


@cpu_only
def test_a_thousand_steps_have_at_most_48_shapes():
    rng, reader, shapes = np.random.default_rng(0), BatchReader(None, 1), set()
    for _ in range(1000):
        lengths = rng.lognormal(np.log(120), 1.1, (64, 1)).clip(2, 1024)
        mask = torch.from_numpy(np.arange(1024) < lengths)
        batch = reader.read({"attention_mask": mask})
        padding = Padding.of(batch.data, 64)
        groups = group_by_length(batch, padding, Split(4), None, overhead=512).rows
        assert sorted(row for rows in groups for row in rows) == list(range(64))
        shapes |= {(count_rows(rows), 1024 - padding.trim(rows).columns) for rows in groups}
    assert len(shapes) <= 48
    assert all(width % 8 == 0 and rows * width <= 16 * 1024 for rows, width in shapes)


@pytest.mark.usefixtures("small_overhead")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_the_longest_rows_are_rounded_up_as_far_as_a_width_that_has_run(dtype, tolerance):
    run = Run(Reader(dtype=dtype), tolerance=tolerance)
    widths = [run.step(text([longest, *LENGTHS]))[0][1] for longest in (70, 66, 100, 70, 97, 50)]
    assert widths == [70, 70, 100, 96, 100, 64]


@pytest.mark.usefixtures("small_overhead")
def test_no_padding_is_added_where_it_would_count():
    left = Run()
    left.step(text([100, *LENGTHS], "left"))
    assert left.step(text([70, *LENGTHS], "left"))[0][1] == 70

    right, batch = Run(), text([70, 70, *LENGTHS])
    right.step(text([100, *LENGTHS]))
    batch["attention_mask"][0] = 0  # It attends to all of its columns.
    assert right.step(batch)[0][1] == 70


@pytest.mark.usefixtures("small_overhead")
def test_a_resumed_run_makes_the_shapes_of_an_unbroken_one(monkeypatch):
    unbroken, resumed, batch = Run(), Run(), text([70, *LENGTHS])
    unbroken.step(text([100, *LENGTHS]))
    resumed.accumulator.load_state_dict(unbroken.accumulator.state_dict())
    monkeypatch.setattr(Search, "overhead", lambda *_: 1e6)
    assert resumed.step(batch) == unbroken.step(batch)
    assert resumed.report.grad_accum > 1


@cpu_only
def test_a_stored_state_gives_its_groups():
    run, stored = Run(), Path(__file__).parents[1] / "fixtures/accumulator-format-4.pt"
    run.accumulator.load_state_dict(torch.load(stored))
    assert run.step(text([70, *LENGTHS]))[0] == (1, 96)


def test_a_model_with_more_work_for_each_token_is_cut_finer():
    def overhead(width):
        accumulator = Accumulator(Reader(width, 2, torch.float32), next_token)
        parts.append(accumulator.backward(text([100, *LENGTHS])).grad_accum)
        (counted,) = accumulator.state_dict()["training"]["grouping"]["overheads"].values()
        return counted

    parts = []
    assert overhead(4) >= 16 * overhead(512)
    assert parts[0] == 1
    assert (parts[1] > 1) == (on_device(torch.ones(())).device.type == "cpu")


@pytest.mark.usefixtures("small_overhead")
def test_checks_run_on_trimmed_rows():
    run = Run()
    run.step(text([90, *LENGTHS]))
    # At full width there are only the probe, and the reference for the check of trimming.
    assert [rows for rows, width in run.calls if width > 48] == [1, 1, 2, 2, 1]
    assert run.step(text([100, *LENGTHS]))[0] == (1, 100)
    assert run.calls[: -run.report.grad_accum] == [(1, 100), (1, 5)]


@pytest.mark.usefixtures("small_overhead")
def test_coupling_that_only_the_comparison_sees_shows_on_trimmed_rows():
    class Centred(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: grad - grad.mean(0))

    def loss(model, batch):
        return next_token(lambda own: Centred.apply(model(own)), batch)

    assert Run(loss=loss).step(text([90, *LENGTHS])) == [(12, 90)]


@pytest.mark.usefixtures("small_overhead")
def test_a_hidden_count_is_confirmed_on_the_longest_row_too():
    class Fused(torch.autograd.Function):
        """A mean over labels, but for those after the 40th."""

        @staticmethod
        def forward(context, logits, labels):
            is_counted = (labels >= 0) & (torch.arange(labels.shape[1], device=labels.device) < 40)
            context.weights = is_counted.to(logits.dtype) / is_counted.sum()
            return (logits * context.weights).sum()

        backward = staticmethod(lambda context, grad: (grad * context.weights, None))

    run = Run(loss=lambda model, batch: Fused.apply(model(batch)[..., 0], batch["labels"]))
    run.step(text([90, *LENGTHS]))
    assert "whole" in run.accumulator.findings()


def test_a_delay_that_is_longer_than_its_step_is_explained(monkeypatch, caplog):
    def loss(model, batch):
        clock[0] += 2.0
        return next_token(model, batch)

    clock = UserList([0.0])
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(messages, "_NOTICEABLE", 1.0)
    accumulator = Accumulator(Reader(), loss)
    for _ in range(3):
        accumulator.backward(text([9] * 8))
    (message,) = caplog.messages
    assert message.startswith("Probes, checks and retries took 6.0 s, before a batch that took 2.0")
