"""Padded rows are grouped by length and trimmed, unless that would change anything."""

import copy
import logging
from collections import UserList

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from autoaccum import Accumulator, Auto, Loss
from autoaccum.search import Search
from tests.support import (
    KIB,
    NO_PROBE,
    assert_matches,
    each_device,
    on_device,
    oom,
    relative_error,
    scaled,
    scaled_limit,
    unsplit,
)

device = each_device()

WIDTH, WORDS = 24, 9


@pytest.fixture(autouse=True)
def cheap_micro_batches(monkeypatch):
    """The cases here are tiny, so micro-batches are made cheap, and widths are hardly rounded."""
    monkeypatch.setattr(Search, "overhead", lambda *_: 4.0)
    monkeypatch.setattr(
        "autoaccum.batch.text._WIDTHS", np.union1d(np.arange(9), np.arange(0, 99, 2))
    )


class Reader(nn.Module):
    """Each position sees the mean of its row's tokens. It notes the shapes that it trains on."""

    def __init__(self, width=4, positions=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.positions = nn.Parameter(torch.randn(WIDTH, width)) if positions else None
        on_device(self.double())

    def forward(self, batch):
        x, mask = self.embedding(batch["input_ids"]), batch["attention_mask"][..., None]
        if self.positions is not None:
            x = x + self.positions[: x.shape[1]]
        return self.head((x + (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)).tanh())


def text(lengths=(24, 3, 9, 4, 20, 3, 10, 5, 2, 8, 4, 22), side="right"):
    mask = torch.arange(WIDTH) < torch.tensor(lengths)[:, None]
    mask = mask if side == "right" else mask.flip(1)
    tokens = torch.randint(1, WORDS, mask.shape) * mask
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def by_token(model, batch, reduction="none"):
    logits = model(batch)[:, :-1].transpose(1, 2)
    return functional.cross_entropy(logits, batch["labels"][:, 1:], reduction=reduction)


def next_token(model, batch):
    return by_token(model, batch, "mean")


def masked_mean(model, batch):
    return (model(batch).square().sum(2) * batch["attention_mask"]).sum() / batch[
        "attention_mask"
    ].sum()


def declared(model, batch):
    return Loss(by_token(model, batch, "sum"), (batch["labels"][:, 1:] >= 0).sum())


def run(loss, batch, model=None, reference=None, method="backward", **options):
    """The report of a step without a check, and its micro-batches' shapes. Each step is exact."""

    def noting(model, batch):
        shapes.append(tuple((batch if isinstance(batch, dict) else batch[0])["input_ids"].shape))
        return loss(model, batch)

    model, shapes = model or Reader(), UserList()
    expected = unsplit(model, reference or loss, batch)
    accumulator = Accumulator(model, noting, **options)
    for _ in range(4):
        model.zero_grad()
        shapes.clear()
        if method == "evaluate":
            assert (
                relative_error((report := accumulator.evaluate([batch])).loss, expected[0]) < 1e-9
            )
        else:
            argument = batch if method == "backward" else iter([batch, batch])
            assert_matches(report := getattr(accumulator, method)(argument), model, expected)
    return report, shapes


def tokens(shapes):
    return sum(rows * width for rows, width in shapes)


@pytest.mark.parametrize("method", ["backward", "backward_all", "evaluate"])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("loss", [next_token, masked_mean, declared])
def test_short_rows_go_many_at_a_time_without_their_padding(loss, side, method):
    batch = text(side=side)
    report, shapes = run(loss, batch, None, next_token if loss is declared else None, method)
    shapes = shapes[: report.grad_accum]
    assert sum(rows for rows, _ in shapes) == 12
    assert tokens(shapes) <= 1.35 * batch["attention_mask"].sum()
    assert shapes == sorted(shapes, key=lambda shape: -shape[1])


def test_rows_that_are_all_short_run_as_one():
    report, shapes = run(next_token, text([5] * 6))
    assert (report.grad_accum, shapes) == (1, [(6, 5)])


def test_a_pair_of_inputs_and_labels_is_trimmed_too():
    def loss(model, pair):
        return next_token(model, pair[0] | {"labels": pair[1]})

    batch = text()
    labels = batch.pop("labels")
    assert tokens(run(loss, (batch, labels))[1]) < 6 * WIDTH


def softmax_over_positions(model, batch):
    return functional.cross_entropy(model(batch)[..., 0], batch["labels"][:, 1] % 2)


def raising(model, batch):
    return next_token(model, batch) + 0 * batch["input_ids"].view(-1, WIDTH).sum()


def coupled(model, batch):
    rows = (model(batch) * batch["attention_mask"][..., None]).sum(1)
    return functional.cross_entropy(rows @ rows.T, torch.arange(len(rows), device=rows.device))


UNTRIMMED = {
    "an unmasked mean": (lambda model, batch: model(batch).square().mean(), "right", False),
    "a mean of masked tokens": (lambda model, batch: by_token(model, batch).mean(), "right", False),
    "a softmax over positions": (softmax_over_positions, "right", False),
    "absolute positions": (next_token, "left", True),
    "an error": (raising, "right", False),
    "a coupled loss": (coupled, "right", False),
}


@pytest.mark.parametrize(("loss", "side", "positions"), UNTRIMMED.values(), ids=UNTRIMMED)
def test_nothing_is_trimmed_where_that_would_change_the_update(loss, side, positions):
    report, shapes = run(loss, text(side=side), Reader(positions=positions))
    assert (shapes, report.whole_loss) == ([(12, WIDTH)], False)


def test_a_zero_head_does_not_hide_an_unmasked_mean():
    model = Reader()
    nn.init.zeros_(model.head.weight), nn.init.zeros_(model.head.bias)
    _, shapes = run(lambda model, batch: model(batch).log_softmax(2)[..., 0].mean(), text(), model)
    assert shapes == [(12, WIDTH)]


OPTIONS = {
    "switched off": {"grad_accum": Auto(trim_padding=False, max_microbatch_size=6)},
    "an int": {"grad_accum": 2},
    "batchnorm_group": {"grad_accum": Auto(max_microbatch_size=6), "batchnorm_group": 3},
    "split_batch": {
        "grad_accum": Auto(max_microbatch_size=6),
        "split_batch": lambda batch: (12, lambda rows: {k: v[rows] for k, v in batch.items()}),
    },
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_some_settings_keep_the_plain_cut(options):
    assert run(next_token, text(), **options)[1] == [(6, WIDTH)] * 2


def test_trim_padding_is_a_switch():
    with pytest.raises(ValueError, match="True or False"):
        Auto(trim_padding="left")


def test_max_microbatch_size_still_holds():
    _, shapes = run(next_token, text(), grad_accum=Auto(max_microbatch_size=2))
    assert max(rows for rows, _ in shapes) == 2
    assert tokens(shapes) < 6 * WIDTH


@pytest.mark.parametrize("side", ["right", "left"])
def test_outputs_come_back_in_order(side):
    def loss(model, batch):
        outputs = {"lengths": batch["attention_mask"].sum(1), "sums": by_token(model, batch).sum(1)}
        return next_token(model, batch), outputs | {"names": batch["names"]}

    model, batch = Reader(), text(side=side) | {"names": list("abcdefghijkl")}
    report, shapes = run(loss, batch, model, next_token)
    expected = loss(model, on_device(batch))[1]
    assert tokens(shapes) < 6 * WIDTH
    assert report.outputs.pop("names") == expected["names"]
    for name, output in report.outputs.items():
        assert (output.shape, output.dtype) == (expected[name].shape, expected[name].dtype)
        assert relative_error(output, expected[name]) < 1e-12


@pytest.mark.parametrize(
    "output", [lambda logits: logits, lambda x: x.mean().detach(), lambda x: x.flatten(0, 1)]
)
def test_nothing_is_trimmed_if_an_output_depends_on_the_width(output, caplog):
    def loss(model, batch):
        return next_token(model, batch), output(model(batch))

    with caplog.at_level(logging.INFO, "autoaccum"):
        assert run(loss, text(), reference=next_token)[1] == [(12, WIDTH)]
    assert caplog.text.count("Padding is not trimmed, because that changes an output") == 1


def test_masked_losses_by_token_come_back_untrimmed():
    def loss(model, batch):
        return next_token(model, batch), by_token(model, batch)

    model, batch = Reader(), text()
    report, shapes = run(loss, batch, model, next_token)
    assert shapes == [(12, WIDTH)]
    assert relative_error(report.outputs, by_token(model, on_device(batch))) < 1e-12


@pytest.mark.parametrize("reads_padding", [False, True])
def test_a_named_loss_that_reads_the_padding_keeps_it(reads_padding):
    def loss(model, batch):
        other = model(batch).mean() if reads_padding else batch["attention_mask"].sum()
        return {"loss": next_token(model, batch), "other": other}

    assert (run(loss, text(), reference=next_token)[1] == [(12, WIDTH)]) == reads_padding


def test_an_evaluation_that_hands_over_logits_is_not_trimmed_but_others_still_are():
    model, batch, heard = Reader(), text(), []
    accumulator = Accumulator(model, next_token)
    assert accumulator.evaluate([batch]).grad_accum > 1
    assert accumulator.evaluate([batch], lambda logits, _: heard.append(logits)).grad_accum == 1
    assert relative_error(heard[0], model(on_device(batch))) < 1e-12
    assert accumulator.evaluate([batch]).grad_accum > 1


@pytest.mark.parametrize("rows", [[1], range(12)], ids=["one row", "all rows"])
def test_labels_that_turn_up_in_the_padding_are_not_lost(rows):
    model, batch = Reader(), text()
    accumulator = Accumulator(model, next_token)
    for _ in range(4):
        accumulator.backward(batch)
    batch["labels"][list(rows)] = batch["input_ids"][list(rows)]
    model.zero_grad()
    assert_matches(accumulator.backward(batch), model, unsplit(model, next_token, batch))


def test_an_error_that_only_a_real_micro_batch_meets_brings_the_plain_cut_back():
    def loss(model, batch):
        assert len(batch["labels"]) < 4 or batch["labels"].shape[1] == WIDTH
        return next_token(model, batch)

    assert run(loss, text(), reference=next_token)[1] == [(12, WIDTH)]


def test_a_batch_that_raises_anyway_does_not_end_trimming():
    def loss(model, batch):
        assert not batch["is_bad"].any()
        return next_token(model, batch)

    accumulator, batch = Accumulator(Reader(), loss), text() | {"is_bad": torch.zeros(12)}
    for _ in range(4):
        parts = accumulator.backward(batch).grad_accum
    with pytest.raises(AssertionError):
        accumulator.backward(batch | {"is_bad": torch.ones(12)})
    assert accumulator.backward(batch).grad_accum == parts > 1


def test_an_oom_halves_the_tokens():
    def loss(model, batch):
        if batch["labels"].numel() > 48:
            raise oom()
        return next_token(model, batch)

    report, shapes = run(loss, text(), reference=next_token, grad_accum=NO_PROBE)
    assert report.retries == 0
    assert max(rows for rows, _ in shapes) > 48 // WIDTH


def test_a_real_limit_is_a_budget_of_tokens(monkeypatch):
    monkeypatch.setattr(Search, "overhead", lambda *_: 1e6)  # Only memory calls for a split.
    model, batch = Reader(scaled(128)), text([24] + [4] * 47)
    options = {"model": model, "memory_limit": scaled_limit(700 * KIB)}
    plain = run(next_token, batch, grad_accum=Auto(trim_padding=False), **options)[0]
    assert plain.grad_accum >= 2 * run(next_token, batch, **options)[0].grad_accum > 2


@pytest.mark.parametrize(("dynamic", "is_trimmed"), [(None, True), (False, False)])
def test_recompilations_are_bounded(dynamic, is_trimmed):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    graphs, eager = [], Reader()
    model = torch.compile(copy.deepcopy(eager), backend=backend, dynamic=dynamic, fullgraph=True)
    accumulator = Accumulator(model, next_token)
    for _ in range(12):
        batch = text([WIDTH, *torch.randint(2, WIDTH, (11,)).tolist()])
        model.zero_grad()
        assert_matches(
            report := accumulator.backward(batch), model, unsplit(eager, next_token, batch)
        )
    assert (report.grad_accum > 1) == is_trimmed
    assert len(graphs) <= 6


def test_a_resumed_run_makes_the_same_groups():
    model, batch = Reader(), text()
    first, second = Accumulator(model, next_token), Accumulator(model, next_token)
    parts = first.backward(batch).grad_accum
    second.load_state_dict(first.state_dict())
    assert second.backward(batch).grad_accum == parts > 1


def pairs(model, batch):
    rewards = (model(batch)[..., 0] * batch["attention_mask"]).sum(1)
    return -functional.logsigmoid(rewards[0::2] - rewards[1::2])


@pytest.mark.parametrize(
    ("loss", "reduction", "reference"),
    [
        (lambda m, b: Loss((x := pairs(m, b)).sum(), len(x)), None, lambda *a: pairs(*a).mean()),
        (lambda *arguments: pairs(*arguments).mean(), "mean", None),
    ],
    ids=["pairs", "mean over pairs"],
)
def test_a_declaration_that_holds_only_unsplit_is_not_regrouped(loss, reduction, reference):
    assert run(loss, text(), reference=reference, reduction=reduction)[1] == [(12, WIDTH)]


def test_labels_that_are_longer_than_their_inputs_are_kept():
    batch = text([2, 2, 2, 24, 3, 3, 3, 3, 3, 3, 3, 3])
    batch["labels"][4:] = 1  # Most of the inputs' padding lies under labels.
    batch["labels"][:3, 2:] = -100
    assert tokens(run(next_token, batch)[1]) < 12 * WIDTH


def test_a_wider_batch_is_tried_again():
    def loss(model, batch):
        return next_token(model, batch) * (1 + (batch["labels"].shape[1] > 20))

    model, wide = Reader(), text()
    accumulator = Accumulator(model, loss)
    for _ in range(4):
        assert accumulator.backward({k: v[:, :20] for k, v in wide.items()}).grad_accum > 1
    model.zero_grad()
    assert_matches(accumulator.backward(wide), model, unsplit(model, loss, wide))


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_row_that_starts_to_read_its_padding_keeps_it(side):
    def loss(model, batch):  # As eager attention does, a position with nothing to see sees all.
        logits, mask = (
            model(batch | {"attention_mask": batch["attention_mask"] + 1e-30}),
            batch["attention_mask"],
        )
        is_blind = (mask.cumsum(1) == 0)[..., None]
        logits = torch.where(is_blind, logits.mean(1, keepdim=True), logits)
        return functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])

    model, batch = Reader(), text(side=side)
    quiet = batch["labels"].scatter(1, batch["attention_mask"].argmax(1, keepdim=True), -100)
    accumulator = Accumulator(model, loss)
    for _ in range(4):
        assert accumulator.backward(batch | {"labels": quiet}).grad_accum > 1
    if side == "right":
        batch["attention_mask"][4] = 0
    else:
        batch["labels"][:6] = quiet[:6]
    model.zero_grad()
    assert_matches(accumulator.backward(batch), model, unsplit(model, loss, batch))
