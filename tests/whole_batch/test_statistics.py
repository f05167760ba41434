"""With nothing declared, layers that take statistics get those of the whole batch."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator, Auto, BatchDoesNotFitError, Trainer, estimate_memory, verify
from autoaccum.demo.resnet import ResNet
from benchmarks.by_hand import metered
from tests.distributed.processes import on_ranks
from tests.distributed.support import needs_fsdp2, share, spread, whole_gradient
from tests.layers.test_savings import assert_same
from tests.step.test_transaction import FailOnce
from tests.support import (
    KIB,
    NO_PROBE,
    classification,
    cpu_only,
    cross_entropy,
    current_device,
    each_device,
    gradient,
    mlp,
    on_device,
    relative_error,
    scaled,
    scaled_limit,
    unsplit,
)

device = each_device()


def images(samples=16, size=8, dtype=torch.float64):
    return torch.randn(samples, 3, size, size, dtype=dtype), torch.randint(10, (samples,))


def normalised(hidden=8):
    return mlp(hidden=hidden, between=[nn.BatchNorm1d(hidden)])


def plain_step(model, loss, *batches):
    """A copy of `model` after plain PyTorch's backward pass, and its peak."""
    model, samples = copy.deepcopy(model), sum(len(batch[0]) for batch in batches)
    with metered(model, current_device()) as memory:
        sum(loss(model, on_device(b)) * len(b[0]) / samples for b in batches).backward()
        return model, memory.peak


def convolutions(*layers):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), *layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 10)
    )


MODELS = {
    "ResNet": lambda: ResNet(8),
    "only in the head": lambda: convolutions(nn.GroupNorm(2, 4)).append(nn.BatchNorm1d(10)),
    "InstanceNorm": lambda: convolutions(nn.InstanceNorm2d(4, track_running_stats=True), nn.ReLU()),
    "channels last": lambda: ResNet(8).to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("setting", [3, Auto(max_microbatch_size=5)])
@pytest.mark.parametrize("name", MODELS)
def test_a_split_gives_the_unsplit_gradients_and_running_statistics(name, setting, dtype):
    model, batch = on_device(MODELS[name]().to(dtype)), images(13, dtype=dtype)
    reference, _ = plain_step(model, cross_entropy, batch)
    report = Accumulator(model, grad_accum=setting).backward(batch)
    assert (report.grad_accum, report.whole_loss) == (3, True)
    assert_same(model, reference, 1e-9 if dtype is torch.float64 else 1e-4)


@pytest.mark.parametrize("setting", ["auto", NO_PROBE, 8], ids=["probe", "retries", "fixed"])
def test_a_real_limit_is_kept(setting, caplog):
    blocks = [m for _ in range(6) for m in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())]
    model, batch = mlp(between=blocks), classification(scaled(512))
    reference, _ = plain_step(model, cross_entropy, batch)  # It takes over 500 KiB.
    accumulator = Accumulator(model, grad_accum=setting, memory_limit=scaled_limit(250 * KIB))
    with caplog.at_level(logging.WARNING, "autoaccum"):
        report = accumulator.backward(batch)
    assert_same(model, reference)
    assert report.grad_accum > 1 and (report.retries > 0) == (setting is NO_PROBE)
    assert "times the computation" in caplog.messages[-1] and "batchnorm_group=" in caplog.text


@cpu_only
@pytest.mark.parametrize("share", [0.5, 0.2])
def test_a_resnet_fits_at_the_first_try_and_after_resuming(share):
    model, batch = ResNet(20).double(), images(48, 20)
    reference, peak = plain_step(model, cross_entropy, batch)
    options = {"memory_limit": int(share * peak)}
    accumulator, resumed = Accumulator(model, **options), Accumulator(model, **options)
    report = accumulator.backward(batch)
    assert_same(model, reference)
    assert report.retries == 0 and estimate_memory(model, batch, **options).grad_accum > 1
    resumed.load_state_dict(accumulator.state_dict())
    model.zero_grad()
    assert (resumed.backward(batch).retries, report.peak_memory <= share * peak) == (0, True)
    assert relative_error(gradient(model), gradient(reference)) <= 1e-9


