import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator, TwoStage
from tests.support import (
    MIB,
    NO_PROBE,
    RowsCapped,
    assert_matches,
    cap,
    each_device,
    gradient,
    mlp,
    on_device,
    relative_error,
    scaled,
    scaled_limit,
    unsplit,
)

device = each_device()


class Towers(nn.Module):
    def __init__(self, between=(), hidden=8):
        super().__init__()
        self.tower = mlp(hidden=hidden, between=between)
        self.temperature = nn.Parameter(on_device(torch.tensor(2.0, dtype=torch.float64)))


def encode(model, batch):
    return {"queries": model.tower(batch[0]), "keys": model.tower(batch[1]), "ids": batch[2]}


def contrast(model, encoded):
    scores = encoded["queries"] @ encoded["keys"].T * model.temperature
    return F.cross_entropy(scores, encoded["ids"].argsort().argsort())


CONTRASTIVE = TwoStage(encode, contrast)


def pairs(samples):
    return *torch.randn(2, samples, 4, dtype=torch.float64), torch.arange(samples)


def test_four_equal_pairs_see_all_the_negatives():
    batch = (*torch.ones(2, 4, 4, dtype=torch.float64), torch.arange(4))
    report = Accumulator(Towers(), CONTRASTIVE, grad_accum=2).backward(batch)
    assert report.loss.item() == pytest.approx(math.log(4))


@pytest.mark.parametrize("parts", [1, 3, 11])
def test_gives_the_unsplit_gradient_and_evaluation(parts):
    model, batch = Towers(), pairs(11)
    expected = unsplit(model, CONTRASTIVE, batch)
    accumulator = Accumulator(model, CONTRASTIVE, grad_accum=parts)
    assert_matches(accumulator.backward(batch), model, expected)
    cap(model.tower[0], 4)
    assert relative_error(accumulator.evaluate([batch, batch]).loss, expected[0]) < 1e-9


@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE])
def test_a_real_memory_limit(grad_accum):
    model, batch = Towers(hidden=scaled(2048)), pairs(100)
    expected = unsplit(model, CONTRASTIVE, batch)
    limit = scaled_limit(2 * MIB)
    report = Accumulator(model, CONTRASTIVE, grad_accum=grad_accum, memory_limit=limit).backward(
        batch
    )
    assert_matches(report, model, expected)
    assert report.grad_accum > 2


def test_the_replay_sees_the_same_dropout_and_updates_buffers_once(device):
    model, batch = Towers([nn.BatchNorm1d(8), nn.Dropout()]), pairs(12)
    reference = copy.deepcopy(model)
    torch.manual_seed(1)
    halves = [
        encode(reference, [field[rows].to(device) for field in batch])
        for rows in (slice(6), slice(6, 12))
    ]
    contrast(
        reference, {key: torch.cat([half[key] for half in halves]) for key in halves[0]}
    ).backward()
    next_draw = torch.rand((), device=device)
    cap(model.tower[0], 6, "backward")
    torch.manual_seed(1)
    Accumulator(model, CONTRASTIVE, batchnorm_group=6).backward(batch)
    assert relative_error(gradient(model), gradient(reference)) < 1e-9
    assert all(map(torch.equal, model.buffers(), reference.buffers()))
    assert torch.rand((), device=device) == next_draw


def test_batchnorm_in_encode_has_the_statistics_of_the_whole_batch():
    model, batch = Towers([nn.BatchNorm1d(8)]), pairs(12)
    expected = unsplit(model, CONTRASTIVE, batch)
    with RowsCapped(4):
        assert_matches(Accumulator(model, CONTRASTIVE).backward(batch), model, expected)
    assert model.tower[1].num_batches_tracked == 2


@pytest.mark.parametrize(
    "encode", [lambda m, x: m(x).sum(), lambda m, x: m(x) @ m(x).T], ids=["no rows", "other widths"]
)
def test_an_encoding_that_cannot_be_joined_is_refused(encode):
    accumulator = Accumulator(mlp(), TwoStage(encode, lambda _, x: x.var()), grad_accum=3)
    with pytest.raises(ValueError, match="a row per sample"):
        accumulator.backward(pairs(11)[0])


def test_dice_with_extra_outputs_under_autocast_and_a_scaler(device):
    def dice(model, encoded):
        p, t = encoded[0].float().sigmoid(), encoded[1]
        return 1 - 2 * (p * t).sum() / (p.sum() + t.sum()), p

    loss = TwoStage(lambda model, batch: (model(batch[0]), batch[1]), dice)
    model, batch = mlp().float(), (torch.randn(9, 4), torch.rand(9, 3))
    _, expected = unsplit(model, lambda m, b: loss(m, b)[0], batch)
    scaler = torch.amp.GradScaler(device, init_scale=64)
    report = Accumulator(model, loss, grad_accum=3, precision="bf16", scaler=scaler).backward(batch)
    assert relative_error(gradient(model) / 64, expected) < 3e-2
    assert report.outputs.shape == (9, 3)


@pytest.mark.parametrize("parts", [3, 6])
def test_a_list_of_outputs_with_labels_that_take_no_gradient(parts):
    def loss(model, encoded):
        scores = encoded[0] - encoded[0].mean(0)
        return F.binary_cross_entropy_with_logits(scores, encoded[1], weight=encoded[1])

    stages = TwoStage(lambda model, batch: [model(batch[0]), batch[1]], loss)
    model, batch = mlp(), (torch.randn(12, 4).double(), torch.rand(12, 3).double())
    expected = unsplit(model, stages, batch)
    assert_matches(Accumulator(model, stages, grad_accum=parts).backward(batch), model, expected)


def test_a_stream_is_refused():
    with pytest.raises(ValueError, match="one loader batch"):
        Accumulator(Towers(), CONTRASTIVE).backward_all(iter([pairs(2), pairs(2)]))
