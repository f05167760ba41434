import copy
from collections import UserList, deque
from functools import partial

import pytest
import torch

from autoaccum import Auto, SplitWarning, TwoStage, memory_limit
from tests.integrations.loops import logged_losses, training_arguments
from tests.integrations.support import (
    FLOAT32,
    RETRIED,
    batches_of,
    build,
    own_loss,
    samples_of,
    spy_on_sizes,
    text,
    tight_limit,
    trained,
)
from tests.support import NO_PROBE, cap, relative_error, weights

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
AutoAccumTrainer = pytest.importorskip("autoaccum.integrations.transformers").AutoAccumTrainer


def limited(model, args, data, kind=AutoAccumTrainer, share=0.6, grad_accum="auto", **keywords):
    batch = batches_of(data, args.per_device_train_batch_size)[0]
    options = {"memory_limit": tight_limit(model, batch, share=share), "grad_accum": grad_accum}
    return kind(model, args, train_dataset=samples_of(data), accumulator_kwargs=options, **keywords)


def check(trainer, expected, tolerance):
    before, sizes = weights(trainer.model), spy_on_sizes(trainer.model)
    logged = logged_losses(trainer)
    assert max(sizes) < trainer.args.per_device_train_batch_size
    assert relative_error(weights(trainer.model) - before, expected[0]) <= tolerance
    assert logged == pytest.approx(expected[1], rel=max(tolerance, 1e-6))  # It logs in float32.


@pytest.mark.parametrize("joined", [1, 2])
@pytest.mark.parametrize(
    ("name", "tolerance"), [("LlamaForCausalLM", FLOAT32), ("BertForMaskedLM", 1e-9)]
)
def test_the_trainer_gets_the_unsplit_update_and_loss(name, tolerance, joined, tmp_path):
    model, data = build(name), text(28)
    expected = trained(model, batches_of(data, 12 * joined), clip=0.5)
    args = training_arguments(tmp_path, 12, gradient_accumulation_steps=joined, max_grad_norm=0.5)
    across_ranks = args.average_tokens_across_devices
    check(limited(model, args, data, grad_accum=RETRIED), expected, tolerance)
    assert args.average_tokens_across_devices == across_ranks


@pytest.mark.gpu
def test_the_trainer_gets_the_unsplit_update_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    model, data = build("LlamaForCausalLM"), text(24)
    update, losses = trained(model, [data])
    before, options = weights(model), {"grad_accum": Auto(max_microbatch_size=5)}
    args = training_arguments(tmp_path, 12, gradient_accumulation_steps=2, use_cpu=False)
    trainer = AutoAccumTrainer(
        model, args, train_dataset=samples_of(data), accumulator_kwargs=options
    )
    assert logged_losses(trainer) == pytest.approx(losses, rel=FLOAT32)
    assert weights(model).is_cuda
    assert relative_error(weights(model).cpu() - before, update) <= FLOAT32


def test_joined_batches_are_exact_for_a_model_that_ignores_the_token_count(tmp_path):
    class Custom(torch.nn.Embedding):
        def forward(self, input_ids, labels):
            logits = super().forward(input_ids).transpose(1, 2)
            return {"loss": torch.nn.functional.cross_entropy(logits, labels)}

    model, data = Custom(40, 40).double(), text(24)
    del data["attention_mask"]
    update, _ = trained(model, [data], lambda model, batch: model(**batch)["loss"])
    before = weights(model)
    args = training_arguments(tmp_path, 12, gradient_accumulation_steps=2)
    options = {"grad_accum": 3}
    AutoAccumTrainer(
        model, args, train_dataset=samples_of(data), accumulator_kwargs=options
    ).train()
    assert relative_error(weights(model) - before, update) <= 1e-9


