import copy

import pytest
import torch
from torch import nn

from autoaccum import Accumulator, BatchDoesNotFitError, SplitWarning
from tests.support import (
    NO_PROBE,
    assert_matches,
    cap,
    classification,
    cross_entropy,
    gradient,
    mlp,
    relative_error,
    unsplit,
)


def normalised():
    return mlp(hidden=64, between=[nn.BatchNorm1d(64)])


def test_a_split_warns_once():
    accumulator = Accumulator(normalised(), grad_accum=2)
    with pytest.warns(SplitWarning, match="batchnorm_group") as caught:
        for _ in range(3):
            accumulator.backward(classification(8))
    assert len(caught) == 1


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
    + [{"grad_accum": NO_PROBE, "memory_limit": "40KiB"}],
)
def test_groups_make_weights_and_statistics_the_same_for_every_split(samples, sizes, options):
    model, (x, y) = normalised(), classification(samples)
    reference = copy.deepcopy(model)
    nn.functional.cross_entropy(
        torch.cat([reference(part) for part in x.split(sizes)]), y
    ).backward()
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


def test_the_probe_works_when_only_one_group_fits():
    accumulator = Accumulator(normalised(), batchnorm_group=128, memory_limit="400KiB")
    report = accumulator.backward(classification(1024))
    assert (report.grad_accum, report.retries) == (8, 0)


def test_a_group_that_does_not_fit_says_so():
    model = normalised()
    cap(model[0], 3)
    with pytest.raises(BatchDoesNotFitError, match="smaller `batchnorm_group`"):
        Accumulator(model, batchnorm_group=4).backward(classification(16))
