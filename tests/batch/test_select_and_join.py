"""A batch of chosen samples, and one of several batches, is what collating them would give."""

import collections
import sys
import types

import pytest
import torch
from torch.nn.utils import rnn
from torch.testing import assert_close

from autoaccum.batch.merge import join_batches
from autoaccum.batch.split import BatchReader
from tests.support import cpu_only, current_device, each_device, on_device

device = each_device()
ROWS = [2, 0, 0]


def read(data, split_batch=None, config=None):
    return BatchReader(split_batch, 1, config).read(data)


def join(*batches, pad=False, split_batch=None, config=None):
    reader = BatchReader(split_batch, 1, config)
    return join_batches(reader, [reader.read(data) for data in batches], pad)


def tensors(**fields):
    return {key: on_device(torch.tensor(rows)) for key, rows in fields.items()}


def time_first(batch):
    x, y, table = batch
    return len(y), lambda rows: (x[:, rows], y[rows], table)


def packed_row():
    return tensors(
        input_ids=[[1, 2, 3, 4, 5, 6]],
        position_ids=[[0, 1, 0, 0, 1, 2]],
        labels=[[1, 2, -100, -100, 5, 6]],
    )


@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_selected_rows_come_in_their_order(kind, meta):
    x = torch.rand(4, 2).to("meta" if meta else current_device())
    batch = read(kind(x=x, y=x[:, 0]))
    selected = batch.select(ROWS)
    assert (selected.samples, batch.is_end_to_end, batch.sample_sizes()) == (3, False, None)
    assert_close(selected.data["x"], x[ROWS])
    assert_close(selected.take(slice(0, 2))["y"], x[[2, 0], 0])
    assert_close(batch.repeated(1, 5).data["x"], x[[1] * 5])


@pytest.mark.parametrize("rest", [(), ("a tag",)])
def test_selected_inputs_get_gradients_of_their_own(rest):
    x = torch.rand(4, 2, requires_grad=True)
    selected = read((x, *rest)).select(ROWS)
    selected.take(slice(0, 2))[0].sum().backward()
    assert x.grad is None
    assert selected.leaves[0].grad[:, 0].tolist() == [1, 1, 0]


def test_a_repeated_image_is_cut_by_image():
    images = [torch.rand(3, 4, 5), torch.rand(3, 2, 2)]
    batch = read((images, torch.arange(2)))
    assert batch.sample_sizes().tolist() == [61, 13]
    repeated = batch.repeated(1, 3)
    assert_close(repeated.take(slice(0, 1)), ([images[1]], torch.tensor([1])))
    assert repeated.sample_sizes() is None


@pytest.mark.parametrize("meta", [False, True])
def test_split_batch_is_selected_from_by_joining_slices(meta):
    place = "meta" if meta else current_device()
    x, y, table = (torch.rand(shape).to(place) for shape in [(7, 4, 2), (4,), (5, 3)])
    batch = read((x, y, table), time_first)
    assert_close(batch.select(ROWS).data, (x[:, ROWS], y[ROWS], table))
    assert_close(batch.repeated(3, 2).data, (x[:, [3, 3]], y[[3, 3]], table))


def test_what_cannot_be_selected_from_gives_none():
    def by_owner(owners):
        return int(owners.max()) + 1, lambda r: owners[r.start * 2 : r.stop * 2] - r.start

    assert read(torch.tensor([0, 0, 1, 1]), by_owner).repeated(1, 2) is None
    assert read((torch.ones(4), torch.ones(5))).repeated(0, 2) is None
    merged = read(packed_row())
    merged.merge_documents()
    assert merged.repeated(0, 2) is None


def test_selected_documents_are_packed_and_predict_nothing_of_each_other():
    data = packed_row()
    selected = read(data).select(ROWS)
    expected = tensors(
        input_ids=[[4, 5, 6, 1, 2, 1, 2]],
        position_ids=[[0, 1, 2, 0, 1, 0, 1]],
        labels=[[-100, 5, 6, -100, 2, -100, 2]],
    )
    assert_close((selected.data, data), (expected, packed_row()))
    assert selected.is_end_to_end and selected.lengths.tolist() == [3, 2, 2]
    assert selected.take(slice(1, 2))["input_ids"].tolist() == [[1, 2]]


def test_a_repeated_row_takes_its_images_along():
    pixels = on_device(torch.rand(3, 3, 2, 2))
    data = tensors(input_ids=[[9, 1, 1], [9, 1, 9]]) | {"pixel_values": pixels}
    repeated = read(data, config=types.SimpleNamespace(image_token_id=9)).repeated(1, 2)
    assert repeated.is_end_to_end
    assert_close(repeated.data["pixel_values"], pixels[[1, 2, 1, 2]])


