"""Transformers' own models on padded rows: trimmed where that is exact, and else left alone."""

from collections import UserList

import pytest
import torch

from autoaccum import Accumulator, Auto
from tests.distributed.processes import on_ranks
from tests.distributed.support import assert_joined, spread
from tests.integrations.support import FLOAT32, build, own_loss, padded, text, tight_limit
from tests.support import assert_matches, relative_error, unsplit

pytest.importorskip("transformers")

ROWS, WIDTH = 16, 60


def on_the_left(batch):
    return {name: rows.flip(1) for name, rows in batch.items()}


def translations(length=40):
    return padded(ROWS, WIDTH) | {"labels": text(ROWS, length)["labels"]}


def answers():
    starts, ends = torch.randint(3, (2, ROWS))
    return padded(ROWS, WIDTH) | {"start_positions": starts, "end_positions": ends}


def classes():
    return padded(ROWS, WIDTH) | {"labels": torch.randint(2, (ROWS,))}


CASES = {
    "Llama": ("LlamaForCausalLM", lambda: text(ROWS, WIDTH), True),
    "Llama, left": ("LlamaForCausalLM", lambda: on_the_left(text(ROWS, WIDTH)), True),
    "GPT-2": ("GPT2LMHeadModel", lambda: text(ROWS, WIDTH), True),
    "GPT-2, left": ("GPT2LMHeadModel", lambda: on_the_left(text(ROWS, WIDTH)), False),
    "T5": ("T5ForConditionalGeneration", translations, True),
    "T5, equal widths": ("T5ForConditionalGeneration", lambda: translations(WIDTH), True),
    "BERT": ("BertForSequenceClassification", classes, True),
    "BERT, answers": ("BertForQuestionAnswering", answers, False),
}


@pytest.mark.parametrize(("name", "make", "is_trimmed"), CASES.values(), ids=CASES)
def test_a_model_is_trimmed_only_where_its_update_stays(name, make, is_trimmed):
    def loss(model, batch):
        shapes.append({key: rows.shape[-1] for key, rows in batch.items() if rows.ndim == 2})
        return own_loss(model, batch)

    model, batch, shapes = build(name), make(), UserList()
    expected = unsplit(model, own_loss, batch)
    accumulator = Accumulator(model, loss, memory_limit=tight_limit(model, batch))
    for _ in range(2):
        model.zero_grad()
        assert_matches(report := accumulator.backward(batch), model, expected, FLOAT32)
    assert report.grad_accum > 1 and not report.whole_loss
    assert all((width < batch[key].shape[1]) == is_trimmed for key, width in shapes[-1].items())
    assert relative_error(accumulator.evaluate([batch]).loss, expected[0]) < FLOAT32


@pytest.mark.usefixtures("small_overhead")
def test_a_classifiers_logits_reach_the_metrics_in_order():
    model, batch, heard = build("BertForSequenceClassification"), classes(), []
    assert Accumulator(model).evaluate([batch], lambda *pair: heard.append(pair)).grad_accum > 1
    assert relative_error(heard[0][0], model(**batch).logits) < 1e-9
    assert torch.equal(heard[0][1], batch["labels"])


@on_ranks(2)
def test_each_rank_trims_its_own_rows(rank, size):
    plain, batch = build("GPT2LMHeadModel"), text(2 * ROWS, WIDTH)
    batch["attention_mask"][ROWS:] = 1  # The second rank has nothing to trim.
    own = {name: rows.split(ROWS)[rank] for name, rows in batch.items()}
    model = spread(plain, "ddp")
    accumulator = Accumulator(model, grad_accum=Auto(max_microbatch_size=3))
    for _ in range(5):
        model.zero_grad()
        report = accumulator.backward(own)
        assert_joined(report, model, unsplit(plain, own_loss, batch), FLOAT32)
    assert bool(accumulator.state_dict()["training"]["grouping"]["widest"]) != bool(rank)


def test_audio_samples_are_not_charged_as_tokens(caplog):
    convolutions = {"conv_dim": (16, 16, 16), "conv_stride": (5, 8, 8), "conv_kernel": (10, 8, 8)}
    norms = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "layerdrop": 0.0}
    model = build(
        "Wav2Vec2ForCTC", **convolutions, **norms, mask_time_prob=0, ctc_loss_reduction="mean"
    )
    mask = torch.arange(32_000) < torch.linspace(4000, 32_000, 32)[:, None]
    batch = {
        "input_values": torch.randn(mask.shape, dtype=torch.float64) * mask,
        "attention_mask": mask.long(),
        "labels": torch.randint(2, 9, (32, 3)),
    }
    report = Accumulator(model, memory_limit="1GiB").backward(batch)
    assert_matches(report, model, unsplit(model, own_loss, batch), FLOAT32)
    assert 1 < report.grad_accum <= 8
    assert "because rows of like length need less padding. Each" in caplog.text
