"""A run whose weights turn NaN stops, names the step, and keeps its last finite checkpoints."""

import math

import pytest
import torch
from torch import nn

from autoaccum import Checkpoints
from tests.support import cross_entropy, each_device, mlp, weights
from tests.trainer.runs import batches_of, plain_loop, trainer_of

device = each_device()


def spoiled(steps, bad):
    data = batches_of(*[4] * steps)
    data[bad - 1][0][0] = math.nan
    return data


def saved_steps(folder):
    states = [torch.load(path) for path in folder.glob("*.pt")]
    assert all(value.isfinite().all() for state in states for value in state["model"].values())
    return sorted(state["position"]["step"] for state in states)


@pytest.mark.parametrize(("every", "kept"), [("1ba", [3, 4]), ("2ba", [2, 4]), ("1ep", [])])
def test_a_nan_batch_stops_the_run_and_it_resumes_on_sound_data(tmp_path, device, every, kept):
    model, data = mlp(), spoiled(8, bad=5)
    options = {"device": device, "checkpoints": Checkpoints(tmp_path, every)}
    with pytest.raises(FloatingPointError, match="at step 5,"):
        trainer_of(model, data, **options).fit()
    assert saved_steps(tmp_path) == kept
    data[4][0][0] = 0.0
    torch.manual_seed(0)
    model = mlp()
    expected, _ = plain_loop(model, [(x.to(device), y.to(device)) for x, y in data])
    trainer_of(model, data, **options).fit(resume=True)
    torch.testing.assert_close(weights(model), weights(expected))


def test_a_long_run_without_checkpoints_stops_soon(device):
    trainer = trainer_of(mlp(), spoiled(200, bad=2), device=device)
    with pytest.raises(FloatingPointError, match="at step 2,"):
        trainer.fit()
    assert trainer.step <= 64


def test_a_nan_gradient_of_a_finite_loss_is_neither_saved_nor_the_best(tmp_path, device):
    def loss(model, batch):
        return (
            cross_entropy(model, batch) + (model[0].bias.sum() * (trainer.step != 2)).abs().sqrt()
        )

    data, scores = batches_of(4, 4, 4), iter(range(9))
    trainer = trainer_of(
        mlp(),
        data,
        device=device,
        compute_loss=loss,
        eval_dataloader=data,
        eval_interval="1ba",
        metrics={"accuracy": lambda outputs, targets: next(scores)},
        checkpoints=Checkpoints(tmp_path, "1ba", keep=1, best="accuracy"),
    )
    with pytest.raises(FloatingPointError, match=r"at step 3, and `0\.bias`"):
        trainer.fit()
    assert saved_steps(tmp_path) == [2, 2]


def test_a_scalers_skipped_step_stops_nothing_unless_it_has_ruined_a_buffer(tmp_path, device):
    def fit(model, folder):
        options = {
            "scaler": torch.amp.GradScaler(device),
            "checkpoints": Checkpoints(folder, "1ba"),
        }
        trainer_of(model, spoiled(4, bad=3), device=device, **options).fit()

    fit(mlp(), tmp_path / "plain")
    assert saved_steps(tmp_path / "plain") == [3, 4]
    with pytest.raises(FloatingPointError, match=r"at step 3, and `1\.running_mean`"):
        fit(mlp(between=[nn.BatchNorm1d(8)]), tmp_path / "norm")
    assert saved_steps(tmp_path / "norm") == [1, 2]


def test_infinities_that_do_no_harm_stop_nothing(tmp_path, device):
    def loss(model, batch):
        return cross_entropy(model, batch) + model.mask.min().detach()

    model = mlp()
    model.mask = nn.Parameter(torch.tensor([0, -math.inf], device=device))
    model.register_buffer("unset", torch.tensor(math.nan, device=device))
    options = {"device": device, "compute_loss": loss, "checkpoints": Checkpoints(tmp_path, "1ba")}
    assert len(trainer_of(model, batches_of(4, 4), **options).fit().steps) == 2