@cpu_only
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "densenet121", "shufflenet_v2_x0_5"])
def test_torchvisions_models_keep_their_statistics(name):
    models = pytest.importorskip("torchvision.models")
    options = {"dropout": 0.0} if name == "mobilenet_v2" else {}
    build = getattr(models, name)
    model = (
        models.DenseNet(8, (2, 2), 8, num_classes=10)
        if "dense" in name
        else build(num_classes=10, **options)
    )
    model, batch = model.double(), images(6, 33)
    reference, _ = plain_step(model, cross_entropy, batch)
    Accumulator(model, grad_accum=2).backward(batch)
    assert relative_error(gradient(model), gradient(reference)) <= 1e-8
    for own, expected in zip(model.buffers(), reference.buffers(), strict=True):
        torch.testing.assert_close(own, expected, rtol=1e-9, atol=1e-12)


def simclr(model, batch):
    views = F.normalize(model(torch.cat([batch[0], batch[0].flip(1)])))
    own = torch.eye(len(views), dtype=torch.bool, device=views.device)
    partners = torch.arange(len(views), device=views.device).roll(len(views) // 2)
    return F.cross_entropy((views @ views.T).masked_fill(own, -1e9), partners)


def test_batchnorm_beside_a_loss_that_couples_samples():
    model, batch = normalised(), classification(12)
    reference, _ = plain_step(model, simclr, batch)
    Accumulator(model, simclr, grad_accum=3).backward(batch)
    assert_same(model, reference)


@pytest.mark.parametrize("reduction", [None, "mean"])
def test_a_layer_outside_the_model_counts_too(reduction):
    model, outside, batch = mlp(), on_device(nn.BatchNorm1d(3).double()), classification(12)
    twin = copy.deepcopy(outside)
    expected = unsplit(model, lambda m, b: F.cross_entropy(twin(m(b[0])), b[1]), batch)[1]
    loss = lambda m, b: F.cross_entropy(outside(m(b[0])), b[1])  # noqa: E731
    Accumulator(model, loss, grad_accum=3, reduction=reduction).backward(batch)
    assert relative_error(gradient(model), expected) < 1e-9
    assert_same(outside, twin)


@pytest.mark.parametrize("given", [list, iter])
def test_each_of_several_batches_has_its_own_statistics(given):
    model, batches = normalised(), [classification(samples) for samples in (9, 6, 7)]
    reference, _ = plain_step(model, cross_entropy, *batches)
    report = Accumulator(model, grad_accum=3).backward_all(given(batches))
    assert (report.grad_accum, report.samples) == (3, 22)
    assert_same(model, reference)


def test_evaluation_and_prediction_keep_the_batch_of_a_layer_without_running_statistics():
    model, batch = mlp(between=[nn.BatchNorm1d(8, track_running_stats=False)]), classification(12)
    accumulator = Accumulator(model, grad_accum=Auto(max_microbatch_size=4))
    assert relative_error(accumulator.predict(batch), model(on_device(batch[0]))) < 1e-9
    expected = cross_entropy(model, on_device(batch))
    assert relative_error(accumulator.evaluate([batch, batch]).loss, expected) < 1e-9


@cpu_only
def test_a_compiled_model_runs_uncompiled_for_its_statistics():
    model, batch = normalised(), classification(12)
    reference, _ = plain_step(model, cross_entropy, batch)
    Accumulator(torch.compile(model, backend="aot_eager"), grad_accum=3).backward(batch)
    assert_same(model, reference)


def test_extra_outputs_and_a_hooks_features_come_out_real():
    def loss(model, batch):
        return F.cross_entropy(logits := model(batch[0]), batch[1]), logits

    model, batch, features = normalised(), classification(12), []
    hidden = copy.deepcopy(model)[:2](on_device(batch[0]))
    model[1].register_forward_hook(lambda _, __, output: features.append(output.detach()))
    report = Accumulator(model, loss, grad_accum=3).backward(batch)
    assert [type(t) for t in (report.outputs, report.loss, *features)] == [torch.Tensor] * 3
    assert relative_error(features[0], hidden) < 1e-9
    assert relative_error(report.outputs, model[2:](hidden)) < 1e-9


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_batch_larger_than_the_memory_stays_on_the_host():
    model = mlp(inputs=2048, between=[nn.BatchNorm1d(8)])
    batch = classification(8192, inputs=2048)  # 128 MiB.
    reference, _ = plain_step(model, cross_entropy, batch)
    Accumulator(model, memory_limit=scaled_limit(400 * KIB)).backward(batch)
    assert_same(model, reference)


@cpu_only
def test_an_oom_at_any_allocation_leaves_no_trace():
    template, batch = normalised(), classification(8)
    reference, _ = plain_step(template, cross_entropy, batch)
    setting = Auto(probe=False, max_microbatch_size=4)
    with FailOnce(10**9) as counter:
        Accumulator(copy.deepcopy(template), grad_accum=setting).backward(batch)
    for number in range(0, 10**9 - counter.left, 3):
        accumulator = Accumulator(model := copy.deepcopy(template), grad_accum=setting)
        with FailOnce(number):
            accumulator.backward(batch)
        assert_same(model, reference)


def test_what_cannot_fit_is_refused_with_the_operator_and_a_cure_that_works():
    def loss(model, batch):
        return model[2:](model[:2](batch[0]).cumsum(0)).square().mean()

    model, batch = normalised(scaled(256)), classification(128)  # A hidden layer takes 256 KiB.
    before, options = copy.deepcopy(model.state_dict()), {"memory_limit": scaled_limit(250 * KIB)}
    with pytest.raises(BatchDoesNotFitError, match=r"`cumsum` needs all \d+.* smaller batch"):
        Accumulator(model, loss, **options).backward(batch)
    assert all(map(torch.equal, model.state_dict().values(), before.values()))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert Accumulator(model, loss, **options).backward([field[:8] for field in batch]).samples == 8


def test_verify_finds_it_exact():
    assert verify(normalised(), classification(12))


@cpu_only
@on_ranks(2)
def test_under_ddp_the_batch_is_each_ranks_own(rank, size):
    plain, batch = ResNet(8).double(), images(12)
    halves = [share(batch, 6, own) for own in (0, 1)]
    expected = sum(unsplit(plain, cross_entropy, half)[1] for half in halves) / 2
    for setting in (3, Auto(max_microbatch_size=2 if rank else None)):
        model = spread(plain, "plain")
        optimizer = torch.optim.SGD(model.parameters(), 0)
        options = {"grad_accum": setting, "device": "cpu", "progress": False}
        (step,) = Trainer(model, [batch], optimizers=optimizer, **options).fit().steps
        assert relative_error(whole_gradient(model), expected) < 1e-9
        assert step.grad_accum == (3 if rank or setting == 3 else 1)


@cpu_only
@on_ranks(2)
def test_ranks_join_a_loss_that_couples_samples_and_keep_their_own_statistics(rank, size):
    def contrast(outputs, labels):
        return F.cross_entropy(outputs @ outputs.T, labels)

    def by_rank(model, batch):
        return contrast(torch.cat([model(half) for half in batch[0].split([7, 5])]), batch[1])

    model, batch = normalised(), classification(12)
    expected, own = unsplit(model, by_rank, batch)[1], share(batch, [7, 5], rank)
    for parts in (1, 3):
        ddp = spread(model, "ddp")
        Accumulator(ddp, lambda m, b: contrast(m(b[0]), b[1]), grad_accum=parts).backward(own)
        assert relative_error(whole_gradient(ddp), expected) < 1e-9
        assert int(ddp.module[1].num_batches_tracked) == 1


@cpu_only
@needs_fsdp2
@on_ranks(2)
def test_under_fsdp2_the_batch_is_not_cut(rank, size):
    model, batch = normalised(), classification(12)
    expected = sum(unsplit(model, cross_entropy, share(batch, 6, own))[1] for own in (0, 1)) / 2
    sharded = spread(model, "fsdp")
    assert Accumulator(sharded, grad_accum=3).backward(share(batch, 6, rank)).grad_accum == 1
    assert relative_error(whole_gradient(sharded), expected) < 1e-9