def test_a_packed_sequence_is_repeated():
    items = [torch.rand(length, 2) for length in (3, 1, 2)]
    repeated = read(rnn.pack_sequence(items, enforce_sorted=False)).repeated(2, 3)
    assert repeated.is_end_to_end
    assert_close(rnn.unpack_sequence(repeated.data), [items[2]] * 3)


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_fields_are_joined_by_name_and_no_value_is_read(kind):
    x, y = torch.rand(5, 2), torch.rand(5, 2)
    assert_close(dict(join(kind(x=x[:2], y=y[:2]), kind(y=y[2:], x=x[2:])).data), {"x": x, "y": y})
    assert join(kind(x=x.to("meta")), kind(x=y.to("meta"))).samples == 10


def test_joined_pinned_tensors_stay_pinned():
    if current_device().type != "cuda":
        pytest.skip("Pinning needs a GPU.")
    x = torch.rand(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    (whole,) = join((x[:1].pin_memory(),), (x[1:].pin_memory(),)).data
    assert whole.is_pinned() and whole.stride() == x.stride() and torch.equal(whole, x)
    texts = [{"attention_mask": torch.ones(2, width).pin_memory()} for width in (2, 3)]
    assert join(*texts, pad=True).data["attention_mask"].is_pinned()


def test_lists_of_three_rgb_images_are_joined_by_image():
    images = [torch.rand(3, 4, 4) for _ in range(6)]
    whole = join((images[:3], tuple("abc"), 0.5), (images[3:], tuple("def"), 0.5))
    assert_close(whole.data[0], images)
    assert whole.data[1:] == (tuple("abcdef"), 0.5)


def test_split_batch_is_joined_along_its_own_axis():
    x, y, table = torch.rand(7, 5, 2), torch.rand(5), torch.rand(4, 3)
    first, second = (x[:, :2], y[:2], table), (x[:, 2:], y[2:])
    assert_close(join(first, (*second, table.clone()), split_batch=time_first).data, (x, y, table))
    assert join(first, (*second, table + 1), split_batch=time_first) is None


UNJOINABLE = {
    "gradients": lambda i: (torch.ones(2, requires_grad=True),),
    "scalars": lambda i: (torch.ones(2), torch.tensor(i)),
    "strings": lambda i: {"x": torch.ones(2), "task": "ab"[i]},
    "keys": lambda i: {"ab"[i]: torch.ones(2)},
    "dtypes": lambda i: (torch.ones(2, dtype=[torch.float32, torch.int64][i]),),
    "packed rows": lambda i: packed_row(),
    "no mask": lambda i: tensors(input_ids=[[1] * (2 + i)], labels=[[1] * (2 + i)]),
    "unknown filler": lambda i: tensors(attention_mask=[[1] * (2 + i)], tags=[[1] * (2 + i)]),
}


@pytest.mark.parametrize("case", UNJOINABLE)
def test_batches_that_differ_in_more_than_their_samples_are_not_joined(case):
    assert join(*map(UNJOINABLE[case], (0, 1)), pad=True) is None


@pytest.mark.parametrize("left", [False, True])
def test_text_is_padded_as_its_collator_would(left):
    def collate(texts):
        def padded(rows, filler):
            side = "left" if left else "right"
            return on_device(rnn.pad_sequence(rows, True, filler, padding_side=side))

        return {
            "input_ids": padded(texts, 7),
            "attention_mask": padded([torch.ones_like(text) for text in texts], 0),
            "labels": padded(texts, -100),
            "tags": padded(texts, -1),
            "label": on_device(torch.stack([text[0] for text in texts])),
        }

    texts = [torch.randint(1, 6, (length,)) for length in (2, 3, 5, 5)]
    batches = collate(texts[:2]), collate(texts[2:])
    assert join(*batches) is None
    assert_close(join(*batches, pad=True).data, collate(texts))


@pytest.mark.parametrize(("token", "filler"), [(9, 9), (None, 0)])
def test_sources_and_targets_are_padded_apart_with_the_configs_token(token, filler):
    first = tensors(input_ids=[[1]], attention_mask=[[1]], labels=[[4, 5]])
    second = tensors(input_ids=[[2, 3]], attention_mask=[[1, 1]], labels=[[6]])
    whole = join(first, second, pad=True, config=types.SimpleNamespace(pad_token_id=token))
    expected = tensors(
        input_ids=[[1, filler], [2, 3]], attention_mask=[[1, 0], [1, 1]], labels=[[4, 5], [6, -100]]
    )
    assert_close(whole.data, expected)


@cpu_only
@pytest.mark.parametrize("wrap", [lambda x: (x, x), lambda x: {"x": x, "y": x}])
def test_a_flat_batch_is_read_and_cut_without_leaving_one_file(wrap):
    reader, data, files = BatchReader(None, 1), wrap(torch.ones(4)), set()
    reader.read(data)
    sys.setprofile(lambda frame, event, _: event == "call" and files.add(frame.f_code.co_filename))
    try:
        batch = reader.read(data)
        parts = [batch.on_device(rows, torch.device("cpu")) for rows in batch.cut(2)]
    finally:
        sys.setprofile(None)
    assert_close(parts, [wrap(torch.ones(2))] * 2)
    assert {file for file in files if "autoaccum" in file} - {__file__} == {
        BatchReader.read.__code__.co_filename
    }
