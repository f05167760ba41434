"""A large `flex_attention` stays compiled in probes, checks and recomputed blocks."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex

from autoaccum import Accumulator, Auto, _torch
from tests.support import assert_matches, current_device, each_device, oom, unsplit

device = each_device()
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture
def fused(monkeypatch):
    """Gives a list with an item for each compiled call. Inductor would take a minute."""

    def backend(graph, _):
        return lambda *inputs: (calls.append(None), graph(*inputs))[1]

    calls = []
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(_torch, "_MOST_SCORES", 0)
    _torch._compiled_flex_attention.cache_clear()
    yield calls
    _torch._compiled_flex_attention.cache_clear()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 48)

    def forward(self, x):
        heads = self.project(x).unsqueeze(1).chunk(3, -1)
        return x + flex.flex_attention(*heads, lambda s, b, h, q, k: s - (q - k).abs()).squeeze(1)


def model_and_batch(samples):
    model = nn.Sequential(Block(), Block(), nn.Linear(16, 512)).to(current_device())
    return model, torch.randn(samples, 64, 16)


def loss(model, x):
    return model(x).square().mean()


def test_a_probe_and_a_check_of_evaluation_run_it_compiled(fused):
    (model, x), operator = model_and_batch(8), flex.flex_attention_hop
    report = Accumulator(model, loss, grad_accum=Auto(max_microbatch_size=4)).evaluate([x])
    assert fused and not report.whole_loss and flex.flex_attention_hop is operator
    with torch.no_grad():
        torch.testing.assert_close(report.loss, loss(model, x.to(current_device())))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_recomputed_blocks_run_it_compiled_and_give_the_plain_gradient(fused):
    def fit_only_recomputed(*_):
        if "forward" not in vars(model[1]):
            raise oom()

    model, x = model_and_batch(1)
    expected = unsplit(model, loss, x)
    fused.clear()
    model.register_forward_pre_hook(fit_only_recomputed)
    assert_matches(Accumulator(model, loss).backward(x), model, expected, 1e-5)
    assert len(fused) == 4  # Twice for each block.
