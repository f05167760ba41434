import copy
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from autoaccum import Accumulator, BatchDoesNotFitError, verify
from autoaccum.demo.resnet import ResNet
from autoaccum.layers import batchnorm
from autoaccum.layers.batchnorm import GroupedBatchNorm
from autoaccum.loss.deterministic import Deterministic
from autoaccum.memory.tracker import Tracker
from tests.support import (
    KIB,
    NO_PROBE,
    assert_matches,
    cap,
    classification,
    cpu_only,
    cross_entropy,
    each_device,
    gradient,
    mlp,
    on_device,
    relative_error,
    scaled_limit,
    unsplit,
)

device = each_device()


@pytest.fixture(autouse=True)
def few_groups(monkeypatch):
    """Lets small batches take the path of large ones. Its value is the real threshold."""
    real = batchnorm._FEW_GROUPS
    monkeypatch.setattr(batchnorm, "_FEW_GROUPS", 1)
    return real


def normalised():
    return mlp(hidden=64, between=[nn.BatchNorm1d(64)])


def by_group(module, x, sizes):
    """The reference: plain PyTorch, one group after another."""
    return torch.cat([module(part) for part in x.split(sizes)])


def grouping(module, samples, group=4):
    return GroupedBatchNorm(group, lambda: samples).applied(list(module.modules()))


def randomised(layer):
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return on_device(layer.double())


def inputs(*shape):
    return on_device(torch.randn(shape, dtype=torch.float64) * 2 + 1)


def results(module, run, x):
    """Outputs, gradients and buffers after two calls, so that the second finds a count."""
    x = x.detach().requires_grad_()
    run(x.detach() * 2)
    outputs = run(x).relu_()
    slopes = torch.arange(outputs.numel(), device=x.device).sin().view(outputs.shape)
    (outputs * slopes).sum().backward()
    grads = [p.grad for p in module.parameters() if p.requires_grad]
    return [outputs, x.grad, *grads, *module.buffers()]


def assert_same_as_by_group(layer, x, sizes, rows=1, tolerance=1e-9, wrap=lambda layer: layer):
    reference = copy.deepcopy(layer)
    expected = results(reference, lambda x: by_group(reference, x, [n * rows for n in sizes]), x)
    with grouping(layer, sum(sizes), sizes[0]):
        found = results(layer, wrap(layer), x)
    for value, wanted in zip(found, expected, strict=True):
        assert value.dtype == wanted.dtype
        assert relative_error(value, wanted) < tolerance
    # Kernels differ on whether they keep `channels_last_3d`.
    assert found[0].stride() in (expected[0].stride(), reference.cpu()(x.cpu()).stride())


@pytest.mark.parametrize(("training", "parts"), [(True, 1), (False, 3)])
def test_unsplit_or_frozen_batchnorm_is_exact_and_silent(training, parts):
    model, batch = normalised().train(training), classification(9)
    expected = unsplit(model, cross_entropy, batch)
    assert_matches(Accumulator(model, grad_accum=parts).backward(batch), model, expected)


@pytest.mark.parametrize(
    ("samples", "sizes"), [(24, [4] * 6), (22, [4] * 5 + [2]), (21, [4] * 4 + [5])]
)
@pytest.mark.parametrize(
    "options",
    [{"grad_accum": n} for n in (1, 2, 4, 99)]
    + [{"grad_accum": NO_PROBE, "memory_limit": 40 * KIB}],
)
def test_groups_make_weights_and_statistics_the_same_for_every_split(samples, sizes, options):
    model, (x, y) = normalised(), classification(samples)
    reference = copy.deepcopy(model)
    nn.functional.cross_entropy(by_group(reference, on_device(x), sizes), on_device(y)).backward()
    if "memory_limit" in options:
        options = options | {"memory_limit": scaled_limit(options["memory_limit"])}
    Accumulator(model, batchnorm_group=4, **options).backward((x, y))
    assert relative_error(gradient(model), gradient(reference)) < 1e-9
    for buffer, expected in zip(model.buffers(), reference.buffers(), strict=True):
        assert relative_error(buffer, expected) < 1e-12
    assert "forward" not in vars(model[1])


