"""Batches keep their types, and are cut rightly or refused."""

import collections
import dataclasses
import random
import types
from collections import UserList

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from autoaccum import Accumulator, Auto
from autoaccum.batch.split import cut_rows
from tests.support import (
    Toy,
    assert_matches,
    cpu_only,
    current_device,
    each_device,
    not_emulated,
    numbers,
    on_device,
    toy_loss,
    unsplit,
)

device = each_device()
Pair = collections.namedtuple("Pair", "x ids")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    ids: list
    tag: str = "train"


class Cutter:
    """Collects the micro-batches that `compute_loss` is given."""

    def __init__(self, parts, **options):
        self.seen = []
        self.accumulator = Accumulator(
            Toy(), self.loss, grad_accum=parts, reduction="mean", **options
        )

    def loss(self, model, batch):
        self.seen.append(batch)
        return model.w * 1

    def __call__(self, batch):
        self.seen = UserList()
        self.accumulator.backward(batch)
        return list(self.seen)


def images(count, channels=3, ragged=True):
    return [torch.rand(channels, 5 + i * ragged, 7 + i * ragged) for i in range(count)]


def arrived(piece, original):
    """Whether `piece` is `original` itself or, where it had to move, its copy."""
    if current_device().type == "cpu":
        return piece is original
    return piece.is_cuda and torch.equal(piece.cpu(), original)


@cpu_only
def test_cuts_are_ordered_even_and_never_empty():
    chance = random.Random(0)
    for _ in range(300):
        samples, parts, group = chance.randint(1, 70), chance.randint(1, 20), chance.randint(1, 6)
        cuts = cut_rows(samples, parts, group)
        sizes = [rows.stop - rows.start for rows in cuts]
        assert [i for rows in cuts for i in range(samples)[rows]] == list(range(samples))
        assert all(rows.start % group == 0 for rows in cuts)
        assert min(sizes) > 0
        assert max(sizes) - min(sizes) <= (1 if group == 1 else 2 * group)


@pytest.mark.parametrize(("parts", "sizes"), [(3, [3, 2, 2]), (9, [1] * 7)])
def test_ids_stay_with_their_rows(parts, sizes):
    pieces = Cutter(parts)((torch.arange(7), list(range(7))))
    assert [len(ids) for _, ids in pieces] == sizes
    assert all(x.tolist() == ids for x, ids in pieces)


def test_scalars_strings_and_none_go_whole():
    whole = {"tag": "abcd", "none": None, "scale": 0.5, "step": torch.tensor(3), "empty": []}
    first, second = Cutter(2)({"x": torch.arange(4), "prompts": list("wxyz"), **whole})
    assert (first["prompts"], second["prompts"]) == (["w", "x"], ["y", "z"])
    assert second["x"].tolist() == [2, 3]
    assert all(piece[key] == value for piece in (first, second) for key, value in whole.items())


def test_nine_samples_four_at_a_time_are_three_threes():
    assert [len(x) for x in Cutter(Auto(probe=False, max_microbatch_size=4))(torch.zeros(9))] == [
        3,
        3,
        3,
    ]


@pytest.mark.parametrize(
    "wrap",
    [
        Pair,
        Record,
        lambda x, ids: collections.OrderedDict(x=x, ids=ids),
        lambda x, ids: collections.UserDict(x=x, ids=ids),
        lambda x, ids: collections.defaultdict(list, x=x, ids=ids),
        lambda x, ids: types.MappingProxyType({"x": x, "ids": ids}),
        lambda x, ids: [(x, x), {"deep": [Pair(x, tuple(ids))]}],
        lambda x, ids: (x.cpu().numpy(), np.array(ids)),
    ],
)
def test_containers_keep_their_types(wrap):
    x, ids = torch.arange(6), list("abcdef")
    expected = [wrap(on_device(x[:3]), ids[:3]), wrap(on_device(x[3:]), ids[3:])]
    pieces = Cutter(2)(wrap(x, ids))
    assert [type(piece) for piece in pieces] == [type(piece) for piece in expected]
    assert repr(pieces) == repr(expected)


def test_a_batch_encoding_keeps_its_type_and_its_offsets():
    transformers = pytest.importorskip("transformers")
    batch = transformers.BatchEncoding({"input_ids": torch.arange(8).view(4, 2)})
    batch._encodings = list("abcd")
    second = Cutter(2)(batch)[1]
    assert type(second) is transformers.BatchEncoding
    assert (second.input_ids.tolist(), second.encodings) == ([[4, 5], [6, 7]], ["c", "d"])
    assert len(batch.encodings) == len(batch.input_ids) == 4


