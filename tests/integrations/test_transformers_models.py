import copy
import logging

import numpy as np
import pytest
import torch

from autoaccum import Accumulator, Auto
from autoaccum.lazy.mode import LazyRows
from autoaccum.search import Search
from tests.integrations.support import (
    FLOAT32,
    build,
    own_loss,
    padded,
    peak_of,
    text,
    tight_limit,
)
from tests.support import NO_PROBE, assert_matches, relative_error, unsplit

transformers = pytest.importorskip("transformers")


def masked():
    batch = text()
    batch["labels"][torch.rand(batch["labels"].shape) > 0.3] = -100
    batch["labels"][:6] = -100  # A whole micro-batch with nothing to count.
    return batch


def answers():
    starts, ends = torch.randint(3, (2, 12))
    # An answer past the end is ignored, so the two halves of the loss count different samples.
    starts[0] = ends[7:] = 99
    return padded() | {"start_positions": starts, "end_positions": ends}


def translations():
    return padded() | {"labels": text(length=9)["labels"]}


def labelled(labels):
    return lambda: padded() | {"labels": labels()}


def tagged():
    batch = text()
    return batch | {"labels": batch["labels"].clamp(max=1)}


def choices():
    batch = {name: rows.view(12, 2, -1) for name, rows in padded(24).items()}
    return batch | {"labels": torch.randint(2, (12,))}


def images(samples=12):
    pixels = torch.randn(samples, 3, 24, 24, dtype=torch.float64)
    return {"pixel_values": pixels, "labels": torch.randint(2, (samples,))}


VIT = {"image_size": 24, "patch_size": 4}
CLASSIFIER = "BertForSequenceClassification"
TASKS = {
    "gpt2": ("GPT2LMHeadModel", {}, text),
    "llama": ("LlamaForCausalLM", {}, text),
    "masked": ("BertForMaskedLM", {}, masked),
    "answers": ("BertForQuestionAnswering", {}, answers),
    "seq2seq": ("T5ForConditionalGeneration", {}, translations),
    "classes": (CLASSIFIER, {}, labelled(lambda: torch.randint(2, (12,)))),
    "multi-label": (CLASSIFIER, {}, labelled(lambda: torch.rand(12, 2).round().double())),
    "regression": (CLASSIFIER, {"num_labels": 1}, labelled(lambda: torch.randn(12).double())),
    "tags": ("BertForTokenClassification", {}, tagged),
    "choices": ("BertForMultipleChoice", {}, choices),
    "images": ("ViTForImageClassification", VIT, images),
}
MAIN_TASKS = ["gpt2", "llama", "masked", "answers", "seq2seq", "classes", "images"]


def task(name, dropout=0.0):
    kind, settings, make_batch = TASKS[name]
    return build(kind, dropout, **settings), transformers.BatchEncoding(make_batch())


@pytest.mark.parametrize("name", TASKS)
def test_a_models_own_loss_gives_the_unsplit_gradient(name):
    model, batch = task(name)
    expected = unsplit(model, own_loss, batch)
    limit = tight_limit(model, batch)
    setting = Auto(probe=False, trim_padding=False)  # Trimmed, some would need no retry.
    report = Accumulator(model, grad_accum=setting, memory_limit=limit).backward(batch)
    assert report.retries > 0
    assert_matches(
        report, model, expected, FLOAT32 if name in ("gpt2", "llama", "seq2seq") else 1e-9
    )


@pytest.mark.parametrize("name", MAIN_TASKS)
def test_dropout_raises_no_false_alarm(name, recwarn):
    model, batch = task(name, dropout=0.3)
    model.float()
    batch = {key: rows.float() if rows.is_floating_point() else rows for key, rows in batch.items()}
    report = Accumulator(model, memory_limit=tight_limit(model, batch)).backward(batch)
    assert report.grad_accum > 1
    assert report.loss.isfinite()
    assert not [warning for warning in recwarn if "Split" in warning.category.__name__]


