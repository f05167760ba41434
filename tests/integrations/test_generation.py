"""What a trainer runs outside its loss is split too, and gives what the unsplit call gives."""

import pytest
import torch

from autoaccum import BatchDoesNotFitError, memory_limit

pytest.importorskip("trl")

import transformers

from tests.integrations.loops import SETTINGS
from tests.integrations.support import build, samples_of, text
from tests.integrations.trainers import (
    combined,
    dpo,
    grpo,
    kto,
    llama,
)
from tests.support import NO_PROBE, cap

pytestmark = pytest.mark.usefixtures("small_head")

ENDS = list(range(1, 40, 4))  # So many that rows end at different times.


def generated(model):
    """A list of the shape of what each finished call of `model.generate` has given."""
    real, shapes = model.generate, []

    def generate(*args, **kwargs):
        tokens = real(*args, **kwargs)
        shapes.append(tuple(tokens.shape))
        return tokens

    model.generate = generate
    return shapes


def seq2seq(folder, model, options=None, other=transformers.Seq2SeqTrainer, **settings):
    settings |= {"per_device_eval_batch_size": 12, "predict_with_generate": True}
    args = transformers.Seq2SeqTrainingArguments(folder, **SETTINGS | settings)
    return combined(other, options)(model, args)


@pytest.mark.parametrize(("beams", "smoothing"), [(1, 0.0), (2, 0.2)], ids=["greedy", "beams"])
def test_predict_with_generate_gives_the_same_tokens_and_loss(beams, smoothing, tmp_path):
    model, samples = build("T5ForConditionalGeneration", layers=1).float(), samples_of(text(12))
    model.lm_head.weight = torch.nn.Parameter(torch.randn(40, 16))  # Tied, it would repeat itself.
    settings = {"max_length": 12, "num_beams": beams, "eos_token_id": ENDS}
    with memory_limit("1GiB", model) as memory:
        stock = seq2seq(tmp_path, model, label_smoothing_factor=smoothing)
        expected = stock.predict(samples, **settings)
    options, shapes = {"memory_limit": memory.peak // 3}, generated(model)
    trainer = seq2seq(tmp_path, model, options, label_smoothing_factor=smoothing)
    got = trainer.predict(samples, **settings)
    assert len(shapes) > 1
    torch.testing.assert_close(got[:2], expected[:2])
    assert got.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


class Generating(transformers.Trainer):
    def prediction_step(self, model, inputs, *_, **__):
        mask = inputs["attention_mask"].flip(1)
        tokens = model.generate(inputs["input_ids"].flip(1), attention_mask=mask, **self.settings)
        return None, tokens, None


def generating(folder, model, options=None, **settings):
    trainer = seq2seq(folder, model, options, Generating)
    trainer.settings = {"max_new_tokens": 10, "eos_token_id": ENDS} | settings
    return trainer


@pytest.mark.parametrize(
    "settings",
    [{}, {"pad_token_id": None}, {"num_beams": 2, "num_return_sequences": 2}],
    ids=["padding token", "none", "several for each prompt"],
)
def test_rows_that_end_early_are_padded_as_in_one_call(settings, tmp_path):
    model, samples = llama(), samples_of(text(12))
    with memory_limit("1GiB", model) as memory:
        expected = generating(tmp_path, model, **settings).predict(samples).predictions
    trainer = generating(tmp_path, model, {"memory_limit": memory.peak // 4}, **settings)
    shapes = generated(model)
    torch.testing.assert_close(trainer.predict(samples).predictions, expected)
    assert len({width for _, width in shapes}) > 1


def test_generation_learns_a_split_of_its_own(tmp_path, caplog):
    model, samples = llama(), samples_of(text(12)) * 3
    trainer, shapes = generating(tmp_path, model, {"grad_accum": 12}), generated(model)
    cap(model.lm_head, 6)
    trainer.predict(samples)
    assert [rows for rows, _ in shapes] == [6] * 6
    assert caplog.text.count("out of memory") == 1


def test_a_function_that_knows_rows_by_their_places_gets_all_of_them(tmp_path):
    model = llama()
    trainer = generating(tmp_path, model, {}, prefix_allowed_tokens_fn=lambda row, _: [row + 2])
    cap(model.lm_head, 6)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.predict(samples_of(text(12)))
    assert "generate" not in vars(model)


def test_grpo_generates_and_scores_in_less_memory_than_its_own_generation_takes(tmp_path):
    def rollouts(options=None):
        # With only the likeliest token to draw, the completions do not depend on the split.
        settings = {"top_k": 1, "num_iterations": 2, "max_completion_length": 6}
        trainer = grpo(tmp_path, options, 32, 8, **settings)
        trainer.beta, trainer.ref_model = 0.1, grpo(tmp_path).model
        shapes, real, seen = generated(trainer.model), trainer._generate_and_score_completions, {}

        def measuring(prompts):
            with memory_limit("1GiB", trainer.model) as memory:
                made = real(prompts)
            seen.update(made, peak=memory.peak)
            raise InterruptedError  # Other tests train on them.

        trainer._generate_and_score_completions = measuring
        with pytest.raises(InterruptedError):
            trainer.train()
        return seen.pop("peak"), shapes, seen

    peak, _, expected = rollouts()
    _, shapes, got = rollouts({"memory_limit": int(0.4 * peak)})
    assert len(shapes) > 1
    assert got.keys() >= {"completion_ids", "old_per_token_logps", "ref_per_token_logps"}
    torch.testing.assert_close(got, expected)


def test_a_model_generates_in_the_mode_that_it_was_in(tmp_path):
    trainer, modes = grpo(tmp_path, {}, 4, 1, max_completion_length=2), set()
    trainer.model.model.register_forward_hook(lambda module, *_: modes.add(module.training))
    trainer.train()
    assert modes == {True}


@pytest.mark.parametrize("make", [dpo, kto])
def test_precomputed_reference_log_probabilities_are_the_same(make, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("datasets.fingerprint._CACHING_ENABLED", False)

    def columns(trainer):
        data = trainer.train_dataset
        return {name: list(data[name]) for name in data.column_names if name.startswith("ref_")}

    settings = {"rows": 12, "precompute_ref_log_probs": True}
    expected = columns(make(tmp_path, **settings))
    got = columns(make(tmp_path, {"memory_limit": "200KiB", "grad_accum": NO_PROBE}, **settings))
    assert "out of memory" in caplog.text
    assert len(expected) == 2
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5)


def test_where_nothing_fits_the_error_advises_only_what_this_trainer_takes(tmp_path):
    options = {"memory_limit": "30KiB"}
    for run in (
        lambda: generating(tmp_path, llama(), options).predict(samples_of(text(4))),
        lambda: dpo(tmp_path, options, rows=5, precompute_ref_log_probs=True),
        lambda: dpo(tmp_path, options, rows=4).train(),
    ):
        with pytest.raises(BatchDoesNotFitError, match="`bf16=True`") as caught:
            run()
        assert "precision=" not in str(caught.value)
