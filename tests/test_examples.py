"""Runs each example's training on a tiny model, and checks what its user needs from it."""

import copy
import importlib

import pytest
import torch

from tests.integrations.support import (
    FLOAT32,
    batches_of,
    build,
    own_loss,
    padded,
    text,
    tight_limit,
)
from tests.support import gradient, relative_error, unsplit, weights


def example(name, needs="transformers"):
    pytest.importorskip(needs)
    return importlib.import_module(f"examples.{name}")


def watch(module):
    """A list of the (samples, train mode) of each pass through `module` that had a backward."""
    passes = []

    def note(module, inputs, output):
        seen = len(inputs[0]), module.training
        if output.requires_grad:
            output.register_hook(lambda _: passes.append(seen))

    module.register_forward_hook(note)
    return passes


def test_flow_matching_keeps_its_batch_size_its_schedule_and_its_frozen_encoder():
    script = example("flow_matching", "sklearn")
    model, images = script.Flow(width=8), torch.randn(128 * 2 + 37, 1, 8, 8)
    limit = tight_limit(model, images[:128], script.flow_loss, share=0.3)
    encoder, passes = weights(model.encoder), watch(model.stem)
    reports, scheduler = script.train(model, images, limit, epochs=3)
    assert [report.samples for report in reports] == [128, 128, 37] * 3
    assert reports[0].grad_accum > 3
    assert min(samples for samples, _ in passes) > 1
    assert scheduler.last_epoch == 9
    assert torch.equal(weights(model.encoder), encoder)
    assert reports[-2].loss < reports[0].loss


def test_flow_matching_avoids_a_micro_batch_of_one_while_two_fit():
    script = example("flow_matching", "sklearn")
    model, images = script.Flow(width=2), torch.randn(11, 1, 48, 48)
    limit = tight_limit(model, images[:3], script.flow_loss, share=1.2)
    reports, _ = script.train(model, images, limit, epochs=1)
    assert reports[0].grad_accum in (4, 5)


def test_flow_matching_runs_whole_where_squeeze_would_fail_on_one_sample(caplog):
    script = example("flow_matching", "sklearn")
    model, images = script.Flow(width=2), torch.randn(4, 1, 48, 48)
    limit = tight_limit(model, images[:2], script.flow_loss, share=0.7)
    step = script.train(model, images, limit)[0][0]
    assert (step.grad_accum, step.whole_loss) == (4, True)
    assert "raises IndexError when it is checked" in caplog.text


def test_question_answering_logs_the_true_loss_ends_at_100_and_keeps_the_best(tmp_path, capsys):
    script = example("question_answering")
    model, tokens = build("BertForQuestionAnswering"), padded(8)
    starts, ends = torch.zeros(8, dtype=torch.long), torch.ones(8, dtype=torch.long)
    batch = tokens | {"start_positions": starts, "end_positions": ends}
    # Training moves away from these answers, so the first evaluation is the best.
    validation = tokens | {"start_positions": starts + 2, "end_positions": ends + 1}
    first_loss, _ = unsplit(model, own_loss, batch)
    limit, passes = tight_limit(model, batch, share=0.8), watch(model.qa_outputs)
    history = script.train(model.eval(), [batch] * 20, [validation], tmp_path, limit)
    assert all(step.grad_accum > 1 for step in history.steps)
    assert relative_error(history.steps[0].loss, first_loss) <= 1e-9
    assert list(history.evaluations) == list(range(2, 21, 2))
    assert all(training for _, training in passes)
    assert capsys.readouterr().out.splitlines()[-1].startswith("100%")
    assert gradient(model).norm() <= 1
    losses = [results["loss"] for results in history.evaluations.values()]
    assert own_loss(model, validation).item() == pytest.approx(min(losses), rel=1e-9)
    assert min(losses) < losses[-1]


