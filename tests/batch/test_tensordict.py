"""A TensorDict is cut like any other mapping, and its batch size follows."""

import pytest
import torch
from torch.nn import functional as F

from autoaccum import Accumulator, Auto
from tests.support import (
    assert_matches,
    classification,
    current_device,
    each_device,
    mlp,
    on_device,
    unsplit,
)

tensordict = pytest.importorskip("tensordict")
device = each_device()


@tensordict.tensorclass
class Sample:
    x: torch.Tensor
    y: torch.Tensor


def batch_of(samples, **options):
    x, y = classification(samples)
    ids = tensordict.NonTensorStack(*map(str, y.tolist()))
    fields = {"x": x, "next": {"y": y}, "task": "sort", "ids": ids}
    return tensordict.TensorDict(fields, [samples], **options)


def mean(model, batch):
    assert batch.batch_size == batch["next"].batch_size == batch["x"].shape[:1]
    assert batch["task"] == "sort"
    return F.cross_entropy(model(batch["x"]), batch["next", "y"])


def contrastive(model, batch):
    outputs = model(batch["x"])
    return (outputs @ outputs.T).logsumexp(1).mean()


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("loss", [mean, contrastive])
def test_it_gives_the_unsplit_gradient_alone_and_in_a_list(loss, parts):
    model, batch = mlp(), batch_of(7, device="cpu").lock_()
    expected = unsplit(model, loss, batch)
    for batches in ([batch], [batch[:4], batch[4:]]):
        model.zero_grad()
        report = Accumulator(model, loss, grad_accum=parts).backward_all(batches)
        assert_matches(report, model, expected)


def test_a_micro_batch_keeps_its_strings_names_and_device_and_is_joined_again():
    def function(model, part):
        assert (part.names, part.device.type) == (["sample"], current_device().type)
        assert part["ids"] == list(map(str, part["next", "y"].tolist()))
        return part.set("logits", model(part["x"]))

    model, batch = mlp(), batch_of(7, device="cpu", names=["sample"])
    result = Accumulator(model, grad_accum=Auto(max_microbatch_size=3)).predict(batch, function)
    assert (result.batch_size, result["ids"]) == ((7,), batch["ids"])
    assert "logits" not in batch
    torch.testing.assert_close(result["logits"], model(on_device(batch["x"])).detach().cpu())


def test_a_tensorclass_keeps_its_type_and_all_its_batch_dimensions():
    def loss(model, batch):
        assert type(batch) is Sample and batch.batch_size == batch.y.shape
        return F.cross_entropy(model(batch.flatten().x), batch.flatten().y)

    model, batch = mlp(), Sample(*classification(14), batch_size=[14]).reshape(7, 2)
    expected = unsplit(model, loss, batch)
    assert_matches(Accumulator(model, loss, grad_accum=3).backward(batch), model, expected)
