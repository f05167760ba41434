"""Each operator with a rule gives plain PyTorch's values and gradients, and is never whole."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from autoaccum.lazy.graph import mispredicted
from tests.lazy.support import DTYPES, Largest, assert_close, assert_same_step, lazily
from tests.support import each_device, on_device

device = each_device()

SAMPLES = 7  # In chunks of 3, 2 and 2.


class Applied(nn.Module):
    """A trained scale, so that the gradient has to pass through `function`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.linspace(0.5, 1.5, 6))

    def forward(self, x):
        return self.function(x * self.scale)


def labels(x, *shape, classes=4):
    return (torch.arange(torch.Size(shape).numel(), device=x.device) * 7 % classes).view(shape)


def weights(x, classes=4):
    return torch.linspace(0.5, 2, classes, dtype=x.dtype, device=x.device)


def attention(x, masked=False, causal=False):
    heads = x.repeat(1, 1, 1, 4)[..., :16].contiguous()
    mask = labels(x, len(x), 1, 6, 6, classes=5) > 0 if masked else None
    return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), mask, is_causal=causal)


def by_row(x):
    return torch.stack([row.log_softmax(-1).sum(0) for row in x])


def written_through_views(x):
    x = x.clone()
    x[:, :2] += 1
    x[3].mul_(2)
    x[..., 0] = x[..., 1] * 2
    return x.relu_()


def filled_by_a_mask(x):
    x = x.clone()
    x[labels(x, len(x), 4, classes=3) > 0] = 0.5
    return x


def scores(x):
    """Each sample against a table with as many rows, cut along the first of the two."""
    table = torch.arange(len(x) * 144, device=x.device).view(len(x), -1).to(x.dtype).sin()
    return x.flatten(1) @ table.T / 12


LAYERS = {
    "linear": nn.Linear(6, 5),
    "conv": nn.Conv2d(4, 6, 3, padding=1, groups=2),
    "conv1d": nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 3, stride=2)),
    "conv3d": nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2)),
    "transposed": nn.ConvTranspose2d(4, 2, 2, stride=2),
    "reflected": nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
    "batch norm": nn.BatchNorm2d(4),
    "batch norm without weights": nn.BatchNorm2d(4, affine=False, momentum=None),
    "batch norm without buffers": nn.BatchNorm2d(4, track_running_stats=False),
    "frozen batch norm": nn.BatchNorm2d(4).eval(),
    "batch norm of rows": nn.Sequential(nn.Flatten(0, 2), nn.BatchNorm1d(6)),
    "instance norm": nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "group norm": nn.GroupNorm(2, 4),
    "layer norm": nn.LayerNorm(6),
    "rms norm": nn.RMSNorm(6),
    "max pool": nn.MaxPool2d(2),
    "average pool": nn.AvgPool2d(3, 2, 1),
    "adaptive pools": nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.AdaptiveMaxPool2d(2)),
    "global pool": nn.AdaptiveAvgPool2d(1),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "nearest": nn.Upsample(size=9),
    "shuffle": nn.PixelShuffle(2),
    "unfold": nn.Unfold(2),
    "pad": nn.ZeroPad2d((1, 0, 2, 1)),
    "smooth": nn.Sequential(nn.GELU(), nn.SiLU(), nn.Mish(), nn.Softplus(), nn.LogSigmoid()),
    "kinked": nn.Sequential(nn.PReLU(4), nn.LeakyReLU(), nn.ELU(), nn.Hardswish(), nn.ReLU6()),
    "gate": nn.Sequential(nn.GLU(1), nn.Hardsigmoid()),
}
FUNCTIONS = {
    "attention": attention,
    "causal attention": lambda x: attention(x, causal=True),
    "masked attention": lambda x: attention(x, masked=True),
    "plain attention": sdpa_kernel(SDPBackend.MATH)(attention),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last).tanh(),
    "sum": lambda x: x.sum(0) / 7,
    "mean": lambda x: x.mean((0, 2)),
    "extremes": lambda x: x.amax(0) + x.amin((0, 1)) + x.max(),
    "logsumexp": lambda x: x.logsumexp(0),
    "softmax over samples": lambda x: x.softmax(0) + x.log_softmax(0),
    "spread": lambda x: x.var(0) + x.std() + x.norm(dim=0) + x.var(1, correction=0).mean(),
    "sort": lambda x: x.sort(-1).values * x.topk(1, -1).values + x.max(1, True).values,
    "gather": lambda x: x.gather(1, labels(x, len(x), 2, 6, 6)),
    "columns": lambda x: x[:, labels(x, 3)] + x.index_select(1, labels(x, 3).flip(0)),
    "mask": lambda x: x[labels(x, len(x), 4, classes=3) > 0],
    "filled by a mask": filled_by_a_mask,
    "triangle": lambda x: x.tril() + x.repeat(1, 2, 1, 1)[:, 3:7],
    "some rows": lambda x: x[2:6].tanh(),
    "row by row": by_row,
    "writes": written_through_views,
    "einsum": lambda x: torch.einsum("bchw,bdhw->bcd", x, x) / 36,
    "gram matrix": lambda x: x.flatten(0, 2).T @ x.flatten(0, 2) / 100,
    "cross-entropy": lambda x: F.cross_entropy(x, labels(x, len(x), 6, 6), ignore_index=1),
    "weighted": lambda x: F.cross_entropy(x.mean((2, 3)), labels(x, len(x)), weights(x)),
    "smoothed": lambda x: F.cross_entropy(x.sum((2, 3)), labels(x, len(x)), label_smoothing=0.1),
    "summed": lambda x: F.cross_entropy(x.mean((2, 3)), labels(x, len(x)), reduction="sum"),
    "cut classes": lambda x: F.cross_entropy(
        scores(x).T, labels(x, len(x), classes=5), weights(x, 7), ignore_index=4
    ),
    "regression": lambda x: F.mse_loss(x, x.sin()) + F.huber_loss(x, x.cos()) + F.l1_loss(x, -x),
    "summed errors": lambda x: F.smooth_l1_loss(x, x.sin(), reduction="sum") / 100,
    "binary": lambda x: F.binary_cross_entropy_with_logits(
        x, x.detach().sigmoid(), pos_weight=weights(x, 6)
    ),
    "probabilities": lambda x: F.binary_cross_entropy(x.sigmoid(), x.detach().cos().abs()),
    "divergence": lambda x: F.kl_div(x.log_softmax(1), x.sin().softmax(1), reduction="batchmean"),
    "diagonal": lambda x: (
        scores(x).diagonal() + (scores(x) * torch.eye(len(x), device=x.device)).sum(1)
    ),
}


