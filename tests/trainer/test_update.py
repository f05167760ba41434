import copy
import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, LinearLR, ReduceLROnPlateau

from autoaccum import Checkpoints
from tests.support import (
    Toy,
    cap,
    cpu_only,
    current_device,
    each_device,
    mlp,
    numbers,
    on_device,
    oom,
    relative_error,
    scaled,
    scaled_limit,
    toy_loss,
    weights,
)
from tests.trainer import runs
from tests.trainer.runs import batches_of, losses_of, plain_loop, sgd

device = each_device()


def trainer_of(model, batches, **options):
    return runs.trainer_of(model, batches, device=current_device(), **options)


def rates_of(optimizer):
    """The learning rate of each optimizer step, as it is taken."""
    rates = []
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    return rates


def toy_trainer(model, batches, scheduler=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options |= {"optimizers": optimizer, "schedulers": scheduler and scheduler(optimizer)}
    return trainer_of(model, batches, compute_loss=toy_loss, **options)


def test_clipping_sees_the_whole_gradient_once_across_optimizers():
    model, data = mlp(), batches_of(8, 8, 5)
    expected, _ = plain_loop(
        model, on_device(data), sgd, lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.05)
    )
    cap(model[0], 2)
    trainer_of(model, data, optimizers=[sgd(model[0]), sgd(model[2])], clip_grad_norm=0.05).fit()
    assert relative_error(weights(model), weights(expected)) < 1e-9


def test_an_oom_does_not_advance_the_scheduler():
    data = [numbers(1, 8 if index == 2 else 2) for index in range(10)]
    trainer = toy_trainer(Toy(cap=2), data, lambda optimizer: LinearLR(optimizer, 1.0, 0.0, 10))
    rates = rates_of(trainer.optimizers[0])
    assert trainer.fit().steps[2].retries
    assert rates == pytest.approx([0.1 - 0.01 * step for step in range(10)])
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0)


def test_an_epoch_scheduler_advances_once_per_epoch():
    options = {"scheduler_interval": "epoch", "max_duration": "5ba"}
    trainer = toy_trainer(Toy(), [numbers(1, 2)] * 2, lambda o: ExponentialLR(o, 0.5), **options)
    rates = rates_of(trainer.optimizers[0])
    trainer.fit()
    assert rates == [0.1, 0.1, 0.05, 0.05, 0.025]


@pytest.mark.parametrize(
    ("mode", "options", "expected"),
    [
        ("min", {}, [0.1] * 4),  # The training loss falls.
        ("min", {"eval_dataloader": [-numbers(1, 2)]}, [0.1, 0.1, 0.05, 0.025]),
        (
            "max",
            {"eval_dataloader": [-numbers(1, 2)], "metrics": {"flat": lambda *_: 1.0}},
            [0.1, 0.1, 0.05, 0.025],
        ),
    ],
)
def test_a_plateau_scheduler_follows_its_result(mode, options, expected):
    def plateau(optimizer):
        return ReduceLROnPlateau(optimizer, mode, factor=0.5, patience=0)

    trainer = toy_trainer(Toy(), [numbers(1, 2)] * 2, plateau, max_duration=4, **options)
    rates = rates_of(trainer.optimizers[0])
    trainer.fit()
    assert rates[::2] == rates[1::2] == expected


def test_a_retry_leaves_the_loss_scale_alone(device):
    model, scaler = Toy(cap=2).float(), torch.amp.GradScaler(device, init_scale=1024)
    history = toy_trainer(model, [numbers(1, 4).float()], precision="fp16", scaler=scaler).fit()
    assert (history.steps[0].retries, losses_of(history)) == (1, [2.5])
    assert (model.w.item(), scaler.get_scale()) == (0.75, 1024)


def test_clipping_sees_unscaled_gradients():
    model = Toy(cap=2).float()
    toy_trainer(model, [numbers(1, 4).float()], precision="fp16", clip_grad_norm=2).fit()
    assert model.w.item() == pytest.approx(0.8)


def test_a_skipped_step_does_not_advance_the_scheduler(device):
    model, scaler = Toy().float(), torch.amp.GradScaler(device, init_scale=1024)
    data = [torch.tensor([value]) for value in (1.0, torch.inf, 1.0)]
    trainer = toy_trainer(model, data, lambda o: ExponentialLR(o, 0.5), scaler=scaler)
    rates = rates_of(trainer.optimizers[0])
    trainer.fit()
    assert (rates, scaler.get_scale()) == ([0.1, 0.05], 512)
    assert model.w.item() == pytest.approx(0.85)


