"""A mean over labels that is compiled or fused into one node runs in one pass."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from autoaccum import Accumulator
from tests.support import assert_matches, cpu_only, each_device, on_device, relative_error, unsplit

device = each_device()

WORDS = 7


class Fused(torch.autograd.Function):
    """As third parties write it: the gradients are made in forward, and are 0/0 without labels."""

    @staticmethod
    def forward(ctx, hidden, weight, labels):
        counted = (labels != -100)[:, None]
        chosen = functional.one_hot(labels.clamp(min=0), WORDS)
        logarithms = (hidden @ weight.T).log_softmax(1)
        slope = (logarithms.exp() - chosen) * counted / counted.sum()
        ctx.save_for_backward(slope @ weight, slope.T @ hidden)
        return -(logarithms * chosen * counted).sum() / counted.sum()

    @staticmethod
    def backward(ctx, grad):
        return *(grad * saved for saved in ctx.saved_tensors), None


def chunked(hidden, weight, labels):
    if not hasattr(nn, "LinearCrossEntropyOptions"):
        pytest.skip("this torch has no `linear_cross_entropy`")
    options = nn.LinearCrossEntropyOptions()
    return functional.linear_cross_entropy(hidden, weight, labels, options=options)


def plain(hidden, weight, labels):
    return functional.cross_entropy(hidden @ weight.T, labels)


class Speller(nn.Module):
    def __init__(self, criterion, shifts):
        super().__init__()
        self.criterion, self.shifts = criterion, shifts
        self.embedding, self.head = nn.Embedding(WORDS, 4), nn.Linear(4, WORDS, bias=False)
        on_device(self.double())

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids).tanh()
        if self.shifts:
            hidden, labels = hidden[:, :-1], labels[:, 1:]
        return {"loss": self.criterion(hidden.flatten(0, 1), self.head.weight, labels.flatten())}


def own_loss(model, batch):
    return model(**batch)["loss"]


def text(lengths, width=10):
    tokens, labels = torch.randint(WORDS, (2, len(lengths), width))
    is_padding = torch.arange(width) >= torch.tensor(lengths)[:, None]
    return {"input_ids": tokens, "labels": labels.masked_fill(is_padding, -100)}


def pair_of(kind, shifts):
    """A model whose loss is opaque, and its plain twin."""
    twin = Speller(plain, shifts)
    model = copy.deepcopy(twin)
    if kind == "compiled":
        torch.compiler.reset()
        return torch.compile(model, backend="aot_eager"), twin
    model.criterion = {"fused": Fused.apply, "chunked": chunked}[kind]
    return model, twin


kinds = pytest.mark.parametrize("kind", ["compiled", "fused", "chunked"])
RAGGED = [10, 2, 7, 0, 0, 0, 3, 9, 4, 10, 1, 5]


@kinds
@pytest.mark.parametrize("shifts", [True, False])
@pytest.mark.parametrize("first", [[10] * 12, [6] * 12, RAGGED], ids=["full", "even", "ragged"])
def test_it_is_exact_in_one_pass_whatever_the_first_batches_show(kind, shifts, first):
    model, twin = pair_of(kind, shifts)
    accumulator = Accumulator(model, grad_accum=4)
    for lengths in (first, first, RAGGED, RAGGED[::-1]):
        batch = text(lengths)
        model.zero_grad()
        assert_matches(report := accumulator.backward(batch), model, unsplit(twin, own_loss, batch))
        assert not report.whole_loss


@kinds
@pytest.mark.parametrize("shifts", [True, False])
def test_batches_of_other_widths_are_weighted_by_their_labels(kind, shifts):
    model, twin = pair_of(kind, shifts)
    batches = [text([10] * 4), text([3] * 4, width=3)]
    wide = {
        k: functional.pad(v, (0, 7), value=-100 * (k == "labels")) for k, v in batches[1].items()
    }
    expected = unsplit(twin, own_loss, {k: torch.cat([v, wide[k]]) for k, v in batches[0].items()})
    accumulator = Accumulator(model, grad_accum=2)
    for container in (iter, list):
        model.zero_grad()
        assert_matches(report := accumulator.backward_all(container(batches)), model, expected)
        assert not report.whole_loss
    report = accumulator.evaluate(batches)
    assert relative_error(report.loss, expected[0]) < 1e-9
    assert not report.whole_loss


def test_a_node_that_is_no_mean_over_labels_is_not_taken_for_one():
    def by_row(hidden, weight, labels):
        losses = functional.cross_entropy(hidden @ weight.T, labels, reduction="none").view(-1, 10)
        return (losses.sum(1) / (labels.view(-1, 10) >= 0).sum(1)).mean()

    torch.compiler.reset()
    twin, batch = Speller(by_row, False), text([6] * 12)
    model = torch.compile(copy.deepcopy(twin), backend="aot_eager")
    report = Accumulator(model, grad_accum=4).backward(batch)
    assert_matches(report, model, unsplit(twin, own_loss, batch))
    assert report.whole_loss
    ragged = text([10, 2, 7, 3, 9, 4, 10, 1])
    halves = ({name: rows[at : at + 4] for name, rows in ragged.items()} for at in (0, 4))
    model.zero_grad()
    report = Accumulator(model, grad_accum=2).backward_all(halves)
    assert_matches(report, model, unsplit(twin, own_loss, ragged))


@cpu_only
@pytest.mark.skipif(torch.__version__ < (2, 12), reason="Inductor fails on float64 attention")
def test_a_transformers_model_under_inductor():
    pytest.importorskip("transformers")
    from tests.integrations import support

    torch.compiler.reset()
    twin, batch = support.build("LlamaForCausalLM", layers=1), support.text()
    model = torch.compile(copy.deepcopy(twin))
    report = Accumulator(model, grad_accum=3).backward(batch)
    assert_matches(report, model, unsplit(twin, support.own_loss, batch), support.FLOAT32)
    assert not report.whole_loss
