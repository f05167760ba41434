"""`class Mine(AutoAccumTrainer, Other)` against `Other`, under a limit that `Other` exceeds."""

from collections import UserList

import pytest
import torch

from autoaccum import BatchDoesNotFitError, memory_limit
from tests.support import NO_PROBE

pytest.importorskip("trl")

from tests.integrations.trainers import (
    assert_matches_its_own_run,
    assert_same,
    dpo,
    embedder,
    grpo,
    kto,
    measured,
    outcome,
    reward,
    sft,
)


@pytest.mark.parametrize("make", [sft, dpo, reward, grpo, embedder])
def test_a_trainer_gets_its_own_update_and_logs(make, tmp_path):
    assert_matches_its_own_run(make, tmp_path)


@pytest.mark.parametrize("joined", [1, 2])
@pytest.mark.parametrize(("make", "rows"), [(sft, 36), (dpo, 36), (reward, 36), (grpo, 9)])
def test_a_steady_step_takes_one_pass_and_one_call_for_its_logs(
    make, rows, joined, tmp_path, monkeypatch
):
    # TRL's fused head then loops over its tokens, as it does for a real batch.
    monkeypatch.setattr("trl.kernels.chunked_logprob.TOKEN_CHUNK_SIZE", 100)
    trainer = make(
        tmp_path, {"grad_accum": 2}, 12 // joined, rows, gradient_accumulation_steps=joined
    )
    real, calls = trainer.compute_loss, UserList()

    def counting(*args, **kwargs):
        calls.append(trainer.state.global_step)
        return real(*args, **kwargs)

    trainer.compute_loss = counting
    trainer.train()
    assert calls.count(2) == 2 * joined + 1


@pytest.mark.parametrize(
    ("make", "settings"), [(embedder, {}), (dpo, {"loss_type": ["aot"]})], ids=["negatives", "aot"]
)
def test_a_loss_that_couples_samples_sees_all_accumulated_batches(make, settings, tmp_path):
    expected = outcome(make(tmp_path, **settings))
    settings = settings | {"gradient_accumulation_steps": 2, "per_device_eval_batch_size": 12}
    assert_same(outcome(make(tmp_path, {"grad_accum": 2}, 6, **settings)), expected)