@pytest.mark.parametrize("boxes", [(2, 0, 3), (3, 3, 3), (1, 1), (2, 2, 2, 2)])
@pytest.mark.parametrize("ragged", [True, False])
@pytest.mark.parametrize("kind", [list, tuple])
def test_detection_batches_are_cut_by_image(boxes, ragged, kind):
    pictures = kind(images(len(boxes), ragged=ragged))
    targets = kind({"boxes": torch.rand(n, 4), "labels": torch.ones(n), "id": 5} for n in boxes)
    pieces = Cutter(len(boxes))((pictures, targets))
    assert len(pieces) == len(boxes)
    for (own_pictures, own_targets), picture, target in zip(pieces, pictures, targets, strict=True):
        assert type(own_pictures) is kind
        assert arrived(own_pictures[0], picture)
        assert arrived(own_targets[0]["boxes"], target["boxes"])


@pytest.mark.parametrize(
    "partner", [torch.arange(3), (0, 1, 2), ("a", "b", "c"), tuple(images(3, ragged=False))]
)
def test_three_rgb_images_are_not_cut_by_channel(partner):
    pictures = tuple(images(3, ragged=False))
    pieces = Cutter(3)((pictures, partner))
    assert all(arrived(piece[0][0], p) for piece, p in zip(pieces, pictures, strict=True))


def test_one_detection_sample_is_one_sample():
    cutter = Cutter(3)
    assert len(cutter((images(1), [{"boxes": torch.rand(3, 4)}]))) == 1