def test_groups_count_samples_when_a_layer_sees_several_rows_of_each():
    def loss(model, x):
        return model(x.flatten(0, 1)).pow(2).mean()

    model, x = normalised(), torch.randn(8, 3, 4, dtype=torch.float64)
    expected = unsplit(model, lambda m, x: (loss(m, x[:4]) + loss(m, x[4:])) / 2, x)
    assert_matches(Accumulator(model, loss, batchnorm_group=4).backward(x), model, expected)


@cpu_only
def test_the_probe_works_when_only_one_group_fits():
    accumulator = Accumulator(normalised(), batchnorm_group=128, memory_limit="400KiB")
    report = accumulator.backward(classification(1024))
    assert (report.grad_accum, report.retries) == (8, 0)


def test_a_group_that_does_not_fit_says_so():
    model = normalised()
    cap(model[0], 3)
    with pytest.raises(BatchDoesNotFitError, match="smaller `batchnorm_group`"):
        Accumulator(model, batchnorm_group=4).backward(classification(16))


COMPILED_OR_NOT = pytest.mark.parametrize("backend", [None, "aot_eager"])


def compiler(backend):
    torch.compiler.reset()

    def wrap(layer):
        return torch.compile(lambda x: layer(x), backend=backend, fullgraph=True)

    return wrap if backend else lambda layer: layer


@pytest.mark.parametrize("sizes", [[4, 4, 4], [4, 4, 2], [4, 4, 5], [4, 3]], ids=str)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("kind", "shape", "arrange"),
    [
        (nn.BatchNorm1d, (), lambda x: x),
        (nn.BatchNorm1d, (5,), lambda x: x),
        (nn.BatchNorm1d, (5,), lambda x: x.mT.contiguous().mT),
        (nn.BatchNorm2d, (2, 5), lambda x: x),
        (nn.BatchNorm2d, (2, 5), lambda x: x[..., ::2]),
        (nn.BatchNorm2d, (2, 5), lambda x: x.to(memory_format=torch.channels_last)),
        (nn.BatchNorm2d, (2, 5), lambda x: x.to(memory_format=torch.channels_last)[..., 1:]),
        (nn.BatchNorm3d, (2, 4, 5), lambda x: x),
        (nn.BatchNorm3d, (2, 4, 5), lambda x: x.to(memory_format=torch.channels_last_3d)),
    ],
)
def test_every_shape_and_layout_is_normalised_group_by_group(kind, shape, arrange, rows, sizes):
    x = arrange(inputs(sum(sizes) * rows, 3, *shape))
    assert_same_as_by_group(randomised(kind(3)), x, sizes, rows)


@COMPILED_OR_NOT
@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"momentum": None}, {}),
        ({"momentum": 0.0}, {}),
        ({"momentum": 1.0, "eps": 0.1}, {}),
        ({"affine": False}, {}),
        ({"affine": False, "track_running_stats": False}, {}),
        ({"track_running_stats": False}, {"training": False}),
        ({}, {"track_running_stats": False}),
        ({}, {"num_batches_tracked": None}),
        ({}, {"bias": None}),
    ],
    ids=str,
)
def test_every_option_of_the_layer_is_followed(options, change, backend):
    layer = randomised(nn.BatchNorm2d(3, **options))
    for name, value in change.items():
        setattr(layer, name, value)
    x = inputs(14, 3, 2, 2).to(memory_format=torch.channels_last)
    assert_same_as_by_group(layer, x, [4, 4, 4, 2], wrap=compiler(backend))


@pytest.mark.parametrize("groups", [2, 4, 5])
@pytest.mark.parametrize("last", [[], [3]])
def test_few_groups_and_many_give_the_same(groups, last, few_groups, monkeypatch):
    monkeypatch.setattr(batchnorm, "_FEW_GROUPS", few_groups)
    sizes = [4] * groups + last
    assert_same_as_by_group(randomised(nn.BatchNorm1d(3)), inputs(sum(sizes), 3), sizes)


