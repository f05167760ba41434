"""A split prediction is that of the whole batch, or is refused."""

import pytest
import torch
from torch import nn

from autoaccum import Accumulator, Auto
from tests.support import cap, cpu_only, each_device, mlp, not_emulated, on_device

device = each_device()

OF_A_GRU = {
    "all": None,
    "steps": lambda model, x: model(x)[0],
    "last step": lambda model, x: model(x)[0][-1],
    "classes": lambda model, x: model(x)[0].argmax(-1),
    "array": lambda model, x: model(x)[0].softmax(-1).cpu().numpy(),
}


def by_column(x):
    return x.shape[1], lambda rows: x[:, rows]


def in_parts_of(size, model, **options):
    return Accumulator(model, grad_accum=Auto(max_microbatch_size=size), **options)


@not_emulated
@pytest.mark.parametrize("size", [1, 3, 4])
@pytest.mark.parametrize("name", OF_A_GRU)
def test_a_time_first_gru_is_refused_and_the_cure_is_exact(name, size):
    model, x, function = on_device(nn.GRU(3, 5)), torch.randn(4 + size, 12, 3), OF_A_GRU[name]
    with pytest.raises(ValueError, match=r"cannot be split exactly.*split_batch"):
        in_parts_of(size, model).predict(x, function)
    x = x[:size]  # As many steps as a micro-batch has samples.
    with torch.no_grad():
        expected = (function or type(model).__call__)(model, on_device(x))
    result = in_parts_of(size, model, split_batch=by_column).predict(x, function)
    torch.testing.assert_close(result, expected, check_device=False, atol=1e-3, rtol=1e-3)


@cpu_only
def test_a_time_first_gru_is_exact_while_it_fits_and_refused_under_a_limit():
    model, x = nn.GRU(3, 64), torch.randn(200, 16, 3)
    torch.testing.assert_close(Accumulator(model).predict(x), model(x))
    with pytest.raises(ValueError, match="cannot be split exactly"):
        Accumulator(model, memory_limit="1MiB").predict(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda model, x: model(x - x.mean(0)),
        lambda model, x: model(x) @ model(x).T,
        lambda model, x: model(x) + torch.arange(len(x), device=x.device)[:, None],
        lambda model, x: torch.cat([model(x), model(-x)]),
    ],
    ids=["centred", "pairs", "positions", "two views"],
)
def test_samples_that_affect_each_other_are_refused(function):
    with pytest.raises(ValueError, match="cannot be split exactly"):
        in_parts_of(4, mlp()).predict(torch.randn(12, 4).double(), function)


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_random_predictions_are_not_refused(generator):
    def noisy(model, x):
        return model(x).cpu() + torch.randn(len(x), 3, generator=generator)

    model, x = mlp(), torch.randn(8, 4).double()
    torch.manual_seed(1)
    result = in_parts_of(4, model).predict(x, noisy)
    after = torch.rand(())
    assert result.shape == (8, 3)
    torch.manual_seed(1)
    for part in on_device(x).split(4):
        noisy(model, part)
    assert torch.rand(()) == after


def test_a_check_that_does_not_fit_stops_no_prediction():
    model, x = mlp(), torch.randn(4, 4).double()
    expected = model(on_device(x)).detach().cpu()
    cap(model, 1)
    torch.testing.assert_close(Accumulator(model).predict(x), expected)
