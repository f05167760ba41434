"""A row of packed documents is cut between them."""

from collections import UserList

import pytest
import torch

from autoaccum import Accumulator, Auto
from tests.integrations.support import FLOAT32, VOCABULARY, build, own_loss, peak_of
from tests.support import assert_matches, unsplit

transformers = pytest.importorskip("transformers")


def packed(lengths, **options):
    rows = [{"input_ids": torch.randint(2, VOCABULARY, (n,)).tolist()} for n in lengths]
    return transformers.DataCollatorWithFlattening(**options)(rows)


def lengths(documents):
    return torch.randint(4, 30, (documents,)).tolist()


def noting(seen):
    def loss(model, batch):
        seen.append(batch)
        return own_loss(model, batch)

    return loss


def test_thirty_two_documents_train_in_the_memory_of_eight():
    model, batch = build("LlamaForCausalLM", use_cache=False), packed(lengths(32))
    limit = peak_of(model, lambda model: own_loss(model, packed([20] * 8)).backward())
    report = Accumulator(model, memory_limit=limit).backward(batch)
    assert_matches(report, model, unsplit(model, own_loss, batch), FLOAT32)
    assert 3 <= report.grad_accum <= 6
    assert (report.samples, report.whole_loss) == (32, False)


def test_the_parts_are_equal_in_tokens_and_have_bounds_of_their_own():
    model, seen = build("LlamaForCausalLM", use_cache=False), UserList()
    batch = packed([20, 5, 5, 4, 6, 9, 11], return_flash_attn_kwargs=True, return_seq_idx=True)
    report = Accumulator(model, noting(seen), grad_accum=3).backward(batch)
    assert_matches(report, model, unsplit(model, own_loss, batch), FLOAT32)
    bounds = [(part["cu_seq_lens_k"].tolist(), part["max_length_q"]) for part in seen[-3:]]
    assert bounds == [([0, 20], 20), ([0, 5, 10, 14, 20], 6), ([0, 9, 20], 11)]
    assert seen[-1]["cu_seq_lens_q"].dtype is torch.int32


def test_documents_that_see_each_other_still_get_their_gradient():
    def leaking(model, batch):
        return model(**batch, attention_mask=torch.ones_like(batch["input_ids"])).loss

    model, batch = build("LlamaForCausalLM"), packed(lengths(8))
    report = Accumulator(model, leaking, grad_accum=4).backward(batch)
    assert_matches(report, model, unsplit(model, leaking, batch), FLOAT32)
    assert (report.grad_accum, report.samples) == (1, 1)


def test_a_row_that_was_found_to_be_one_sample_stays_one_after_resuming():
    model, batches = build("LlamaForCausalLM", use_cache=True), [packed(lengths(6))] * 2
    expected = unsplit(model, own_loss, batches[0])  # With a cache, documents see each other.
    first, second = Accumulator(model, grad_accum=3), Accumulator(model, grad_accum=3)
    for _ in range(4):
        model.zero_grad()
        assert_matches(first.backward_all(batches), model, expected, FLOAT32)
    second.load_state_dict(first.state_dict())
    model.zero_grad()
    assert_matches(second.backward_all(batches), model, expected, FLOAT32)


@pytest.mark.parametrize("documents", [[5, 5, 5], [4, 9, 6]], ids=str)
def test_outputs_come_back_as_one_row(documents):
    def loss(model, batch):
        output = model(**batch)
        return output.loss, (output.logits, batch["labels"])

    model, batch = build("LlamaForCausalLM", use_cache=False), packed(documents)
    report = Accumulator(model, loss, grad_accum=3).backward(batch)
    assert report.grad_accum == 3
    assert torch.allclose(report.outputs[0], model(**batch).logits)
    assert torch.equal(report.outputs[1], batch["labels"])


def test_a_row_with_a_shifted_output_is_not_cut():
    def loss(model, batch):
        output = model(**batch)
        return output.loss, output.logits[:, :-1].argmax(2)

    model = build("LlamaForCausalLM", use_cache=False)
    assert Accumulator(model, loss, grad_accum=2).backward(packed([7] * 4)).outputs.shape == (1, 27)


def test_what_no_check_sees_is_not_cut():
    model, batch = build("LlamaForCausalLM", use_cache=False), packed([5, 6, 7])
    assert Accumulator(model, grad_accum=3, reduction="mean").backward(batch).samples == 1
    accumulator = Accumulator(model, grad_accum=Auto(max_microbatch_size=1))
    assert accumulator.predict(batch, lambda _, row: [row["input_ids"].shape[1]]) == [18]


def test_no_cut_falls_before_a_label_that_the_document_before_predicts():
    model, batch = build("LlamaForCausalLM", use_cache=False), packed([5, 6, 7, 8])
    batch["labels"][0, 11] = 3
    report = Accumulator(model, grad_accum=4).backward(batch)
    assert_matches(report, model, unsplit(model, own_loss, batch), FLOAT32)
    assert (report.grad_accum, report.whole_loss) == (3, False)


def test_a_row_with_a_field_for_the_whole_of_it_is_one_sample():
    def loss(model, batch):
        return batch.pop("weight").sum() * own_loss(model, batch)

    batch = packed([5, 6, 7]) | {"weight": torch.ones(1)}
    assert Accumulator(build("LlamaForCausalLM"), loss, grad_accum=3).backward(batch).samples == 1


def test_bounds_that_count_across_rows_are_not_cut_like_rows():
    tokens = torch.randint(2, VOCABULARY, (4, 6))
    batch = {"input_ids": tokens, "labels": tokens, "cu_seq_lens_q": torch.tensor([0, 6, 12, 24])}
    with pytest.raises(ValueError, match="count across its rows"):
        Accumulator(build("LlamaForCausalLM"), grad_accum=2).backward(batch)
