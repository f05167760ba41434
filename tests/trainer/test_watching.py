"""Named losses, the gradient's norm and the warning of a NaN, against plain PyTorch."""

import copy
import json
import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

from autoaccum import Checkpoints, EarlyStopping, JsonLinesLogger, TensorBoardLogger
from tests.gpu.support import never_waiting
from tests.support import Toy, cap, cross_entropy, mlp, numbers, toy_loss, weights
from tests.trainer.runs import AtStep, batches_of, joined, plain_loop, sgd, trainer_of

ODD = r"_[/red] $\nonsense$" + "\x1b[2J\n"
SHOWN = r"_[/red] $\nonsense$\x1b[2J\n"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def named(model, batch):
    logits = model(batch[0])
    return {"loss": nn.functional.cross_entropy(logits, batch[1]), ODD: logits.square().mean()}


def norm_of(model):
    return torch.cat([p.grad.to_dense().flatten() for p in model.parameters()]).norm().item()


def plain_figures(model, data, clip=None):
    """Each step's gradient norm and second named loss."""
    norms, sizes = [], []

    def note(model):
        sizes.append(named(model, data[len(norms)])[ODD].item())
        norms.append(norm_of(model))
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)

    plain_loop(model, data, before_step=note)
    return pytest.approx(norms, rel=1e-6), pytest.approx(sizes, rel=1e-9)


def logged_steps(path):
    lines = (json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines())
    return [line for line in lines if line["event"] == "step"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("clip", "scaled"), [(None, False), (0.1, False), (None, True), (0.1, True)]
)
def test_the_log_has_the_unsplit_named_losses_and_the_unscaled_norm_before_clipping(
    tmp_path, clip, scaled, device
):
    model, data = mlp(), batches_of(8, 8, 5)
    data[0][1][:3] = -100
    norms, sizes = plain_figures(model, data, clip)
    cap(model[0], 3)
    history = trainer_of(
        model,
        data,
        device=device,
        compute_loss=named,
        clip_grad_norm=clip,
        scaler=torch.amp.GradScaler(device) if scaled else None,
        callbacks=JsonLinesLogger(tmp_path / "log"),
    ).fit()
    lines = logged_steps(tmp_path / "log")
    assert [line["grad_norm"] for line in lines] == norms
    assert [line["losses"][ODD] for line in lines] == sizes
    assert [step.grad_norm.item() for step in history.steps] == norms
    assert all(step.grad_norm.is_cpu and step.losses[ODD].is_cpu for step in history.steps)


def test_the_display_shows_the_rate_that_was_used_the_norm_and_names_as_text(capsys):
    model, data = mlp(), batches_of(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.1))
    options = {"optimizers": optimizer, "schedulers": ExponentialLR(optimizer, 0.5)}
    last = trainer_of(model, data, compute_loss=named, progress=True, **options).fit().steps[-1]
    expected = f"lr 0.05  grad_norm {last.grad_norm:.4g}  {SHOWN} {last.losses[ODD]:.4g}  "
    assert expected in capsys.readouterr().out.splitlines()[-1]


