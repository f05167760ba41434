"""A loss that couples samples sees the ranks' batches joined, as one process would."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from autoaccum import Accumulator, BatchDoesNotFitError, Trainer, TwoStage
from autoaccum.batch.split import BatchReader
from tests.batch import test_packed_sequences as packed
from tests.distributed.processes import on_ranks
from tests.distributed.support import (
    adamw,
    assert_joined,
    assert_same_weights,
    everyones,
    needs_fsdp2,
    share,
    spread,
    whole_gradient,
)
from tests.support import NO_PROBE, RowsCapped, cap, mlp, relative_error, unsplit


def pairs(samples, width=4):
    return tuple(torch.randn(2, samples, width, dtype=torch.float64).clone())


def matching(first, second):
    return functional.cross_entropy(first @ second.T, torch.arange(len(first)))


def contrastive(model, batch):
    return matching(model(batch[0]), model(batch[1]))


def chained(model, batch):
    hidden = model[0](torch.cat(batch))
    return matching(*model[2](hidden - hidden.mean(0)).chunk(2)) + model[0].weight.square().sum()


def with_gradient_penalty(model, batch):
    inputs = batch[0].clone().requires_grad_()
    (slopes,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return contrastive(model, batch) + slopes.norm()


def own(batch, sizes, rank):
    return [share(batch, sizes, rank)] if sizes[rank] else []


@on_ranks(2)
def test_the_loss_sees_the_joined_batch_from_the_first_step(rank, size):
    for loss in (contrastive, chained, with_gradient_penalty):
        for sizes, parts in (((5, 2), 2), ((1, 1), 1), ((0, 4), 2)):
            model, batch = mlp(), pairs(sum(sizes))
            ddp = spread(model, "ddp")
            accumulator = Accumulator(ddp, lambda m, b, f=loss: f(m.module, b), grad_accum=parts)
            report = accumulator.backward_all(own(batch, sizes, rank))
            assert_joined(report, ddp, unsplit(model, loss, batch))
            assert report.samples == sum(sizes)


@on_ranks(2)
def test_an_oom_on_one_rank_splits_only_that_rank(rank, size):
    for phase in ("forward", "backward"):
        model, batch = mlp(), pairs(16)
        ddp = spread(model, "ddp")
        accumulator = Accumulator(ddp, contrastive, grad_accum=NO_PROBE)
        if rank and phase == "backward":
            cap(ddp.module[0], 2, phase)
        with RowsCapped(2 if rank and phase == "forward" else 99):
            report = accumulator.backward(share(batch, 8, rank))
        assert_joined(report, ddp, unsplit(model, contrastive, batch))
        assert report.grad_accum >= 4 if rank else report.grad_accum == 1


@on_ranks(2)
def test_the_ranks_draw_the_same_numbers_in_the_loss(rank, size):
    def mixed(model, batch, draws=None):
        draws = draws or (torch.randperm(len(batch[0])), random.random() * np.random.rand())
        latest[:] = draws
        order, amount = draws
        return contrastive(model, (batch[0].lerp(batch[0][order], amount), batch[1]))

    model, batch, latest = mlp(), pairs(8), []
    ddp = spread(model, "ddp")
    torch.manual_seed(rank)
    report = Accumulator(ddp, mixed, grad_accum=2).backward(share(batch, 4, rank))
    assert_joined(report, ddp, unsplit(model, lambda m, b: mixed(m, b, tuple(latest)), batch))
    assert len(set(everyones(float(torch.rand(()))))) == size


@on_ranks(2)
def test_each_rank_has_its_own_dropout_which_a_checkpoint_repeats(rank, size):
    model, batch = mlp(between=[nn.Dropout()]), pairs(4)

    def step(run):
        def loss(model, batch):
            outputs = run(lambda x: model(x).tanh(), batch[0].clone().requires_grad_())
            return matching(outputs, outputs), outputs

        ddp = spread(model, "ddp")
        torch.manual_seed(1)
        report = Accumulator(ddp, loss, grad_accum=2, reduction="whole").backward(batch)
        assert not torch.equal(*everyones(report.outputs))
        return whole_gradient(ddp)

    expected = step(lambda function, x: function(x))
    for reentrant in (False, True):
        found = step(lambda function, x, r=reentrant: checkpoint(function, x, use_reentrant=r))
        assert relative_error(found, expected) < 1e-9


@on_ranks(2)
def test_a_frozen_module_passes_gradients_to_a_weight_that_it_borrows(rank, size):
    def loss(model, batch):
        return contrastive(model[0], batch) + model[2].bias.sum()

    def borrowing(model):
        model[0].register_forward_hook(lambda _, __, output: output * model[2].weight[0])
        return model

    model, batch = mlp(), pairs(8)
    model[0].requires_grad_(False)
    ddp = spread(model, "ddp")
    borrowing(ddp.module)
    accumulator = Accumulator(ddp, lambda m, b: loss(m.module, b), grad_accum=2)
    report = accumulator.backward(share(batch, 4, rank))
    assert_joined(report, ddp, unsplit(model, lambda m, b: loss(borrowing(m), b), batch))


@on_ranks(2)
def test_batches_that_cannot_be_joined_are_refused_with_cures_that_work(rank, size):
    def loss(model, batch):
        return contrastive(model, [tokens.mean(1) for tokens in batch])

    model = mlp()
    batches = [tuple(torch.randn(2, n, n, 4, dtype=torch.float64).clone()) for n in (6, 3)]
    ddp = spread(model, "ddp")
    with pytest.raises(ValueError, match=r"cannot be joined.*TwoStage"):
        Accumulator(ddp, loss, grad_accum=2).backward(batches[rank])
    assert all(parameter.grad is None for parameter in ddp.parameters())
    stages = TwoStage(lambda m, b: [m(x.mean(1)) for x in b], lambda _, both: matching(*both))
    pooled = [torch.cat([batch[side].mean(1) for batch in batches]) for side in (0, 1)]
    report = Accumulator(ddp, stages, grad_accum=2).backward(batches[rank])
    assert_joined(report, ddp, unsplit(model, contrastive, pooled))


@on_ranks(2)
def test_ranks_whose_text_is_padded_differently_are_joined(rank, size):
    def loss(model, batch):
        mask = batch["attention_mask"][..., None]
        pooled = (model(batch["input_ids"]) * mask).sum(1) / mask.sum(1)
        return matching(pooled, pooled.flip(1))

    model, ids = nn.Sequential(nn.Embedding(9, 4), mlp()).double(), torch.randint(1, 9, (8, 6))
    mask = (torch.arange(6) < torch.tensor([6, 2, 5, 1, 3, 3, 1, 2])[:, None]).long()
    batch, ddp = {"input_ids": ids * mask, "attention_mask": mask}, spread(model, "ddp")
    own = {name: field[4:, :3] if rank else field[:4] for name, field in batch.items()}
    report = Accumulator(ddp, loss, grad_accum=2).backward(own)
    assert_joined(report, ddp, unsplit(model, loss, batch))


@on_ranks(2)
def test_a_loss_that_differs_by_rank_is_refused(rank, size):
    def loss(model, batch, rank=rank):
        return contrastive(model, batch) * (1 + rank)

    model, batch = mlp(), pairs(8)
    ddp = spread(model, "ddp")
    with pytest.raises(ValueError, match="different losses"):
        Accumulator(ddp, loss, grad_accum=2).backward(share(batch, 4, rank))
    assert all(parameter.grad is None for parameter in ddp.parameters())


@on_ranks(2)
def test_outputs_and_metrics_get_the_ranks_own_samples(rank, size):
    def loss(model, batch):
        outputs = model(batch[0])
        return matching(outputs, batch[1][:, :3]), (outputs, batch[1].flatten())

    model, batch = mlp(), pairs(7)
    accumulator = Accumulator(spread(model, "ddp"), loss, grad_accum=2)
    for sizes in ((5, 2), (7, 0)):
        batches, heard = own(batch, sizes, rank), []
        trained = accumulator.backward_all(batches).outputs
        report = accumulator.evaluate(batches, lambda *pair, heard=heard: heard.append(pair))
        assert relative_error(report.loss, loss(model, batch)[0]) < 1e-9
        assert len(heard) == len(batches) and (batches or trained is None)
        for outputs, targets in [trained, *heard] if batches else ():
            assert relative_error(outputs, model(batches[0][0])) < 1e-9
            assert torch.equal(targets, batches[0][1].flatten())


@on_ranks(2)
def test_the_trainer_ends_with_one_processs_weights(rank, size):
    model, batches = mlp(), [pairs(samples) for samples in (7, 7, 1, 4)]
    reference = copy.deepcopy(model)
    optimizer = adamw(reference)
    for batch in batches:
        optimizer.zero_grad()
        contrastive(reference, batch).backward()
        optimizer.step()
    options = {"compute_loss": contrastive, "device": "cpu", "progress": False}
    Trainer(model, batches, optimizers=adamw(model), **options).fit()
    assert_same_weights(model, reference)


@on_ranks(2)
def test_if_one_rank_cannot_hold_the_whole_loss_all_raise(rank, size):
    def loss(model, batch):
        if rank and len(batch[0]) > 6:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return contrastive(model, batch)

    for setting in (NO_PROBE, 1):
        model, batch = mlp(), pairs(8)
        ddp = spread(model, "ddp")
        with pytest.raises(BatchDoesNotFitError, match="cannot be split exactly"):
            Accumulator(ddp, loss, grad_accum=setting).backward(share(batch, 4, rank))
        assert all(parameter.grad is None for parameter in ddp.parameters())


@needs_fsdp2
@on_ranks(2)
def test_under_fsdp2_a_coupled_loss_is_refused(rank, size):
    model, batch = mlp(), pairs(8)
    sharded = spread(model, "fsdp")
    with pytest.raises(ValueError, match="Use DDP"):
        Accumulator(sharded, contrastive, grad_accum=2).backward(share(batch, 4, rank))
    assert all(parameter.grad is None for parameter in sharded.parameters())


@needs_fsdp2
@on_ranks(2)
def test_under_fsdp2_a_doubt_on_one_rank_is_raised_on_all(rank, size):
    def loss(model, batch):
        outputs = model(batch[0])
        return outputs.var(0).sum() if rank else outputs.square().mean()

    with pytest.raises(ValueError, match="Use DDP"):
        Accumulator(spread(mlp(), "fsdp"), loss).backward(share(pairs(8), 4, rank))


@on_ranks(2)
def test_ranks_packed_sequences_are_joined_for_a_coupled_loss(rank, size):
    model, batch = packed.Tagger().double(), BatchReader(None, 1).read(packed.batch_of(False))
    expected = unsplit(model, packed.coupled, batch.data)
    model = spread(model, "ddp")
    own = batch.take(batch.cut(size)[rank])
    assert_joined(Accumulator(model, packed.coupled, grad_accum=2).backward(own), model, expected)
