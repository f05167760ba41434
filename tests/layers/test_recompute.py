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
    relative_error,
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


def test_a_sample_that_does_not_fit_is_recomputed_with_the_same_result(caplog, device):
    model, batch = network(), torch.randn(1, 4, scaled(1024))
    for block in repeated_blocks(model):
        block.layers[3].p = 0.0  # In chunks, dropout draws other numbers.
    twin = copy.deepcopy(model)
    accumulator = Accumulator(model, toy_loss, memory_limit=scaled_limit(MIB))
    reports = [accumulator.backward(batch) for _ in range(2)]
    roomy = Accumulator(twin, toy_loss, memory_limit=scaled_limit(16 * MIB))
    assert max(roomy.backward(batch).peak_memory for _ in range(2)) > 2 * scaled(MIB)
    retries = [message for message in caplog.messages if "retrying" in message]
    assert [report.retries for report in reports] == [len(retries), 0]
    assert "recomputing" in retries[-1]
    assert relative_error(gradient(model), gradient(twin)) < 1e-4
    for own, expected in zip(model.buffers(), twin.buffers(), strict=True):
        assert relative_error(own, expected) < 1e-5
    assert not any("forward" in vars(module) for module in model.modules())


def test_gives_up_when_recomputing_is_not_enough():
    accumulator = Accumulator(network(), toy_loss, memory_limit=scaled_limit(300 * KIB))
    with pytest.raises(
        BatchDoesNotFitError, match=r"grad_accum 1, and then .* recomputing all 9 blocks"
    ):
        accumulator.backward(torch.randn(1, 4, scaled(1024)))