@pytest.mark.parametrize("name", MAIN_TASKS)
def test_evaluation_gives_the_loss_of_all_batches_as_one(name):
    model, batch = task(name, dropout=0.3)
    expected = own_loss(copy.deepcopy(model).eval(), batch).detach()
    limit = int(0.6 * peak_of(model, torch.no_grad()(lambda model: model.eval()(**batch))))
    batches = [
        {key: rows[cut] for key, rows in batch.items()} for cut in (slice(10), slice(10, 12))
    ]
    report = Accumulator(model, memory_limit=limit).evaluate(batches)
    assert report.grad_accum > 1
    assert relative_error(report.loss, expected) <= FLOAT32
    assert model.training


@pytest.mark.parametrize("name", MAIN_TASKS)
def test_predictions_come_whole_and_in_order(name):
    model, batch = task(name, dropout=0.3)
    expected = copy.deepcopy(model).eval()(**batch)
    limit = int(0.6 * peak_of(model, torch.no_grad()(lambda model: model.eval()(**batch))))
    outputs = Accumulator(model, memory_limit=limit).predict(batch)
    assert type(outputs) is type(expected)
    field = "end_logits" if name == "answers" else "logits"
    torch.testing.assert_close(outputs[field], expected[field])


def test_generation_can_be_the_prediction():
    model, batch = build("GPT2LMHeadModel"), {"input_ids": torch.randint(2, 40, (12, 24))}

    def generate(model, batch):
        return model.generate(**batch, min_new_tokens=3, max_new_tokens=3)

    expected = generate(copy.deepcopy(model).eval(), batch)
    limit = int(0.6 * peak_of(model, lambda model: generate(model.eval(), batch)))
    assert torch.equal(Accumulator(model, memory_limit=limit).predict(batch, generate), expected)


def test_batches_padded_to_different_lengths_make_one_update():
    model, short, long = build("GPT2LMHeadModel"), text(4, 8), text(12, 24)
    pad = torch.nn.functional.pad
    whole = {
        key: torch.cat([pad(short[key], (0, 16), value=-100 * (key == "labels")), long[key]])
        for key in long
    }
    expected = unsplit(model, own_loss, whole)
    report = Accumulator(model, memory_limit=tight_limit(model, long)).backward_all([short, long])
    assert report.grad_accum > 1
    assert_matches(report, model, expected, FLOAT32)