def test_tensorboard_keeps_named_losses_apart_from_its_own_figures(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = {"compute_loss": lambda m, b: {"lr": m(b).mean()}, "eval_dataloader": [numbers(1, 2)]}
    trainer_of(Toy(), [numbers(1, 3)], callbacks=TensorBoardLogger(tmp_path), **options).fit()
    reader = events.EventAccumulator(str(tmp_path)).Reload()
    tags = ("train/lr", "train/losses/lr", "train/grad_norm", "eval/lr")
    assert [reader.Scalars(tag)[0].value for tag in tags] == pytest.approx([0.1, 2, 2, 1.2])


def test_a_checkpoint_keeps_figures_that_only_some_steps_have(tmp_path):
    def fit(epochs, **options):
        options |= {"checkpoints": Checkpoints(tmp_path), "max_duration": epochs}
        steps = trainer_of(mlp(), batches_of(4), **options).fit(resume=True).steps
        return [(step.losses, step.grad_norm) for step in steps]

    fit(1)
    before = fit(2, compute_loss=named, callbacks=lambda report: None)
    assert list(before[1][0]) == ["loss", ODD] and before[1][1] > 0
    assert fit(3) == [({}, None), before[1], ({}, None)]


def test_the_plot_shows_each_named_loss_and_loader_under_its_name():
    pytest.importorskip("matplotlib")
    data = batches_of(4, 4)
    loaders = {"near": data, ODD: data[:1]}
    history = trainer_of(mlp(), data, compute_loss=named, eval_dataloader=loaders).fit()
    figure, results = history.plot(), history.evaluations[2]
    labels = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert labels == ["training", "near/loss", f"{SHOWN}/loss", SHOWN]
    assert [list(line.get_ydata()) for line in figure.axes[0].lines[3:]] == [
        [step.losses[ODD].item() for step in history.steps],
        [results[f"near/{ODD}"]],
        [results[f"{ODD}/{ODD}"]],
    ]
    figure.canvas.draw()  # Which fails on a formula that is nonsense.


def test_evaluation_gives_named_losses_beside_metrics_even_of_the_same_name():
    model, data = mlp(), batches_of(9, 4)
    expected = {name: value.item() for name, value in named(model, joined(data)).items()}
    cap(model[0], 3)
    for name, own in (("count", ODD), (ODD, f"losses/{ODD}")):
        trainer = trainer_of(model, data, compute_loss=named, metrics={name: lambda o, t: len(o)})
        assert trainer.evaluate(data) == pytest.approx(
            {"loss": expected["loss"], name: 13, own: expected[ODD]}, rel=1e-9
        )


def test_a_named_loss_can_be_watched_and_a_wrong_name_fails_after_one_step():
    def loss(model, batch):
        return named(model, batch) | ({} if model.training else {"late": 1.0})

    def watching(name):
        options = {"eval_dataloader": data, "callbacks": EarlyStopping(name, 1, min_delta=9)}
        return trainer_of(mlp(), data, compute_loss=loss, max_duration=5, **options)

    data = batches_of(4, 4)
    assert [list(watching(f"min:{n}").fit().evaluations) for n in (ODD, "late")] == [[2, 4]] * 2
    with pytest.raises(ValueError, match=r'any named losses.*"min:late"'):
        watching("late")
    trainer = watching("min:lost")
    with pytest.raises(ValueError, match=r"no number called 'lost'.*'late'"):
        trainer.fit()
    assert trainer.step == 1


def test_no_norm_is_computed_where_nothing_reads_it(monkeypatch):
    monkeypatch.delattr(nn.utils, "get_total_norm")
    data = batches_of(4)
    history = trainer_of(mlp(), data, eval_dataloader=data, callbacks=EarlyStopping()).fit()
    assert history.steps[0].grad_norm is None


def test_a_sparse_gradient_has_a_norm():
    model, batch = nn.Embedding(5, 3, sparse=True), (torch.tensor([1, 1, 4]), torch.arange(3))
    plain, reports = copy.deepcopy(model), []
    cross_entropy(plain, batch).backward()
    trainer_of(model, [batch], callbacks=reports.append).fit()
    assert reports[0].grad_norm.item() == pytest.approx(norm_of(plain))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_watching_does_not_change_a_fused_step_under_a_scaler(dtype):
    def trained(**options):
        torch.manual_seed(0)
        model, data = mlp().to(dtype), [(x.to(dtype), y) for x, y in batches_of(4, 4)]
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
        scaler = torch.amp.GradScaler("cpu", 8.0)
        trainer_of(model, data, optimizers=optimizer, scaler=scaler, **options).fit()
        return weights(model)

    assert torch.equal(trained(callbacks=lambda report: None), trained())


@pytest.mark.gpu
def test_steps_do_not_wait_for_figures_that_nobody_reads():
    model, reports, guard = mlp().cuda(), [], never_waiting()
    data = [tuple(t.pin_memory() for t in batch) for batch in batches_of(*[4] * 8)]
    optimizer = sgd(model)
    options = {"optimizers": optimizer, "schedulers": ExponentialLR(optimizer, 0.99)}
    leave = AtStep(8, lambda: guard.__exit__(None, None, None))
    options["callbacks"] = [reports.append, AtStep(4, guard.__enter__), leave]
    try:
        trainer_of(model, data, device="cuda", compute_loss=named, grad_accum=2, **options).fit()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert reports[-1].grad_norm.is_cuda


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("value", "word"), [(math.nan, "NaN"), (math.inf, "infinite")])
def test_a_loss_that_turns_nan_gets_one_warning_and_valid_json(
    tmp_path, caplog, value, word, device
):
    def loss(model, batch):
        return {"fine": 1.0, "part": toy_loss(model, batch)}

    data = [torch.tensor([number]).double() for number in (1, 1, value, 1)]
    logger = JsonLinesLogger(tmp_path / "log")
    with pytest.raises(FloatingPointError, match="at step 3,"):
        trainer_of(Toy(), data, device=device, compute_loss=loss, callbacks=logger).fit()
    (message,) = caplog.messages
    assert f"turned {word} at step 3 (in 'part')" in message
    line = logged_steps(tmp_path / "log")[2]
    assert (line["grad_norm"], line["losses"]) == (None, {"fine": 1, "part": None})


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_is_named_in_a_resumed_run_that_crashes(tmp_path, caplog, device):
    options = {"device": device, "compute_loss": toy_loss, "checkpoints": Checkpoints(tmp_path)}
    trainer_of(Toy(), [numbers(1, 2)] * 2, **options).fit()
    options |= {"max_duration": 2, "callbacks": AtStep(3, lambda: 1 / 0)}
    with pytest.raises(ZeroDivisionError):
        trainer_of(Toy(), [numbers(1, 2) * math.nan] * 2, **options).fit(resume=True)
    assert ["NaN at step 3." in message for message in caplog.messages] == [True]