def per_token(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


@pytest.mark.parametrize(
    ("settings", "keywords"),
    [({}, {}), ({"label_smoothing_factor": 0.2}, {}), ({}, {"compute_loss_func": per_token})],
    ids=["num_items_in_batch", "label_smoothing_factor", "compute_loss_func"],
)
def test_the_trainers_losses_match_its_own_unsplit_run(settings, keywords, tmp_path):
    model, data = build("GPT2LMHeadModel"), text(24)
    data["labels"][:6] = -100
    args = training_arguments(tmp_path, 12, **settings)
    stock = transformers.Trainer(
        copy.deepcopy(model), args, train_dataset=samples_of(data), **keywords
    )
    losses = logged_losses(stock)
    expected = weights(stock.model) - weights(model), losses
    check(limited(model, args, data, **keywords), expected, FLOAT32)


def test_it_combines_with_another_trainer_and_its_compute_loss(tmp_path):
    class Doubled(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    class Both(AutoAccumTrainer, Doubled):
        pass

    model, data = build("LlamaForCausalLM"), text()
    expected = trained(model, [data], lambda model, batch: 2 * own_loss(model, batch))
    check(limited(model, training_arguments(tmp_path, 12), data, Both), expected, FLOAT32)


def run_as(other, tmp_path, options=None, joined=1):
    """Two steps of twelve samples, as `other` takes them or, given options, split."""

    class Mine(AutoAccumTrainer, other):
        pass

    torch.manual_seed(0)
    model, samples = build("LlamaForCausalLM"), samples_of(text(24))
    before = weights(model)
    args = training_arguments(tmp_path, 12 // joined, gradient_accumulation_steps=joined)
    kind = other if options is None else partial(Mine, accumulator_kwargs=options)
    trainer = kind(model, args, train_dataset=samples)
    return trainer, logged_losses(trainer), weights(model) - before


def assert_runs_alike(other, tmp_path, options, joined=1):
    stock, split = run_as(other, tmp_path), run_as(other, tmp_path, options, joined)
    assert split[1] == pytest.approx(stock[1], rel=FLOAT32)
    assert relative_error(split[2], stock[2]) <= FLOAT32
    return split[0], stock[0]


def test_the_other_trainers_hooks_run_as_often_as_without_a_split(tmp_path):
    calls = []

    class Counting(transformers.Trainer):
        def get_batch_samples(self, *args):
            calls.append("get_batch_samples")
            return super().get_batch_samples(*args)

        def _prepare_inputs(self, inputs):
            calls.append("_prepare_inputs")
            return super()._prepare_inputs(inputs)

        def training_step(self, *args):
            calls.append("training_step")
            return super().training_step(*args)

    assert_runs_alike(Counting, tmp_path, {"grad_accum": 3})
    assert calls == ["get_batch_samples", "training_step", "_prepare_inputs"] * 4


@pytest.mark.parametrize("joined", [1, 2])
def test_a_steady_step_calls_the_loss_once_for_each_micro_batch(joined, tmp_path):
    calls = UserList()

    class Counting(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            calls.append(self.state.global_step)
            return super().compute_loss(*args, **kwargs)

    assert_runs_alike(Counting, tmp_path, {"grad_accum": 3}, joined)
    assert calls.count(1) == 1 + 3 * joined  # The first is that of the unsplit run.


def test_the_trainer_is_exact_where_only_one_sample_fits(tmp_path):
    model, data = build("LlamaForCausalLM"), text()
    expected = trained(model, [data])
    cap(model.lm_head, 1)
    args, options = training_arguments(tmp_path, 12), {"grad_accum": NO_PROBE}
    trainer = AutoAccumTrainer(
        model, args, train_dataset=samples_of(data), accumulator_kwargs=options
    )
    check(trainer, expected, FLOAT32)


def test_what_compute_loss_notes_on_the_trainer_counts_once(tmp_path):
    class Noting(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.tokens, self.notes = 0, {"steps": torch.tensor(0), "mean": [], "firsts": []}

        def compute_loss(self, model, inputs, **kwargs):
            self.tokens += int(inputs["attention_mask"].sum())
            self.notes["steps"] += 1
            firsts = inputs["input_ids"][:, 0].double()
            self.notes["mean"].append(firsts.mean().item())
            self.notes["firsts"].append(self.accelerator.gather(firsts).max().item())
            return super().compute_loss(model, inputs, **kwargs)

    options = {"grad_accum": Auto(probe=False, max_microbatch_size=5), "memory_limit": "600KiB"}
    split, stock = assert_runs_alike(Noting, tmp_path, options)
    assert split.tokens == stock.tokens
    torch.testing.assert_close(split.notes, stock.notes)


@pytest.mark.parametrize(("grad_accum", "joined"), [(1, 1), (5, 1), (RETRIED, 2)])
def test_what_compute_loss_logs_is_logged_once_a_step(grad_accum, joined, tmp_path):
    class Logging(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            loss, mask = super().compute_loss(model, inputs, **kwargs), inputs["attention_mask"]
            self.log({"own loss": loss.item(), "filled": mask.double().mean().item()})
            longest = self.accelerator.gather(mask.sum(1)).max().item()
            self.log({"tokens": int(mask.sum()), "longest": longest, "of": self.state.global_step})
            return loss

    options = {"grad_accum": grad_accum, "memory_limit": "600KiB" if joined > 1 else None}
    trainers = assert_runs_alike(Logging, tmp_path, options, joined)
    got, expected = (trainer.state.log_history[:-1] for trainer in trainers)
    assert got == [pytest.approx(entry, rel=FLOAT32) for entry in expected]


def test_a_loss_that_cannot_run_once_more_for_its_logs_still_trains(tmp_path):
    class Demanding(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            self.log({"tokens": int(inputs["attention_mask"].sum())})
            loss = super().compute_loss(model, inputs, **kwargs)
            if not any(module.training for module in model.children()):
                raise RuntimeError("This is a training loss.")
            return loss

    with pytest.warns(UserWarning, match="only merged"):
        split, stock = assert_runs_alike(Demanding, tmp_path, {"grad_accum": 3})
    got, expected = ([log.get("tokens") for log in t.state.log_history] for t in (split, stock))
    assert got == expected


def test_a_subclass_changes_its_own_state_once_a_step(tmp_path):
    class Annealing(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.weight, self.best, self.earlier = 1.0, torch.inf, torch.zeros(1)

        def compute_loss(self, model, inputs, **kwargs):
            loss = super().compute_loss(model, inputs, **kwargs)
            self.weight *= 0.9
            self.best = min(self.best, loss.item())
            self.earlier = torch.cat([self.earlier, loss.detach().float()[None]])
            self.log({"weight": self.weight})
            return loss * self.weight

    split, stock = assert_runs_alike(Annealing, tmp_path, {"grad_accum": 3})
    torch.testing.assert_close(*([t.weight, t.best, t.earlier] for t in (split, stock)))


def test_a_loss_function_changes_its_closure_once_a_step(tmp_path):
    def run(kind):
        def loss(outputs, labels, num_items_in_batch):
            recent.append(len(labels))
            return per_token(outputs, labels, num_items_in_batch) / len(recent)

        torch.manual_seed(0)
        recent, model, samples = deque(), build("GPT2LMHeadModel"), samples_of(text(24))
        args = training_arguments(tmp_path, 12)
        return logged_losses(
            kind(model, args, train_dataset=samples, compute_loss_func=loss)
        ), recent

    losses, recent = run(partial(AutoAccumTrainer, accumulator_kwargs={"grad_accum": 3}))
    assert losses == pytest.approx(run(transformers.Trainer)[0], rel=FLOAT32)
    assert list(recent) == [12, 12]


def test_a_list_of_outputs_on_the_trainer_stays_in_one_pass(tmp_path):
    sizes = UserList()

    class Keeping(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.kept = []

        def compute_loss(self, model, inputs, **kwargs):
            sizes.append(len(inputs["input_ids"]))
            self.kept.append(inputs["input_ids"])
            return super().compute_loss(model, inputs, **kwargs)

    split, stock = assert_runs_alike(Keeping, tmp_path, {"grad_accum": 3})
    torch.testing.assert_close(split.kept, stock.kept)
    assert sizes[-3:] == [4, 4, 4]


def test_a_count_of_the_other_trainers_own_is_kept(tmp_path):
    class PerRow(transformers.Trainer):
        def get_batch_samples(self, *args):
            batches, _ = super().get_batch_samples(*args)
            return batches, sum(len(batch["labels"]) for batch in batches)

    assert_runs_alike(PerRow, tmp_path, {"grad_accum": 5})


def stepping(factor, forward=lambda self, *args: self.compute_loss(*args)):
    class Stepping(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch):
            loss = factor * forward(self, model, inputs) / self.args.gradient_accumulation_steps
            self.accelerator.backward(loss)
            return loss.detach()

    return Stepping


def test_a_training_step_with_its_own_backward_is_split(tmp_path):
    assert_runs_alike(stepping(1), tmp_path, {"grad_accum": 2}, joined=2)


def test_a_training_step_that_scales_the_loss_is_refused_before_an_update(tmp_path):
    with pytest.raises(ValueError, match="scales the loss by 2"):
        run_as(stepping(2), tmp_path, {})


def test_a_training_step_without_compute_loss_runs_whole_and_warns(tmp_path):
    with pytest.warns(SplitWarning, match="not split"):
        assert_runs_alike(stepping(1, lambda _, *args: own_loss(*args)), tmp_path, {})


def test_two_stage_takes_the_place_of_the_training_loss(tmp_path):
    def encode(model, batch):
        return model(batch["input_ids"]).logits[:, :2]

    def contrast(model, encoded):
        scores = encoded[:, 0] @ encoded[:, 1].T
        return torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)))

    class Contrastive(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return contrast(model, encode(model, inputs))

    options = {"compute_loss": TwoStage(encode, contrast), "grad_accum": 3}
    assert_runs_alike(Contrastive, tmp_path, options)


@pytest.mark.parametrize("has_labels", [True, False])
def test_evaluation_and_prediction_are_split(has_labels, tmp_path):
    model, data = build("LlamaForCausalLM"), text(20)
    samples = samples_of({k: v for k, v in data.items() if has_labels or k != "labels"})
    args = training_arguments(tmp_path, 12, per_device_eval_batch_size=12)
    stock = transformers.Trainer(model, args, eval_dataset=samples)
    with memory_limit("1GiB", model) as memory:
        metrics = stock.evaluate()
    expected, sizes = stock.predict(samples), []
    model.register_forward_hook(lambda *call: sizes.append(len(call[2].logits.unbind())))
    options = {"memory_limit": memory.peak // 2}
    trainer = AutoAccumTrainer(model, args, eval_dataset=samples, accumulator_kwargs=options)
    assert trainer.evaluate().get("eval_loss") == pytest.approx(metrics.get("eval_loss"))
    torch.testing.assert_close(trainer.predict(samples)[:2], expected[:2])
    assert max(sizes) < 12


def test_the_predictions_for_a_single_row_keep_its_padding(tmp_path):
    model, samples = build("BertForMaskedLM"), samples_of(text(3))
    args = training_arguments(tmp_path, 1, per_device_eval_batch_size=1)
    expected = transformers.Trainer(model, args).predict(samples)
    torch.testing.assert_close(AutoAccumTrainer(model, args).predict(samples)[:2], expected[:2])


@pytest.mark.usefixtures("small_overhead")
def test_padding_is_trimmed_under_the_trainer(tmp_path):
    model, data, widths = build("LlamaForCausalLM"), text(), set()
    expected = trained(model, [data])
    sixes = Auto(max_microbatch_size=6)
    trainer = limited(model, training_arguments(tmp_path, 12), data, share=2, grad_accum=sixes)
    model.lm_head.register_forward_hook(lambda *call: widths.add(call[2].shape[:2]))
    trainer.train()
    assert any(rows > 4 and width < 24 for rows, width in widths)  # No check has so many rows.
    assert trainer.state.log_history[0]["loss"] == pytest.approx(expected[1][0], rel=FLOAT32)


def test_a_split_evaluation_may_export_its_tensors(tmp_path):
    class Exporting(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            loss, outputs = super().compute_loss(*args, **kwargs)
            outputs.logits.numpy()  # Only without gradients.
            return loss, outputs

    class Mine(AutoAccumTrainer, Exporting):
        pass

    model, data = build("LlamaForCausalLM"), text(8)
    options = {"grad_accum": Auto(max_microbatch_size=3)}
    trainer = Mine(model, training_arguments(tmp_path, 8), accumulator_kwargs=options)
    metrics = trainer.evaluate(samples_of(data))
    assert metrics["eval_loss"] == pytest.approx(own_loss(model, data).item(), rel=FLOAT32)


def test_the_trainers_bf16_applies_to_every_micro_batch(tmp_path):
    model, data = build("LlamaForCausalLM").float(), text()
    expected = trained(model, [data], autocast=torch.bfloat16)
    args = training_arguments(tmp_path, 12, bf16=True)
    check(limited(model, args, data, share=0.4), expected, 2e-2)


def test_the_trainers_scaler_is_applied_once(tmp_path):
    model, data = build("LlamaForCausalLM").float(), text()
    expected = trained(model, [data], clip=100.0, autocast=torch.float16)
    args = training_arguments(tmp_path, 12, fp16=True, max_grad_norm=100.0)
    trainer = limited(model, args, data, share=0.4, grad_accum=RETRIED)
    # Accelerate turns fp16 on for accelerators only.
    trainer.accelerator.native_amp = True
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    check(trainer, expected, 5e-3)


def test_a_resumed_run_ends_like_an_unbroken_one(tmp_path):
    model, data = build("LlamaForCausalLM"), text(32)
    settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
    args = training_arguments(tmp_path, 8, **settings)
    unbroken, resumed = (limited(copy.deepcopy(model), args, data) for _ in range(2))
    unbroken.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    updates = (weights(trainer.model) - weights(model) for trainer in (resumed, unbroken))
    assert relative_error(*updates) <= FLOAT32


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"optim": "lomo"}, "during backward"),
        ({"optim": "galore_adamw_layerwise"}, "during backward"),
    ],
)
def test_unsafe_settings_are_refused_by_name(settings, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        AutoAccumTrainer(build("LlamaForCausalLM"), training_arguments(tmp_path, 4, **settings))


def test_data_parallel_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    with pytest.raises(ValueError, match="torchrun"):
        AutoAccumTrainer(build("LlamaForCausalLM"), training_arguments(tmp_path, 4))


@pytest.mark.parametrize("name", ["DeepSpeed", "MEGATRON_LM"])
def test_a_backend_with_its_own_backward_is_refused(name, tmp_path, monkeypatch):
    backend = accelerate.DistributedType[name.upper()]
    monkeypatch.setattr(accelerate.Accelerator, "distributed_type", backend)
    with pytest.raises(ValueError, match=name):
        AutoAccumTrainer(build("LlamaForCausalLM"), training_arguments(tmp_path, 4))


def test_a_keyword_that_the_trainer_owns_says_where_to_set_it():
    with pytest.raises(ValueError, match="TrainingArguments"):
        AutoAccumTrainer(accumulator_kwargs={"precision": "bf16"})