@pytest.mark.parametrize("clip", [None, 1.0])
def test_an_overflow_in_one_optimizer_skips_them_all(clip, device):
    model, scaler = mlp(), torch.amp.GradScaler(device, init_scale=1024)
    before, optimizers = weights(model), [sgd(model[0]), sgd(model[2])]
    model[0].weight.register_hook(lambda grad: grad * torch.nan)
    trainer_of(
        model, batches_of(4), optimizers=optimizers, scaler=scaler, clip_grad_norm=clip
    ).fit()
    assert torch.equal(weights(model), before)
    assert scaler.get_scale() == 512


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_mixed_precision_is_the_plain_autocast_loop(precision, dtype, device):
    model, data = mlp().float(), [(x.float(), y) for x, y in batches_of(16, 16, 16)]
    expected = copy.deepcopy(model)
    optimizer, scaler = sgd(expected), torch.amp.GradScaler(device, enabled=precision == "fp16")
    for inputs, targets in on_device(data):
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            loss = nn.functional.cross_entropy(expected(inputs), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    before, dtypes = weights(model), set()
    model.register_forward_hook(lambda _, inputs, output: dtypes.add(output.dtype))
    cap(model[0], 4)
    trainer_of(model, data, precision=precision).fit()
    assert dtypes == {dtype}
    error = relative_error(weights(model) - before, weights(expected) - before)
    assert error < 4 * torch.finfo(dtype).eps


class FailsHalfway(torch.optim.SGD):
    fail_at, calls = None, 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            if index == 2 and self.calls == self.fail_at:
                raise oom()
            parameter -= 0.1 * parameter.grad


def test_half_an_update_is_neither_repeated_nor_saved(tmp_path):
    model, data = mlp(), batches_of(4, 4, 4)
    after = [
        plain_loop(model, on_device(data[:n]), lambda m: FailsHalfway(m.parameters()))[0]
        for n in (1, 2, 3)
    ]
    optimizer = FailsHalfway(model.parameters())
    optimizer.fail_at = 2
    trainer = trainer_of(
        model, data, optimizers=optimizer, checkpoints=Checkpoints(tmp_path, "1ba")
    )
    with pytest.raises(RuntimeError, match=r"optimizer step ran out of memory.*fused=True"):
        trainer.fit()
    assert torch.equal(weights(model[0]), weights(after[1][0]))
    assert torch.equal(weights(model[2]), weights(after[0][2]))
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000001.pt"]
    trainer.fit(resume=True)
    assert torch.equal(weights(model), weights(after[2]))


def test_a_half_updated_model_is_not_trained_on():
    model = mlp()
    optimizer = FailsHalfway(model.parameters())
    optimizer.fail_at = 1
    trainer = trainer_of(model, batches_of(4), optimizers=optimizer)
    for message in ("ran out of memory", "half updated"):
        with pytest.raises(RuntimeError, match=message):
            trainer.fit()


def deep():
    """Nearly all of its memory is in eight equal weights."""
    width = math.isqrt(scaled(64 * 64))
    return mlp(hidden=width, between=[nn.Linear(width, width) for _ in range(8)])


def test_optimizer_state_that_cannot_fit_is_refused_before_the_step():
    spent, model = scaled_limit(0), deep()
    before, optimizer = weights(model).cpu(), torch.optim.AdamW(model.parameters())
    limit = spent + 3 * before.nbytes
    trainer = trainer_of(model, batches_of(2), optimizers=optimizer, memory_limit=limit)
    with pytest.raises(RuntimeError, match=r"would run out of memory.*no weight has changed"):
        trainer.fit()
    assert torch.equal(weights(model).cpu(), before)
    assert not optimizer.state


@cpu_only  # The margin is finer than CUDA's segments, and needs the CPU's one-by-one step.
def test_optimizer_state_that_just_fits_is_not_refused():
    model = deep()
    optimizer, limit = torch.optim.AdamW(model.parameters()), int(4.5 * weights(model).nbytes)
    history = trainer_of(model, batches_of(2, 2), optimizers=optimizer, memory_limit=limit).fit()
    assert len(history.steps) == 2
