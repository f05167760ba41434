"""A `PackedSequence` is cut by sequence, and gives plain PyTorch's gradient."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from autoaccum import Accumulator
from autoaccum.batch.merge import join_batches
from autoaccum.batch.split import BatchReader
from tests import emulator
from tests.support import NO_PROBE, assert_matches, cap, each_device, on_device, unsplit

device = each_device()
either_order = pytest.mark.parametrize("is_sorted", [True, False], ids=["sorted", "unsorted"])


@pytest.fixture(autouse=True)
def kernels_that_the_emulator_has(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", not emulator.is_active())


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.RNN(2, 4), nn.Linear(4, 3)

    def forward(self, packed):
        tokens, last = self.rnn(packed)
        return self.head(tokens.data), self.head(last[0])


def batch_of(is_sorted):
    lengths = [2, 5, 1, 3, 5, 2, 3]
    lengths = sorted(lengths, reverse=True) if is_sorted else lengths
    return {
        "inputs": rnn.pack_sequence([torch.randn(n, 2).double() for n in lengths], is_sorted),
        "tags": rnn.pack_sequence([torch.randint(3, (n,)) for n in lengths], is_sorted),
        "labels": torch.randint(3, (len(lengths),)),
    }


def by_sequence(model, batch):
    return F.cross_entropy(model(batch["inputs"])[1], batch["labels"])


def by_token(model, batch):
    return F.cross_entropy(model(batch["inputs"])[0], batch["tags"].data)


def coupled(model, batch):
    tokens, last = model(batch["inputs"])
    return F.cross_entropy(last @ last.T, batch["labels"]) + tokens.std()


@either_order
@pytest.mark.parametrize("loss", [by_sequence, by_token, coupled])
def test_a_split_gives_the_unsplit_gradient(loss, is_sorted):
    model, batch = on_device(Tagger().double()), batch_of(is_sorted)
    expected = unsplit(model, loss, batch)
    report = Accumulator(model, loss, grad_accum=3).backward(batch)
    assert (report.samples, report.whole_loss) == (7, loss is coupled)
    assert_matches(report, model, expected)


def test_an_oom_cuts_a_pair_of_packed_sequences():
    def loss(model, pair):
        return F.cross_entropy(model(pair[0])[0], pair[1].data)

    model, batch = on_device(Tagger().double()), tuple(batch_of(False).values())[:2]
    expected = unsplit(model, loss, batch)
    cap(model.head, 9)
    report = Accumulator(model, loss, grad_accum=NO_PROBE).backward(batch)
    assert report.grad_accum > 2
    assert_matches(report, model, expected)


@either_order
def test_parts_hold_their_sequences_and_can_be_joined_again(is_sorted):
    reader, packed = BatchReader(None, 1), on_device(batch_of(is_sorted)["inputs"])
    batch = reader.read(packed)
    parts = [batch.take(rows) for rows in batch.cut(3)]
    joined = join_batches(reader, [reader.read(part) for part in parts]).data
    for packs in (parts, [joined]):
        found = [item.tolist() for pack in packs for item in rnn.unpack_sequence(pack)]
        assert found == [item.tolist() for item in rnn.unpack_sequence(packed)]
        assert {pack.sorted_indices is None for pack in packs} == {is_sorted}


def test_sorted_batches_are_not_joined_into_an_unsorted_one():
    reader = BatchReader(None, 1)
    assert join_batches(reader, [reader.read(batch_of(True)) for _ in range(2)]) is None


@either_order
def test_sequences_are_taken_by_index_and_stay_beside_their_tags(is_sorted):
    data, rows = batch_of(is_sorted), [6, 1, 1, 4, 0]
    part = BatchReader(None, 1).read(data).take(rows)
    for name in ("inputs", "tags"):
        expected = [rnn.unpack_sequence(data[name])[row] for row in rows]
        torch.testing.assert_close(rnn.unpack_sequence(part[name]), expected)
    assert torch.equal(part["inputs"].sorted_indices, part["tags"].sorted_indices)
