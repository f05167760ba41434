"""A list of batches is joined where that changes only the cuts, and needs one set of gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator
from tests.loss.losses import (
    LOSSES,
    assert_step_is_exact,
    contrastive,
    entropy,
    in_batch_negatives,
    in_batches,
    refused,
    sequences,
    squares,
)
from tests.support import (
    MIB,
    assert_matches,
    cpu_only,
    each_device,
    gradient,
    mlp,
    on_device,
    relative_error,
    unsplit,
)

device = each_device()


def test_batches_of_equal_shapes_run_as_one_if_that_fits():
    def loss(model, batch):
        return entropy(model, batch), batch["y"]

    model, batch, sizes = mlp(), sequences(12), []
    accumulator = Accumulator(model, loss)
    accumulator.backward_all(in_batches(batch, 5, 4, 3))
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    expected = unsplit(model, entropy, batch)
    sizes.clear()
    model.zero_grad()
    report = accumulator.backward_all(in_batches(batch, 5, 4, 3))
    assert_matches(report, model, expected)
    assert (sizes, report.samples, report.grad_accum) == ([12], 12, 1)
    assert torch.equal(report.outputs.cpu(), batch["y"])


@pytest.mark.parametrize("grad_accum", ["auto", 1, 2])
@pytest.mark.parametrize("container", [list, tuple])
def test_a_contrastive_loss_takes_its_negatives_from_all_batches(grad_accum, container):
    model, batch = mlp(), sequences(12)
    accumulator = Accumulator(model, contrastive, grad_accum=grad_accum)
    for _ in range(2):
        batches = container(in_batches(batch, 5, 6, 1))
        assert_step_is_exact(accumulator, model, contrastive, batch, batches)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        on_device(self.double())

    def forward(self, input_ids):
        return self.head(self.embedding(input_ids).tanh())


def by_token(model, batch):
    return F.cross_entropy(model(batch["input_ids"]).mT, batch["labels"])


def pooled_negatives(model, batch):
    mask = batch["attention_mask"][..., None]
    pooled = (model(batch["input_ids"]) * mask).sum(1) / mask.sum(1)
    return in_batch_negatives(lambda rows: rows, (pooled[:, :4], pooled[:, 4:8]))


def with_padding(model, batch):
    return model(batch["input_ids"]).square().mean()


def text_of_two_widths():
    """One padded batch, and its halves, each only as wide as its longest row."""
    mask = torch.arange(7) < torch.tensor([7, 2, 5, 3, 1, 2])[:, None]
    tokens = torch.randint(1, 9, mask.shape) * mask
    labels = tokens.masked_fill(~mask, -100)
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}
    wide, narrow = in_batches(batch, 3, 3)
    return batch, [wide, {name: rows[:, :3] for name, rows in narrow.items()}]


@pytest.mark.parametrize("loss", [by_token, pooled_negatives])
@pytest.mark.parametrize("grad_accum", ["auto", 2])
def test_text_of_different_widths_is_padded_and_joined(loss, grad_accum):
    model, (batch, batches) = Encoder(), text_of_two_widths()
    accumulator = Accumulator(model, loss, grad_accum=grad_accum)
    for _ in range(2):
        assert_step_is_exact(accumulator, model, loss, batch, batches)


def test_no_padding_is_added_for_a_loss_that_would_count_it():
    def by_position(model, batches):
        return torch.cat([model(b["input_ids"]).flatten() for b in batches]).square().mean()

    model, (_, batches) = Encoder(), text_of_two_widths()
    assert_step_is_exact(Accumulator(model, with_padding), model, by_position, batches, batches)


def test_batches_of_other_shapes_add_up_their_sums():
    def together(model, batches):
        return torch.cat([squares(model, batch).flatten() for batch in batches]).mean().sqrt()

    model, batches = mlp(), [sequences(5, length=2), sequences(3, length=7)]
    accumulator = Accumulator(model, lambda m, b: squares(m, b).mean().sqrt())
    assert not assert_step_is_exact(accumulator, model, together, batches, batches).whole_loss


def test_a_coupled_loss_is_refused_on_batches_of_other_shapes():
    model = mlp()
    with refused("cannot be joined"):
        Accumulator(model, contrastive).backward_all([sequences(5, length=2), sequences(3)])
    assert not gradient(model).any()


@pytest.mark.parametrize("grad_accum", ["auto", 1])
def test_batchnorm_takes_each_batch_by_itself(grad_accum):
    model, batch = mlp(between=[nn.BatchNorm1d(4)]), sequences(12)
    twin, batches = copy.deepcopy(model), in_batches(batch, 5, 4, 3)
    outputs = torch.cat([twin(on_device(own["x"])) for own in batches])
    entropy(lambda _: outputs, on_device(batch)).backward()
    Accumulator(model, entropy, grad_accum=grad_accum).backward_all(batches)
    assert relative_error(gradient(model), gradient(twin)) < 1e-9
    for buffer, expected in zip(model.buffers(), twin.buffers(), strict=True):
        assert relative_error(buffer, expected) < 1e-9


STACKED = {
    "chunk": lambda scores: scores.chunk(2),
    "slices": lambda scores: (scores[: len(scores) // 2], scores[len(scores) // 2 :]),
    "split": lambda scores: scores.split(len(scores) // 2),
    "view": lambda scores: scores.view(2, -1).unbind(),
}


@pytest.mark.parametrize("take_apart", STACKED.values(), ids=STACKED)
@pytest.mark.parametrize("grad_accum", ["auto", 1])
def test_stacked_pairs_are_never_paired_across_batches(take_apart, grad_accum):
    def preference(model, batch):
        chosen, rejected = take_apart(squares(model, batch).sum(1))
        return -F.logsigmoid(chosen - rejected).mean()

    def each_by_itself(model, batches):
        return sum(preference(model, batch) for batch in batches) / len(batches)

    model, batches = mlp(), [sequences(8), sequences(8)]
    accumulator = Accumulator(model, preference, grad_accum=grad_accum)
    for _ in range(2):
        try:
            assert_step_is_exact(accumulator, model, each_by_itself, batches, batches)
        except ValueError as refusal:
            assert "pairs a batch's samples by their places" in str(refusal)


@cpu_only
@pytest.mark.parametrize("name", ["ignored labels", "different counts"])
@pytest.mark.parametrize("lengths", [(2, 2, 2), (2, 3, 4)], ids=["joined", "one by one"])
def test_a_list_needs_no_second_set_of_gradients(name, lengths):
    def peak(batches):
        model.zero_grad()
        accumulator = Accumulator(model, LOSSES[name], grad_accum=2, memory_limit=64 * MIB)
        return accumulator.backward_all(batches).peak_memory

    model = mlp(hidden=128, between=[nn.Linear(128, 128) for _ in range(16)])
    one_set = sum(parameter.nbytes for parameter in model.parameters())
    batches = [sequences(2, length) for length in lengths]
    assert peak(batches) < peak(batches[-1:]) + one_set / 4
