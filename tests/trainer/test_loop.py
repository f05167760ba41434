import copy
import itertools
import weakref
from collections.abc import Iterator
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from autoaccum import Accumulator, BatchDoesNotFitError, Callback, EarlyStopping
from tests.support import (
    Toy,
    cap,
    classification,
    cross_entropy,
    fail_in,
    mlp,
    numbers,
    relative_error,
    toy_loss,
    weights,
)
from tests.trainer.runs import Stream, batches_of, joined, losses_of, plain_loop, trainer_of


def assert_trains_like(expected, trainer):
    model, losses = expected
    assert losses_of(trainer.fit()) == pytest.approx(losses, rel=1e-9)
    assert relative_error(weights(trainer.model), weights(model)) < 1e-9


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize(("duration", "steps"), [(2, 6), ("1ep", 3), ("2ba", 2), ("7ba", 7)])
def test_a_split_run_is_the_plain_loop(kind, duration, steps):
    model, data = mlp(), batches_of(9, 9, 4)
    expected = plain_loop(model, itertools.islice(itertools.cycle(data), steps))
    cap(model[0], 3, "backward")
    assert_trains_like(expected, trainer_of(model, kind(data), max_duration=duration))


def test_a_fraction_of_an_epoch_rounds_up():
    trainer = trainer_of(mlp(), batches_of(2, 2, 2), max_duration="1.5ep")
    trainer.fit()
    assert (trainer.step, trainer.epoch) == (5, 1)


def test_an_endless_generator_is_read_no_further_than_needed():
    batch, counter = classification(4), itertools.count()
    trainer_of(mlp(), (batch for _ in counter), max_duration="5ba").fit()
    assert next(counter) == 5


@pytest.mark.parametrize("claim", [2, 5])
@pytest.mark.parametrize(("duration", "steps"), [("2ep", 6), ("2ba", 2), ("5ba", 5)])
def test_a_wrong_length_does_not_change_the_duration(claim, duration, steps):
    class Mistaken(Stream):
        def __len__(self):
            return claim

    history = trainer_of(mlp(), Mistaken(batches_of(2, 2, 2)), max_duration=duration).fit()
    assert len(history.steps) == steps


def test_shuffling_and_dropout_draw_what_the_plain_loop_draws_even_with_evaluation():
    model = mlp(between=[nn.Dropout()])
    loader = DataLoader(TensorDataset(*classification(20)), 8, shuffle=True)
    torch.manual_seed(1)
    expected = plain_loop(model, itertools.chain(loader, loader))
    torch.manual_seed(1)
    options = {"max_duration": 2, "eval_dataloader": loader, "eval_interval": "1ba"}
    assert_trains_like(expected, trainer_of(model, loader, grad_accum="auto", **options))


@pytest.mark.parametrize("grad_accum", ["auto", None])
def test_a_real_memory_limit_forces_a_split_and_not_another_update(grad_accum):
    model, data = mlp(hidden=64), batches_of(512, 512)
    options = {"grad_accum": grad_accum} if grad_accum else {}
    trainer = trainer_of(model, data, memory_limit="200KiB", **options)
    assert_trains_like(plain_loop(model, data), trainer)
    assert all(s.grad_accum > 1 and s.peak_memory <= 200 * 1024 for s in trainer.history.steps)


def test_a_data_set_of_one_sample_trains():
    model, data = mlp(), batches_of(1)
    trainer = trainer_of(model, data, grad_accum=8, max_duration=2)
    assert_trains_like(plain_loop(model, data * 2), trainer)
    assert [step.samples for step in trainer.history.steps] == [1, 1]


def test_a_batch_that_never_fits_leaves_the_weights():
    model = Toy(cap=0)
    with pytest.raises(BatchDoesNotFitError):
        trainer_of(model, [numbers(1, 4)], compute_loss=toy_loss).fit()
    assert model.w == 1


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize("per_step", [2, 3, 9, "all"])
def test_several_batches_make_one_exact_step_with_a_short_last_group(kind, per_step):
    model, data = mlp(), batches_of(4, 3, 4, 2, 9)
    data[1][1][:2] = -100
    size = 5 if per_step == "all" else per_step
    groups = [joined(data[start : start + size]) for start in range(0, 5, size)]
    expected = plain_loop(model, groups * 2)
    cap(model[0], 4, "backward")  # Only the last batch is too large.
    trainer = trainer_of(model, kind(data), batches_per_step=per_step, max_duration=2)
    assert_trains_like(expected, trainer)
    assert any(step.retries for step in trainer.history.steps[: len(groups)])


def test_a_step_over_all_batches_holds_only_a_few_at_a_time():
    alive, counts = weakref.WeakSet(), []

    def batches():
        for _ in range(30):
            batch = classification(4)
            alive.add(batch[0])
            counts.append(len(alive))
            yield batch

    assert trainer_of(mlp(), batches(), batches_per_step="all").fit().steps[0].samples == 120
    assert max(counts) <= 4


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        return Holder(self.tensor.to(device))


