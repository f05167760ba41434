import copy

import pytest
import torch
from torch import nn

from autoaccum import Accumulator, BatchDoesNotFitError
from autoaccum.layers.checkpointing import repeated_blocks
from tests.support import (
    KIB,
    MIB,
    cpu_only,
    each_device,
    gradient,
    on_device,
    scaled,
    scaled_limit,
    toy_loss,
)

device = each_device()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Conv1d(4, 32, 1)),
            nn.BatchNorm1d(32),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Conv1d(32, 4, 1),
        )

    def forward(self, x):
        return x + self.layers(x)


def network():
    return on_device(nn.Sequential(*(nn.Sequential(Block(), Block(), Block()) for _ in range(3))))


@cpu_only
def test_blocks_are_found_inside_stages():
    assert [type(block) for block in repeated_blocks(network())] == [Block] * 9
    assert repeated_blocks(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))) == []


@pytest.mark.filterwarnings("ignore::autoaccum.SplitWarning")
def test_a_sample_that_does_not_fit_is_recomputed_with_the_same_result(caplog, device):
    model, batch = network(), torch.randn(2, 4, scaled(1024))
    twin = copy.deepcopy(model)
    accumulator = Accumulator(model, toy_loss, memory_limit=scaled_limit(2 * MIB))
    torch.manual_seed(1)
    reports = [accumulator.backward(batch) for _ in range(2)]
    next_draw = torch.rand((), device=device)
    torch.manual_seed(1)
    roomy = Accumulator(twin, toy_loss, grad_accum=2, memory_limit=scaled_limit(16 * MIB))
    peak = max(roomy.backward(batch).peak_memory for _ in range(2))
    assert peak > 2 * scaled(2 * MIB)
    retries = [message for message in caplog.messages if "retrying" in message]
    assert [report.retries for report in reports] == [len(retries), 0]
    assert "recomputing" in retries[1] and "of 9 blocks" in retries[-1]
    assert torch.equal(gradient(model), gradient(twin))
    assert all(map(torch.equal, model.buffers(), twin.buffers()))
    assert torch.rand((), device=device) == next_draw
    assert not any("forward" in vars(module) for module in model.modules())


def test_gives_up_when_recomputing_is_not_enough():
    accumulator = Accumulator(network(), toy_loss, memory_limit=scaled_limit(300 * KIB))
    with pytest.raises(
        BatchDoesNotFitError, match="grad_accum 1, and then recomputing all 9 blocks"
    ):
        accumulator.backward(torch.randn(1, 4, scaled(1024)))
