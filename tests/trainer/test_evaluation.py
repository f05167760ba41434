import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from autoaccum import Checkpoints, EarlyStopping
from tests.support import Toy, cap, classification, cross_entropy, mlp, numbers, toy_loss, weights
from tests.trainer.runs import Stream, batches_of, joined, trainer_of


class Count:
    def reset(self):
        self.samples = 0

    def update(self, outputs, targets):
        self.samples += len(outputs)

    def compute(self):
        return self.samples


def test_evaluation_has_its_own_split_and_counts_each_sample_once():
    trainer = trainer_of(
        Toy(cap=4),
        [numbers(1, 4)],
        compute_loss=toy_loss,
        eval_dataloader=[numbers(1, 10)],
        metrics={"count": Count(), "seen": lambda outputs, targets: outputs},
    )
    assert trainer.evaluate() == {"loss": 5.5, "count": 10, "seen": numbers(1, 10).tolist()}
    step = trainer.fit().steps[0]
    assert (step.grad_accum, step.retries) == (1, 0)


def test_a_fixed_training_split_does_not_bind_evaluation():
    trainer = trainer_of(Toy(cap=4), [numbers(1, 4)], compute_loss=toy_loss, grad_accum=1)
    assert trainer.evaluate([numbers(1, 10)]) == {"loss": 5.5}


@pytest.mark.parametrize("kind", [list, Stream])
def test_loss_and_plain_functions_are_those_of_the_whole_set_under_a_real_limit(kind):
    model, data = mlp(hidden=64, between=[nn.Dropout()]), batches_of(300, 7, 500)
    data[0][1][:250] = -100
    reference = copy.deepcopy(model).eval()

    def median(outputs, targets):
        return {"first": outputs[:, 0].median(), "target": targets.median()}

    results = trainer_of(model, data, metrics=median, memory_limit="100KiB").evaluate(kind(data))
    inputs, targets = joined(data)
    assert results == pytest.approx(
        {
            "loss": cross_entropy(reference, (inputs, targets)).item(),
            "median/first": reference(inputs)[:, 0].median().item(),
            "median/target": targets.median().item(),
        },
        rel=1e-9,
    )


@pytest.mark.parametrize("collection", [False, True])
def test_torchmetrics_see_each_sample_once(collection):
    torchmetrics = pytest.importorskip("torchmetrics")
    model, data = mlp(), batches_of(9, 4, 17)
    metrics = {
        "confusion": torchmetrics.ConfusionMatrix("multiclass", num_classes=3),
        "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        "recall": torchmetrics.Recall("multiclass", num_classes=3, average="macro"),
    }
    inputs, targets = joined(data)
    expected = {name: m.clone()(model(inputs), targets).tolist() for name, m in metrics.items()}
    cap(model[2], 4)
    metrics = torchmetrics.MetricCollection(metrics) if collection else metrics
    trainer = trainer_of(model, data, eval_dataloader=data, metrics=metrics)
    for _ in range(2):
        results = trainer.evaluate()
        assert {name: results[name] for name in expected} == expected


def test_a_metric_that_knows_its_direction_is_believed():
    class Rising(Count):
        higher_is_better, value = False, 0

        def compute(self):
            self.value += 1
            return self.value

    data, stopping = batches_of(2), EarlyStopping("gap", patience=1)
    options = {"eval_dataloader": data, "metrics": {"gap": Rising()}, "callbacks": stopping}
    assert len(trainer_of(mlp(), data, max_duration=5, **options).fit().steps) == 2


def test_a_function_over_batches_of_different_widths_is_exact_or_refused(tmp_path):
    def build(metric, **options):
        options |= {"compute_loss": toy_loss, "metrics": {"mean": metric}, "eval_dataloader": data}
        return trainer_of(Toy(), data, **options)

    def flat(model, x):
        return toy_loss(model, x), (model(x).flatten(), x.flatten())

    data, checkpoints = [torch.ones(1, 2), torch.full((3, 5), 2.0)], Checkpoints(tmp_path)
    assert build(lambda rows, _: torch.cat(rows).mean()).evaluate()["mean"] == pytest.approx(
        32 / 17
    )
    trainer = trainer_of(Toy(), data, compute_loss=flat, metrics={"mean": lambda x, _: x.mean()})
    assert trainer.evaluate(data)["mean"] == pytest.approx(32 / 17)
    with pytest.raises(ValueError, match=r"'mean'.*differ in shape.*torchmetrics"):
        build(lambda x, _: x.mean(), checkpoints=checkpoints).fit()
    reports = []
    cured = build(lambda rows, _: len(rows), checkpoints=checkpoints, callbacks=reports.append)
    assert (cured.fit(resume=True).evaluations[2]["mean"], reports) == (4, [])