def test_a_frozen_weight_gets_no_gradient():
    layer = randomised(nn.BatchNorm1d(3))
    layer.weight.requires_grad_(False)
    assert_same_as_by_group(layer, inputs(8, 3), [4, 4])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_differs_only_by_rounding(dtype, tolerance, autocast, device):
    layer = randomised(nn.BatchNorm2d(8)).to(torch.float32 if autocast else dtype)
    x = (inputs(24, 8, 6, 6) * (200 if autocast else 1)).to(dtype)  # Squares overflow float16.
    with torch.autocast(device, dtype, enabled=autocast):
        assert_same_as_by_group(layer, x, [8] * 3, tolerance=tolerance)


def test_a_gradient_penalty_is_exact():
    def penalised(layer, run):
        (slope,) = torch.autograd.grad(run(x).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    layer, x = randomised(nn.BatchNorm1d(3)), inputs(14, 3, 2).requires_grad_()
    expected = penalised(layer, lambda x: by_group(layer, x, 4))
    with grouping(layer, 14):
        torch.testing.assert_close(penalised(layer, layer), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_function_transforms_and_forward_mode_work():
    def derivatives(run):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(run(forward_ad.make_dual(x, x.sin()))).tangent
        return tangent, torch.func.grad(lambda x: run(x).pow(3).sum())(x)

    layer, x = randomised(nn.BatchNorm1d(3, track_running_stats=False)), inputs(8, 3)
    expected = derivatives(lambda x: by_group(layer, x, 4))
    with grouping(layer, 8):
        torch.testing.assert_close(derivatives(layer), expected, rtol=1e-9, atol=1e-9)


def test_a_layer_may_be_frozen_for_one_of_its_calls():
    def loss(model, x, run=lambda model, x: model(x)):
        return (model.eval()(x) * run(model.train(), x)).mean()

    model, x = normalised(), inputs(8, 4)
    expected = unsplit(model, lambda m, x: loss(m, x, lambda m, x: by_group(m, x, 4)), x)
    assert_matches(Accumulator(model, loss, batchnorm_group=4).backward(x), model, expected)


@pytest.mark.parametrize("reduction", [None, "mean"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_layer_that_trains_only_inside_the_loss_gets_the_whole_batch(reduction, dtype):
    def loss(model, x):
        value = model.train()(x).square().mean()
        model.eval()
        return value

    model, x = normalised().to(dtype).eval(), inputs(12, 4).to(dtype)
    plain = copy.deepcopy(model)
    loss(plain, x).backward()
    Accumulator(model, loss, grad_accum=3, reduction=reduction).backward(x)
    assert relative_error(gradient(model), gradient(plain)) < 100 * torch.finfo(dtype).eps
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


class Activated(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


@COMPILED_OR_NOT
def test_a_subclass_keeps_its_own_forward(backend):
    layer, x = randomised(Activated(3)), inputs(10, 3)
    wrap = compiler(backend)
    assert_same_as_by_group(nn.Sequential(layer, nn.Softplus()), x, [4, 4, 2], wrap=wrap)


def test_a_layer_keeps_a_forward_that_was_set_on_it():
    layer, x = randomised(nn.BatchNorm1d(3)), inputs(8, 3)
    layer.forward = own = lambda x: -nn.BatchNorm1d.forward(layer, x)
    with grouping(layer, 8):
        outputs = layer(x)
    assert layer.forward is own
    assert relative_error(outputs, by_group(layer, x, 4)) < 1e-9


def test_calm_still_takes_batchnorm_out():
    layer, x = randomised(nn.BatchNorm1d(3)), inputs(8, 3)
    with Deterministic():
        expected = torch.cat([layer(part) for part in x.split(3)])
    with grouping(layer, 8), Deterministic():
        assert relative_error(layer(x), expected) < 1e-9


@pytest.mark.parametrize(
    ("shape", "group", "message"),
    [((9, 3), 4, "cannot tell"), ((8, 3), 1, "more than 1 value"), ((8, 3, 2, 2), 4, "2D or 3D")],
)
def test_inputs_that_cannot_be_normalised_are_refused(shape, group, message):
    layer = randomised(nn.BatchNorm1d(3))
    with grouping(layer, 8, group), pytest.raises(ValueError, match=message):
        layer(inputs(*shape))


class Operators(TorchDispatchMode):
    kernels = calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        self.kernels += not func.is_view and "empty" not in func.name()
        return func(*args, **(kwargs or {}))


def test_64_groups_take_at_most_three_times_the_operators_of_none():
    def count(group):
        model, batch = on_device(ResNet()), (torch.randn(128, 3, 4, 4), torch.arange(128) % 10)
        accumulator = Accumulator(model, grad_accum=1, batchnorm_group=group)
        accumulator.backward(batch)
        model.zero_grad()
        with Operators() as operators:
            accumulator.backward(batch)
        return operators

    grouped, plain = count(2), count(None)
    assert grouped.kernels <= 3 * plain.kernels
    assert grouped.calls == count(32).calls
    assert grouped.calls <= 5 * plain.calls


@pytest.mark.parametrize("before", [nn.Identity(), nn.ReLU()])  # ReLU keeps the layer's input too.
def test_many_groups_need_the_memory_of_one(before, device):
    def memory(group):
        with grouping(model, 64, group), Tracker(device) as tracker:
            loss = model(x).sum()
            kept = tracker.live
            loss.backward()
        return torch.tensor([kept, tracker.peak])

    model = on_device(nn.Sequential(nn.Conv2d(3, 8, 1), before, nn.BatchNorm2d(8), nn.Tanh()))
    x = inputs(64, 3, 16, 16).float()
    assert (memory(8) <= 1.01 * memory(64)).all()


@pytest.fixture
def listing():
    """A compiler that lists its graphs."""
    torch.compiler.reset()

    def backend(graph, inputs):
        backend.graphs.append(graph)
        return graph.forward

    backend.graphs = []
    return backend


def test_one_compiled_graph_serves_every_split(listing):
    model = normalised()
    reference, most = copy.deepcopy(model), [64]

    def loss(model, batch):
        if len(batch[0]) > most[0]:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return cross_entropy(model, batch)

    compiled = torch.compile(model, backend=listing, fullgraph=True)
    accumulator, splits = Accumulator(compiled, loss, batchnorm_group=4), set()
    for most[0], samples in [(64, 64)] * 2 + [(64, 62), (20, 64), (20, 30), (8, 64), (4, 62)] * 2:
        x, y = on_device(classification(samples))
        splits.add(accumulator.backward((x, y)).grad_accum)
        nn.functional.cross_entropy(by_group(reference, x, 4), y).backward()
    assert len(splits) >= 4
    assert 1 <= len(listing.graphs) <= 2
    assert relative_error(gradient(model), gradient(reference)) < 1e-9
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-9, atol=1e-9)
    assert not any("forward" in vars(module) for module in model.modules())
    vars(model).pop("_compile_kwargs", None)  # Lightning, once imported, has torch.compile add it.
    pickle.loads(pickle.dumps(copy.deepcopy(model)))


def test_a_subclass_is_not_compiled_again_at_each_step(listing):
    model = torch.compile(mlp(between=[Activated(8)]), backend=listing)
    accumulator = Accumulator(model, grad_accum=2, batchnorm_group=4)
    for _ in range(3):
        accumulator.backward(classification(16))
    assert len(listing.graphs) == 1


def test_verify_finds_a_coupled_loss_through_compiled_groups(listing):
    def loss(model, batch):
        return model(batch[0]).var(0).sum()

    model = torch.compile(normalised(), backend=listing)
    assert verify(model, classification(12), batchnorm_group=4)
    result = verify(model, classification(12), loss, batchnorm_group=4)
    assert result
    assert "whole-batch mode" in str(result)


@pytest.mark.parametrize(("spread", "slope"), [(200, 300), (0.01, 1e-4)])
def test_float16_gradients_stay_in_range(spread, slope):
    x, seed = on_device(torch.randn(2, 64, 4, 8))
    x, seed = (x * spread).half(), (seed * slope).half()
    layer, reference = on_device(nn.BatchNorm1d(4)), on_device(nn.BatchNorm1d(4).double())
    with grouping(layer, 64, 8):
        layer(x).backward(seed)
    by_group(reference, x.double(), 8).backward(seed.double())
    assert relative_error(layer.weight.grad, reference.weight.grad) < 1e-2