@pytest.mark.parametrize("kind", ["tensors", "arrays", "an object"])
@pytest.mark.parametrize("per_step", [2, 3, "all"])
def test_a_loader_may_refill_the_same_memory_for_its_next_batch(kind, per_step):
    model, data = mlp(), batches_of(4, 4, 4, 4, 4)
    inputs, targets = classification(4)
    batch, unpack = {
        "tensors": ((inputs, targets), lambda batch: batch),
        "arrays": ((inputs.numpy(), targets.numpy()), lambda batch: map(torch.as_tensor, batch)),
        "an object": ((Holder(inputs), targets), lambda batch: (batch[0].tensor, batch[1])),
    }[kind]

    def refilling():
        for source in data:
            inputs.copy_(source[0])
            targets.copy_(source[1])
            yield batch

    size = 5 if per_step == "all" else per_step
    expected = plain_loop(model, [joined(data[i : i + size]) for i in range(0, 5, size)])
    options = {"compute_loss": lambda model, batch: cross_entropy(model, tuple(unpack(batch)))}
    if kind == "an object":
        options["split_batch"] = lambda batch: (
            len(batch[1]),
            lambda rows: (Holder(batch[0].tensor[rows]), batch[1][rows]),
        )
    trainer = trainer_of(model, refilling(), batches_per_step=per_step, **options)
    assert_trains_like(expected, trainer)


@pytest.mark.parametrize(("per_step", "sizes"), [(1, [1, 1, 1]), (2, [2, 1]), ("all", [None])])
def test_a_number_of_batches_is_handed_over_as_a_list_and_all_as_a_stream(per_step, sizes):
    trainer = trainer_of(mlp(), Stream(batches_of(2, 2, 2)), batches_per_step=per_step)
    real = Accumulator.backward_all
    with mock.patch.object(Accumulator, "backward_all", autospec=True, side_effect=real) as spy:
        trainer.fit()
    given = [call.args[1] for call in spy.call_args_list]
    assert [None if isinstance(step, Iterator) else len(step) for step in given] == sizes
    assert all(isinstance(step, list | Iterator) for step in given)


class Diary(Callback):
    def __init__(self):
        self.entries = []

    def on_fit_start(self, trainer):
        self.entries.append("start")

    def on_step(self, trainer, report):
        self.entries.append(trainer.step)

    def on_evaluation(self, trainer, results):
        self.entries.append("evaluation")

    def on_epoch_end(self, trainer):
        self.entries.append(f"epoch {trainer.epoch}")

    def on_fit_end(self, trainer):
        self.entries.append("end")


def test_callbacks_see_each_finished_step_once_and_in_order():
    model, data, diary, reports = mlp(), batches_of(8, 8), Diary(), []
    cap(model[0], 2)
    options = {"eval_dataloader": data, "max_duration": "3ba", "callbacks": [diary, reports.append]}
    history = trainer_of(model, data, **options).fit()
    assert diary.entries == ["start", 1, 2, "evaluation", "epoch 1", 3, "evaluation", "end"]
    assert reports == history.steps
    assert [report.retries for report in reports] == [2, 0, 0]


def test_callbacks_are_ended_when_the_run_fails():
    diary = Diary()
    with pytest.raises(ZeroDivisionError):
        trainer_of(mlp(), batches_of(2), callbacks=[diary, lambda report: 1 / 0]).fit()
    assert diary.entries == ["start", 1, "end"]


def test_extra_outputs_reach_callbacks_and_do_not_pile_up_in_the_history():
    model, data, reports = mlp(), batches_of(6), []
    cap(model[0], 2)
    options = {
        "compute_loss": lambda m, b: (cross_entropy(m, b), b[1]),
        "callbacks": reports.append,
    }
    assert trainer_of(model, data, **options).fit().steps[0].outputs is None
    assert torch.equal(reports[0].outputs, data[0][1])


def test_stop_ends_the_run_after_the_step_and_a_second_fit_trains_on():
    model, data = mlp(), batches_of(4, 4, 4)
    expected, _ = plain_loop(model, data[:1] * 2)
    trainer = trainer_of(model, data, callbacks=lambda report: trainer.stop())
    first, second = trainer.fit(), trainer.fit()
    assert len(first.steps) == len(second.steps) == 1
    assert relative_error(weights(model), weights(expected)) < 1e-9


def test_a_model_in_eval_mode_trains_in_train_mode_and_is_put_back():
    model, modes = mlp().eval(), []
    trainer_of(model, batches_of(2), callbacks=lambda _: modes.append(model[0].training)).fit()
    assert modes == [True]
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("watch", "values", "min_delta", "epochs"),
    [
        ("max:score", [1, 2, 2, 3, 1, 1, 9], 0, 6),
        ("min:score", [1, 2, 2, 0, 0, 0, 0], 0, 3),
        ("error", [5, 4, 3.95, 3.91, 0, 0, 0], 0.1, 4),
        ("max:score", [1, float("nan"), float("nan"), 5, 6, 7, 8], 0, 3),
    ],
)
def test_early_stopping_waits_out_its_patience(watch, values, min_delta, epochs):
    data, script = batches_of(2, 2), iter(values)
    trainer = trainer_of(
        mlp(),
        data,
        eval_dataloader=data,
        max_duration=7,
        metrics={watch.rpartition(":")[2]: lambda outputs, targets: next(script)},
        callbacks=EarlyStopping(watch, patience=2, min_delta=min_delta),
    )
    assert len(trainer.fit().evaluations) == trainer.epoch == epochs


def test_predict_gives_the_whole_output_in_order_through_an_oom():
    model, data = mlp(between=[nn.Dropout()]), batches_of(7, 9)
    expected = copy.deepcopy(model).eval()(joined(data)[0])
    fail_in(model[0], lambda rows: rows > 2)
    trainer = trainer_of(model, data)
    outputs = trainer.predict(data)
    assert relative_error(outputs, expected.detach()) < 1e-12
    assert model.training and not outputs.requires_grad
    classes = trainer.predict(Stream(data), lambda model, batch: model(batch[0]).argmax(1))
    assert torch.equal(classes, expected.argmax(1))