def test_dpo_may_add_a_loss_over_tokens_to_its_loss_over_pairs(tmp_path):
    settings = {"loss_type": ["sigmoid", "sft"], "rows": 12}
    expected, peak = measured(dpo(tmp_path, **settings))
    assert_same(outcome(dpo(tmp_path, {"grad_accum": 3}, **settings)), expected)
    # TRL's fused head multiplies into one buffer, which is most of this peak and cannot be cut.
    with pytest.raises(BatchDoesNotFitError, match="`mm` needs all"):
        dpo(tmp_path, {"memory_limit": peak // 2}, **settings).train()


def test_each_generation_in_a_step_is_divided_by_its_own_tokens(tmp_path):
    settings = {"steps_per_generation": 1, "gradient_accumulation_steps": 2}
    expected = outcome(grpo(tmp_path, None, 8, 4, **settings))
    got = outcome(grpo(tmp_path, {"grad_accum": 2}, 8, 4, **settings))
    assert_same((got[0], []), (expected[0], []))


@pytest.mark.parametrize(
    ("make", "settings"),
    [(dpo, {"rows": 12}), (grpo, {"rows": 3}), (grpo, {"rows": 3, "loss_type": "grpo"})],
    ids=["dpo", "divided by all tokens", "divided by the batches"],
)
def test_accumulated_and_retried_batches_count_once_and_as_one(make, settings, tmp_path):
    expected, peak = measured(make(tmp_path, **settings))
    options = {"memory_limit": int(0.35 * peak), "grad_accum": NO_PROBE}
    settings = settings | {"gradient_accumulation_steps": 2, "per_device_eval_batch_size": 12}
    assert_same(outcome(make(tmp_path, options, 6, **settings)), expected)


def test_means_over_pairs_are_logged_exactly_for_unequal_parts(tmp_path):
    expected = outcome(reward(tmp_path, batch_size=7, rows=7))
    assert_same(outcome(reward(tmp_path, {"grad_accum": 3}, 7, 7)), expected)


def test_pairs_stay_together_in_bf16(tmp_path):
    expected = outcome(reward(tmp_path, rows=12, bf16=True))
    got = outcome(reward(tmp_path, {"grad_accum": 2}, rows=12, bf16=True))
    assert_same((got[0], []), (expected[0], []), 2e-2)


@pytest.mark.parametrize(
    "settings",
    [{"packing": True, "max_length": 48, "batch_size": 4, "rows": 8}, {"padding_free": True}],
    ids=["rows", "one row"],
)
def test_packed_documents_are_cut(settings, tmp_path):
    assert_matches_its_own_run(sft, tmp_path, 0.6, **{"max_length": None, "rows": 12} | settings)


def test_packed_rows_get_the_boundaries_that_the_collator_would_give_them(tmp_path):
    trainer = sft(tmp_path, {"grad_accum": 2}, 4, 8, packing=True, max_length=48)
    seen = []
    trainer.model.register_forward_pre_hook(lambda *call: seen.append(call[2]), with_kwargs=True)
    trainer.train()
    assert {len(inputs["input_ids"]) for inputs in seen} >= {2}
    for inputs in seen:
        lengths = inputs["cu_seq_lens_q"].diff()
        assert torch.equal(
            torch.cat([*map(torch.arange, lengths)]), inputs["position_ids"].flatten()
        )
        assert torch.equal(inputs["seq_idx"].flatten().bincount(), lengths)
        assert inputs["max_length_k"] == lengths.max()


def test_grpo_generates_once_for_as_many_steps_as_it_was_told(tmp_path):
    settings = {"num_iterations": 2, "rows": 3}
    expected, peak = measured(grpo(tmp_path, **settings))
    trainer = grpo(tmp_path, {"memory_limit": peak // 2, "grad_accum": NO_PROBE}, **settings)
    generate, steps = trainer.model.generate, []

    def counting(*args, **kwargs):
        steps.append(trainer.state.global_step)
        return generate(*args, **kwargs)

    trainer.model.generate = counting
    assert_same(outcome(trainer), expected)
    assert steps == [0, 2]  # The second is the evaluation's.


def test_a_coefficient_that_the_loss_adapts_moves_once_a_step(tmp_path):
    settings = {"entropy_coef": 0.1, "use_adaptive_entropy": True, "loss_type": "grpo"}
    expected = outcome(grpo(tmp_path, entropy_target=5.0, **settings))
    assert_same(
        outcome(grpo(tmp_path, {"grad_accum": 3}, entropy_target=5.0, **settings)), expected
    )


def test_a_loss_that_uses_what_it_gathers_runs_whole(tmp_path):
    assert_same(outcome(kto(tmp_path, {"grad_accum": 3})), outcome(kto(tmp_path)))


@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
@pytest.mark.parametrize(
    ("make", "settings"),
    [(reward, {}), (dpo, {}), (sft, {}), (sft, {"padding_free": True, "max_length": None})],
    ids=["reward", "dpo", "sft", "padding-free"],
)
def test_predictions_come_in_the_trainers_own_order(make, settings, tmp_path):
    stock = make(tmp_path, rows=12, **settings)
    with memory_limit("4GiB", stock.model) as memory:
        expected = stock.predict(stock.eval_dataset)
    trainer = make(tmp_path, {"memory_limit": int(0.6 * memory.peak)}, rows=12, **settings)
    got = trainer.predict(trainer.eval_dataset)
    torch.testing.assert_close(got[:2], expected[:2], rtol=1e-4, atol=1e-5)
    assert got.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


@pytest.mark.gpu
def test_a_trainer_gets_its_own_update_logs_and_predictions_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    stock, split = (reward(tmp_path, own, use_cpu=False) for own in (None, {"grad_accum": 5}))
    assert_same(outcome(split), outcome(stock))
    got, expected = (trainer.predict(stock.eval_dataset).predictions for trainer in (split, stock))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)