def mixtral(has_mask):
    experts = {"num_local_experts": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    balance = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    model, batch = build("MixtralForCausalLM", **experts, **balance).float(), text()
    return model, {key: rows for key, rows in batch.items() if has_mask or key != "attention_mask"}


def in_two(batch):
    return [{key: rows[cut] for key, rows in batch.items()} for cut in (slice(8), slice(8, None))]


@pytest.mark.parametrize("has_mask", [True, False])
@pytest.mark.parametrize("is_list", [False, True])
def test_a_balance_loss_is_that_of_the_whole_batch_without_running_whole(is_list, has_mask):
    model, batch = mixtral(has_mask)
    expected = unsplit(model, own_loss, batch)
    report = Accumulator(model, grad_accum=3).backward_all(in_two(batch) if is_list else [batch])
    assert_matches(report, model, expected, FLOAT32)
    assert not report.whole_loss


@pytest.mark.parametrize("has_mask", [True, False])
def test_evaluation_gives_the_balance_loss_of_all_batches_as_one(has_mask):
    model, batch = mixtral(has_mask)
    expected = own_loss(copy.deepcopy(model).eval(), batch).detach()
    report = Accumulator(model, grad_accum=Auto(max_microbatch_size=3)).evaluate(in_two(batch))
    assert relative_error(report.loss, expected) <= FLOAT32
    assert not report.whole_loss


def speech(**settings):
    convolutions = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (4, 3)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = build("Wav2Vec2ForCTC", layerdrop=0.0, **convolutions, **positions, **settings)
    mask = torch.arange(240) < torch.linspace(140, 240, 12)[:, None]
    sound = torch.randn(12, 240, dtype=torch.float64) * mask
    labels = text(length=8)["labels"]
    return model, {"input_values": sound, "attention_mask": mask.long(), "labels": labels}


@pytest.mark.parametrize(
    ("ctc", "reduction"), [("sum", None), ("sum", "sum"), ("mean", None), ("mean", "mean")]
)
def test_ctc_with_spec_augment_gives_the_unsplit_gradient(ctc, reduction, monkeypatch):
    """SpecAugment draws its masks with NumPy. Here each depends on its row alone, so that plain
    PyTorch gets the same ones."""
    module = transformers.models.wav2vec2.modeling_wav2vec2
    draw = module._compute_mask_indices

    def draw_by_row(shape, *, attention_mask, **settings):
        masks = []
        for row in attention_mask:
            np.random.seed(int(row.sum()))
            masks.append(draw((1, shape[1]), attention_mask=row[None], **settings))
        return np.concatenate(masks)

    monkeypatch.setattr(module, "_compute_mask_indices", draw_by_row)
    model, batch = speech(ctc_loss_reduction=ctc, mask_time_prob=0.3, mask_time_length=3)
    expected = unsplit(model, own_loss, batch)
    report = Accumulator(model, grad_accum=3, reduction=reduction).backward(batch)
    assert_matches(report, model, expected, FLOAT32)
    assert report.grad_accum == 3 and model.wav2vec2.masked_spec_embed.grad.any()


def test_spec_augment_raises_no_false_alarm():
    model, batch = speech(mask_time_prob=0.3, mask_time_length=3)
    report = Accumulator(model, grad_accum=3).backward(batch)
    assert report.grad_accum == 3 and report.loss.isfinite()


def start_with_blocks(monkeypatch):
    """Skips the level that has lazy rows alone, which would be enough here."""
    levels = Search.levels_above
    monkeypatch.setattr(Search, "levels_above", lambda self, level: levels(self, max(level, 1)))


@pytest.mark.parametrize(
    ("name", "samples", "way"),
    [
        *((name, 1, "in chunks") for name in ("gpt2", "llama", "masked", "seq2seq", "images")),
        *((name, 2, "recomput") for name in ("gpt2", "masked", "images")),
        *[("gpt2", 2, "in chunks"), ("llama", 1, "recomput")],
    ],
)
def test_a_sample_that_does_not_fit_is_exact(name, samples, way, caplog, monkeypatch):
    if way == "recomput":
        start_with_blocks(monkeypatch)
    kind, settings, _ = TASKS[name]
    model = build(kind, layers=4, **settings)
    batch = images(2) if name == "images" else {k: v[1:] for k, v in text(3, 64).items()}
    batch = {key: rows[-samples:] for key, rows in batch.items()}
    expected, caches = unsplit(model, own_loss, batch), getattr(model.config, "use_cache", None)
    limit = tight_limit(model, {key: rows[-1:] for key, rows in batch.items()}, share=0.85)
    with caplog.at_level(logging.INFO, "autoaccum"):
        report = Accumulator(model, memory_limit=limit).backward(batch)
    assert way in caplog.text
    assert_matches(report, model, expected, FLOAT32)
    assert getattr(model.config, "use_cache", None) == caches


def test_recomputation_replays_the_same_dropout(monkeypatch):
    start_with_blocks(monkeypatch)
    # Lazy rows would draw the masks of the other blocks chunk by chunk.
    monkeypatch.setattr(LazyRows, "_lazily", lambda *_: NotImplemented)
    model, batch = build("GPT2LMHeadModel", 0.3, layers=4), text(2, 64)
    batch = {key: rows[1:] for key, rows in batch.items()}
    with torch.random.fork_rng():
        expected = unsplit(model, own_loss, batch)
    limit = tight_limit(model, batch, share=0.7)
    report = Accumulator(model, grad_accum=NO_PROBE, memory_limit=limit).backward(batch)
    assert report.retries == 2  # One block is not enough.
    assert_matches(report, model, expected, FLOAT32)
