import pytest
import torch
from torch import nn

from autoaccum import Accumulator, estimate_memory
from tests.support import classification, mlp


@pytest.mark.parametrize("limit", ["1MiB", "3MiB", "64MiB"])
def test_gives_the_split_that_the_probe_then_picks(limit):
    model, batch = mlp(hidden=512), classification(1000)
    optimizer = torch.optim.AdamW(model.parameters())
    sample = (batch[0][:2], batch[1][:2])
    estimate = estimate_memory(model, sample, optimizer, memory_limit=limit, batch_size=1000)
    report = Accumulator(model, optimizers=optimizer, memory_limit=limit).backward(batch)
    assert (estimate.grad_accum, 0) == (report.grad_accum, report.retries)


def test_says_where_the_memory_goes_and_changes_nothing():
    model = mlp(hidden=512, between=[nn.Dropout(0.5)])
    model[0].requires_grad_(False)
    optimizer, batch = torch.optim.Adam(model.parameters()), classification(64)
    state = torch.get_rng_state()
    estimate = estimate_memory(model, batch, optimizer)
    assert torch.equal(torch.get_rng_state(), state)
    assert model[-1].weight.grad is None
    assert not optimizer.state
    trained = (512 * 3 + 3) * 8
    assert estimate.weights == trained + (4 * 512 + 512) * 8
    assert (estimate.gradients, estimate.optimizer_state) == (trained, 2 * trained)
    assert 512 * 8 <= estimate.activations_per_sample <= 4 * 512 * 8
    assert "A batch of 64 fits with grad_accum 1" in str(estimate)


def test_says_when_nothing_fits():
    estimate = estimate_memory(mlp(hidden=512), classification(8), memory_limit="40KiB")
    assert estimate.grad_accum is None
    assert "does not fit" in str(estimate)