def bert_to_bert():
    encoder = build("BertModel", layers=1)
    decoder = build("BertLMHeadModel", layers=1, is_decoder=True, add_cross_attention=True)
    model = pytest.importorskip("transformers").EncoderDecoderModel(None, encoder, decoder)
    model.config.decoder_start_token_id, model.config.pad_token_id = 1, 0
    return model


def test_a_step_over_the_whole_data_set_is_exact_in_memory_that_does_not_grow():
    script, model = example("whole_dataset_step"), bert_to_bert()
    data = text(44)
    batches = batches_of(data, 8)
    loss, grad = unsplit(model, script.summed_loss, data)
    limit, before = tight_limit(model, batches[-2], script.summed_loss, share=0.8), weights(model)
    (longer,) = script.train(copy.deepcopy(model), batches * 3, limit, steps=1).steps
    (step,) = script.train(model, batches, limit, steps=1).steps
    assert (step.samples, longer.samples) == (44, 132)
    assert step.grad_accum > 1
    assert relative_error(step.loss, loss) <= 1e-9
    assert relative_error(weights(model) - before, -1e-6 * grad) <= 1e-9
    assert longer.peak_memory <= 1.02 * step.peak_memory


def test_one_sample_is_neither_copied_nor_dropped(caplog):
    script, model = example("one_sample"), build("GPT2LMHeadModel", layers=4)
    sample = {key: rows[1:] for key, rows in text(2, 64).items()}
    loss, grad = unsplit(model, own_loss, sample)
    limit, before = tight_limit(model, sample, share=0.7), weights(model)
    passes = watch(model.transformer.wte)
    (step,) = script.train(model, sample, limit, steps=1).steps
    assert "in chunks" in caplog.text
    assert step.samples == 1
    assert passes == [(1, True)]
    assert relative_error(step.loss, loss) <= FLOAT32
    assert relative_error(weights(model) - before, -2e-3 * grad) <= FLOAT32


def test_contrastive_training_keeps_every_negative():
    script, model = example("contrastive"), build("BertModel")
    batch = {"queries": padded(16, 8), "passages": padded(16, 24)}
    loss, grad = unsplit(model, script.in_batch_negatives, batch)
    limit = tight_limit(model, batch, script.in_batch_negatives)
    (step,) = script.train(model, [batch], limit).steps
    assert step.grad_accum > 1
    assert relative_error(step.loss, loss) <= 1e-9
    assert relative_error(gradient(model), grad) <= 1e-9


def test_lora_trains_only_the_adapter_on_trimmed_rows():
    script = example("lora", "peft")
    model, batch = script.with_lora(build("GPT2LMHeadModel")), text(16, 60)
    frozen, passes = weights(model.get_input_embeddings()), watch(model.lm_head)
    history = script.train(model, [batch] * 4, tight_limit(model, batch, share=0.5))
    assert history.steps[-1].loss < history.steps[0].loss
    assert torch.equal(weights(model.get_input_embeddings()), frozen)
    assert len({samples for samples, _ in passes[-history.steps[-1].grad_accum :]}) > 1


def test_chat_trains_an_adapter_and_answers_in_order_under_a_limit(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    script = example("chat", "trl")
    from tests.integrations.trainers import llama, tokenizer

    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", 64)
    words, model = tokenizer(), llama()
    words.padding_side = "left"
    words.chat_template = "{% for message in messages %} {{ message.content }}{% endfor %}"
    orders = [
        {
            "prompt": [{"role": "user", "content": f"w{row + 2} w3" + " w4" * (row % 3)}],
            "completion": [{"role": "assistant", "content": "w5 w6 w7"}],
        }
        for row in range(16)
    ]
    frozen = weights(model.get_input_embeddings())
    model = script.train(model, words, orders, "300KiB", str(tmp_path))
    assert "micro-batches" in caplog.text
    assert torch.equal(weights(model.get_input_embeddings()), frozen)
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    expected = script.answers(model, words, orders, "1GiB")
    assert script.answers(model, words, orders, "150KiB") == expected
    assert "prediction split" in caplog.text
    assert len(set(expected)) > 1