def test_each_layers_mode_is_put_back_even_after_an_error():
    model, data = mlp(between=[nn.BatchNorm1d(8).eval(), nn.Dropout()]), batches_of(4)
    modes = [module.training for module in model.modules()]
    trainer = trainer_of(model, data, eval_dataloader=data, max_duration=2)
    trainer.fit()
    with pytest.raises(RuntimeError, match="shapes"):
        trainer.evaluate([classification(4, inputs=5)])
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize(
    ("interval", "steps"),
    [
        ("1ep", [5, 10]),
        (3, [10]),
        ("4ba", [4, 8, 10]),
        ("0.5ep", [3, 5, 8, 10]),
        ("0.1ep", range(1, 11)),
    ],
)
def test_evaluation_comes_at_each_interval_and_at_the_end(interval, steps):
    data = batches_of(*[2] * 5)
    trainer = trainer_of(mlp(), data, eval_dataloader=data, max_duration=2, eval_interval=interval)
    evaluations = trainer.fit().evaluations
    assert list(evaluations) == list(steps)
    assert evaluations[10] == trainer.evaluate()


def test_evaluating_does_not_move_a_generator_that_the_loaders_share():
    def train(evaluates):
        torch.manual_seed(0)
        data, generator = TensorDataset(*classification(12)), torch.Generator().manual_seed(1)
        train, test = (DataLoader(data, 4, shuffle=True, generator=generator) for _ in range(2))
        model = mlp()
        trainer_of(model, train, eval_dataloader=test if evaluates else None, max_duration=2).fit()
        return weights(model)

    assert torch.equal(train(True), train(False))


def test_a_result_of_unknown_direction_is_refused_until_it_is_stated():
    data = batches_of(2)
    options = {"eval_dataloader": data, "metrics": {"l1": lambda outputs, targets: 1.0}}
    with pytest.raises(ValueError, match='"min:l1"'):
        trainer_of(mlp(), data, callbacks=EarlyStopping("l1"), **options)
    stopping = EarlyStopping("min:l1", patience=1)
    assert (
        len(trainer_of(mlp(), data, max_duration=5, callbacks=stopping, **options).fit().steps) == 2
    )


def test_metrics_do_not_guess_which_call_of_the_model_to_score():
    def loss(model, batch):
        return (model(batch[0]) - model(-batch[0])).pow(2).mean()

    trainer = trainer_of(
        mlp(), batches_of(2), compute_loss=loss, metrics={"n": lambda o, t: len(o)}
    )
    with pytest.raises(ValueError, match="called it 2 times"):
        trainer.evaluate(batches_of(4))


def test_the_loss_of_a_bf16_model_is_not_rounded_to_bf16():
    data = [torch.full((1, 1), value, dtype=torch.bfloat16) for value in (1, 1, 1.0078125)]
    model = torch.nn.Linear(1, 1, bias=False).bfloat16()
    torch.nn.init.ones_(model.weight)
    results = trainer_of(model, data, compute_loss=lambda m, x: m(x).mean()).evaluate(data)
    assert results["loss"] == pytest.approx(3.0078125 / 3, rel=1e-6)


def test_a_dict_of_loaders_gives_each_its_own_results():
    model, loaders = mlp(), {"near": batches_of(9, 4), "far": batches_of(5)}
    losses = {name: cross_entropy(model, joined(data)).item() for name, data in loaders.items()}
    expected = {"near/loss": losses["near"], "near/n": 13, "far/loss": losses["far"], "far/n": 5}
    cap(model[0], 3)
    trainer = trainer_of(model, loaders["far"], eval_dataloader=loaders, metrics={"n": Count()})
    assert trainer.evaluate() == pytest.approx(expected, rel=1e-9)
    assert list(trainer.evaluate({"other": loaders["far"]})) == ["other/loss", "other/n"]
    assert list(trainer.evaluate(loaders["far"])) == ["loss", "n"]


def test_watchers_follow_their_own_loader_and_a_plateau_scheduler_the_first(tmp_path):
    model, data = Toy(), [numbers(1, 2)]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    history = trainer_of(
        model,
        data,
        compute_loss=toy_loss,
        # The weight falls. A loader's name says nothing about which way is better.
        eval_dataloader={"rising": [-data[0]], "error": data},
        metrics={"accuracy": lambda outputs, targets: outputs.mean()},
        optimizers=optimizer,
        schedulers=torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0),
        callbacks=EarlyStopping("error/accuracy", patience=2),
        checkpoints=Checkpoints(tmp_path, best="rising/loss"),
        max_duration=9,
    ).fit()
    assert (len(history.steps), optimizer.param_groups[0]["lr"]) == (3, 0.025)
    Checkpoints(tmp_path).load_best(model)
    assert model.w.item() == pytest.approx(0.85)