def test_views_of_a_batch_are_fields_even_when_the_sizes_coincide():
    cutter = Cutter(2)
    for samples in (6, 2):
        views = [torch.rand(samples, 5), torch.rand(samples, 5)]
        first, _ = cutter((views, torch.arange(samples)))
        assert [view.shape for view in first[0]] == [(samples // 2, 5)] * 2
    stacked = [torch.rand(2, 3, 4, 4), torch.rand(2, 3, 4, 4)]
    assert Cutter(2)((stacked, torch.arange(2)))[0][0][1].shape == (1, 3, 4, 4)


@pytest.mark.parametrize("samples", [3, 4])
@pytest.mark.parametrize("shapes", [[(6, 4), (2, 1)], [(6, 4)] * 3])
def test_a_few_sequences_are_not_taken_for_images(samples, shapes):
    first = Cutter(samples)([torch.ones(samples, *shape) for shape in shapes])[0]
    assert [field.shape for field in first] == [(1, *shape) for shape in shapes]


@pytest.mark.parametrize(("count", "ragged"), [(3, True), (5, False)])
def test_a_bare_list_of_images_is_cut_by_image(count, ragged):
    pictures = images(count, ragged=ragged)
    pieces = Cutter(count)(pictures)
    assert all(arrived(piece[0], p) for piece, p in zip(pieces, pictures, strict=True))


def test_a_pair_of_tokenised_texts_is_cut_by_row():
    batch = [{"ids": torch.ones(2, 5)}, {"ids": torch.ones(2, 9)}]
    assert Cutter(2)(batch)[0][1]["ids"].shape == (1, 9)


def test_a_list_of_strings_is_a_batch():
    assert Cutter(2)(list("abc")) == [["a", "b"], ["c"]]


class Graphs:
    def __init__(self, x):
        self.x = x


AMBIGUOUS = {
    r'`batch\["table"\]` has 5 rows but `batch\["x"\]` has 8': {
        "x": torch.ones(8),
        "table": torch.ones(5, 2),
    },
    r"`batch\[1\]` has 5 rows": (torch.ones(8, 2), torch.ones(5, 2)),
    r'`batch\["patches"\]` has 28 rows': {"ids": torch.ones(3, 4), "patches": torch.ones(28, 2)},
    r'`batch\["edges"\]` has 2 rows': {"nodes": torch.ones(9, 3), "edges": torch.ones(2, 12)},
    r"`batch\[1\]` has 4 rows but `batch\[0\]` has 6": (torch.ones(6, 4, 2), torch.ones(4)),
    r"`batch.ids` has 2 items": Record(torch.ones(4), ["a", "b"]),
    r"`batch\[1\]` has 5 rows but `batch\[0\]` has 2 samples": (
        rnn.pack_sequence([torch.ones(3), torch.ones(2)]),
        torch.ones(5),
    ),
    r"`batch\[0\]` could be 2 samples": ([torch.ones(2, 5), torch.ones(2, 5)], torch.ones(2)),
    r"`batch\[0\]` could be 4 samples": (tuple(torch.ones(4, 6)), tuple(torch.ones(4, 6))),
    r"`batch` could be 2 samples": [(torch.ones(6), 0), (torch.ones(6), 1)],
    r"`batch\[0\]` is a Tensor": (torch.eye(4).to_sparse(), torch.ones(4)),
}


@pytest.mark.parametrize(("message", "batch"), AMBIGUOUS.items(), ids=range(len(AMBIGUOUS)))
def test_what_is_ambiguous_runs_whole_and_is_refused_when_split(message, batch):
    assert len(Cutter("auto")(batch)) == 1
    with pytest.raises(ValueError, match=f"{message}.*split_batch="):
        Cutter(2)(batch)


def test_a_table_is_not_cut_when_a_short_batch_happens_to_match_it():
    model = Toy()
    accumulator = Accumulator(model, lambda m, b: toy_loss(m, b["x"]))
    accumulator.backward({"x": numbers(1, 8), "table": torch.ones(5)})
    model.cap = 3
    with pytest.raises(ValueError, match="in an earlier batch"):
        accumulator.backward({"x": numbers(1, 5), "table": torch.ones(5)})


def test_an_unknown_object_trains_while_it_fits():
    model, batch = Toy(), Graphs(numbers(1, 4))

    def loss(model, graphs):
        return toy_loss(model, on_device(graphs.x))

    assert Accumulator(model, loss).backward(batch).loss == 2.5
    model.cap = 2
    with pytest.raises(ValueError, match=r"Graphs.*split_batch="):
        Accumulator(model, loss).backward(batch)
    cured = Accumulator(
        model, loss, split_batch=lambda g: (len(g.x), lambda rows: Graphs(g.x[rows]))
    )
    assert cured.backward(batch).loss == 2.5


def test_split_batch_cuts_flattened_patches_by_owner():
    def split_batch(batch):
        edges = [0, 12, 12, 28]
        return 3, lambda rows: (batch[0][rows], batch[1][edges[rows.start] : edges[rows.stop]])

    pieces = Cutter(3, split_batch=split_batch)((torch.ones(3), torch.ones(28, 2)))
    assert [len(patches) for _, patches in pieces] == [12, 0, 16]


@not_emulated
def test_split_batch_cures_a_packed_sequence():
    model = on_device(nn.GRU(2, 3).double())
    sequences = [torch.randn(length, 2, dtype=torch.float64) for length in (2, 4, 1, 3)]
    batch = rnn.pack_sequence(sequences, enforce_sorted=False)

    def loss(model, packed):
        return model(packed)[0].data.pow(2).mean()

    def split_batch(packed):
        items = rnn.unpack_sequence(packed)
        return len(items), lambda rows: rnn.pack_sequence(items[rows], enforce_sorted=False)

    expected = unsplit(model, loss, batch)
    report = Accumulator(model, loss, grad_accum=2, split_batch=split_batch).backward(batch)
    assert_matches(report, model, expected)


@not_emulated
def test_samples_on_the_second_axis_are_cut_there_or_not_at_all():
    model = on_device(nn.GRU(2, 2).double())
    batch = tuple(torch.randn(2, 6, 4, 2, dtype=torch.float64))

    def loss(model, batch):
        return nn.functional.mse_loss(model(batch[0])[0], batch[1])

    def split_batch(batch):
        return batch[0].shape[1], lambda rows: (batch[0][:, rows], batch[1][:, rows])

    expected = unsplit(model, loss, batch)
    report = Accumulator(model, loss, grad_accum=3, split_batch=split_batch).backward(batch)
    assert_matches(report, model, expected)
    model.zero_grad()
    assert_matches(Accumulator(model, loss, grad_accum=3).backward(batch), model, expected)
    with pytest.raises(ValueError, match="split_batch="):
        Accumulator(model, loss, grad_accum=3).backward_all(iter([batch, batch]))


def test_a_wrong_split_batch_shows_the_right_form():
    with pytest.raises(TypeError, match="lambda rows"):
        Cutter(2, split_batch=lambda x: x.chunk(2))(torch.ones(4))


def test_a_batch_with_a_graph_behind_it_is_refused_when_split():
    with pytest.raises(ValueError, match="into `compute_loss`"):
        Cutter(2)(torch.ones(4, requires_grad=True) * 2)


def test_an_empty_batch_is_an_error():
    with pytest.raises(ValueError, match="no samples"):
        Cutter(1)(torch.ones(0, 3))
