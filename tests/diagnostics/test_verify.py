import copy

import pytest
import torch
from torch import nn

from autoaccum import Loss, verify
from tests.loss.losses import LOSSES, entropy, in_batch_negatives, masked, sequences
from tests.support import gradient, mlp


def first_tokens(model, batch):
    return nn.functional.cross_entropy(model(batch["x"][:, 0]), batch["y"][:, 0])


def contrastive(model, batch):
    return in_batch_negatives(model, (batch["x"][:, 0], batch["x"][:, 1]))


def mixup(model, batch):
    mixed = (batch["x"] + batch["x"][torch.randperm(len(batch["x"]))]) / 2
    return first_tokens(model, batch | {"x": mixed})


@pytest.mark.parametrize("name", ["ignored labels", "declared list", "sum and penalty"])
def test_an_exact_loss_passes(name, capsys):
    result = verify(mlp(), sequences(9), LOSSES[name])
    assert result
    assert max(result.gradient_error, result.loss_error) < 1e-12
    assert "The split is exact" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("layers", "loss", "options", "causes"),
    [
        ([nn.BatchNorm1d(8)], first_tokens, {}, []),
        ([nn.BatchNorm1d(8)], first_tokens, {"batchnorm_group": 3}, []),
        ([nn.Dropout(), nn.Dropout()], first_tokens, {}, ["dropout"]),
        # In whole-batch mode, masks as small as these are drawn for the whole batch at once.
        ([nn.BatchNorm1d(8), nn.Dropout(), nn.Dropout()], first_tokens, {}, []),
        ([], contrastive, {}, []),
        ([], contrastive, {"reduction": "mean"}, ["a coupled loss"]),
        ([nn.Dropout()], contrastive, {"reduction": "mean"}, ["dropout", "a coupled loss"]),
        ([], mixup, {}, []),
        ([], mixup, {"reduction": "mean"}, ["random numbers"]),
        ([], entropy, {"reduction": "mean"}, []),
        ([], entropy, {"reduction": "sum"}, ["a wrong count"]),
        ([], lambda m, b: Loss(masked(m, b), 1), {}, ["a wrong count"]),
    ],
)
def test_names_the_cause(layers, loss, options, causes, capsys):
    result = verify(mlp(between=layers), sequences(9), loss, **options)
    assert len(result.causes) == len(causes)
    assert all(map(str.startswith, result.causes, causes))
    assert (result.gradient_error > 1e-3) == bool(causes)
    assert f"{result.gradient_error:.1e}" in capsys.readouterr().out


def test_prints_what_the_check_of_a_step_finds():
    assert "one pass" in str(verify(mlp(), sequences(9), entropy))
    assert "whole-batch mode" in str(verify(mlp(), sequences(9), contrastive))


def test_covers_the_parameters_of_a_module_outside_the_model():
    head = mlp(inputs=3)
    assert verify(mlp(), sequences(9), lambda m, b: head(m(b["x"])).square().mean())
    assert all(parameter.grad is None for parameter in head.parameters())


def test_changes_nothing():
    model, batch = mlp(between=[nn.BatchNorm1d(8), nn.Dropout()]), sequences(9)
    first_tokens(model, batch).backward()
    before = copy.deepcopy((model.state_dict(), batch)), gradient(model), torch.get_rng_state()
    verify(model, batch, lambda m, b: first_tokens(m, b | {"x": b["x"].mul_(2)}))
    after = (model.state_dict(), batch), gradient(model), torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_needs_a_fixed_split():
    with pytest.raises(TypeError, match="needs a fixed split"):
        verify(mlp(), sequences(6), entropy, grad_accum="auto")


def test_needs_two_samples():
    with pytest.raises(ValueError, match="at least two samples"):
        verify(mlp(), sequences(1), entropy)