def score(model, x):
    outputs = model(x).double()
    ramp = torch.arange(outputs.shape[-1] if outputs.ndim else 1, device=x.device).cos()
    return (outputs + ramp).square().mean()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [*LAYERS, *FUNCTIONS])
def test_an_operator_gives_the_same_in_chunks(name, dtype):
    model = on_device(Applied(copy.deepcopy((LAYERS | FUNCTIONS)[name])).to(dtype))
    x = torch.randn(SAMPLES, 4, 6, 6).to(dtype)
    mispredicted.clear()  # Or one operator's failure would be that of all later ones.
    assert_same_step(copy.deepcopy(model), score, x, dtype)
    assert not mispredicted
    largest = []
    for chunks in (None, SAMPLES):
        with Largest() as meter:
            if chunks is None:
                score(model, on_device(x)).backward()
            else:
                with lazily(SAMPLES, chunks, model=model) as field:
                    score(model, field(x)).backward()
        largest.append(meter.elements)
    assert largest[1] <= largest[0] / 2 or name in ("cut classes", "diagonal"), field.whole


@pytest.mark.parametrize(
    "name", ["linear", "conv", "batch norm", "layer norm", "masked attention", "cross-entropy"]
)
def test_autocast_gives_the_same_dtypes_and_values(name, device):
    model = on_device(
        nn.Sequential(nn.Conv2d(4, 4, 1), Applied(copy.deepcopy((LAYERS | FUNCTIONS)[name])))
    )
    x = torch.randn(SAMPLES, 4, 6, 6)
    assert_same_step(model, torch.autocast(device, torch.bfloat16)(score), x, torch.bfloat16)
    assert not mispredicted


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_batchnorm_loses_nothing_to_a_mean_far_from_zero(dtype):
    layer = on_device(nn.BatchNorm1d(3, momentum=1.0).to(dtype))
    x = torch.randn(64, 3, dtype=torch.float64) + {torch.float32: 1e3, torch.float64: 1e7}[dtype]
    with lazily(64, 5, model=layer) as field:
        layer(field(x.to(dtype)))
    tolerance = 1e-3 if dtype is torch.float32 else 1e-7
    torch.testing.assert_close(layer.running_var.cpu().double(), x.var(0), rtol=tolerance, atol=0)


def test_a_kernel_that_ran_whole_gets_its_statistics_back_without_gaps():
    """Time comes first, so the samples are an inner dimension of what LayerNorm has saved."""
    sequences = on_device(torch.randn(5, SAMPLES, 6, dtype=torch.float64))

    def loss(model, x):
        return (model(sequences).transpose(0, 1) * x).square().sum()

    x = torch.randn(SAMPLES, 5, 6, dtype=torch.float64)
    assert_same_step(on_device(Applied(nn.LayerNorm(6)).double()), loss, x, small=10**6)


def test_a_class_token_may_be_repeated_for_each_sample():
    def loss(model, x):
        return (torch.ones(1, 6, device=x.device).repeat(len(x), 1) * model(x)).square().sum()

    assert_same_step(on_device(Applied(nn.Tanh()).double()), loss, torch.randn(SAMPLES, 6).double())


@pytest.mark.parametrize("sparse", [False, True])
def test_an_embedding_keeps_the_layout_of_its_gradient(sparse):
    model = on_device(
        nn.Sequential(nn.Embedding(9, 6, padding_idx=0, sparse=sparse), nn.Linear(6, 2)).double()
    )
    assert_same_step(model, score, torch.randint(9, (SAMPLES, 5)))
    assert model[0].weight.grad.is_sparse == sparse


def test_dropout_is_the_same_in_forward_and_backward_and_differs_between_chunks():
    weight = on_device(torch.ones(200, dtype=torch.float64)).requires_grad_()
    with lazily(12, 4) as field:
        x = field(torch.ones(12, 200, dtype=torch.float64))
        first, second = F.dropout(x * weight), F.dropout(x)
        share = float(first.detach().mean())  # A sweep of its own, which keeps nothing.
        first.sum().backward()
    assert_close(weight.grad, first.sum(0))
    assert share == pytest.approx(float(first.detach().mean())) and share == pytest.approx(
        1, abs=0.1
    )
    assert len(torch.cat([first, second]).unique(dim=0)) == 24
