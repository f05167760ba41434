"""On several ranks, the Trainer of an unchanged script ends with one process's weights."""

import copy
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

from autoaccum import Trainer
from autoaccum.trainer.update import Update
from tests.distributed.processes import on_ranks
from tests.distributed.support import (
    WORDS,
    Tagger,
    adamw,
    assert_same_weights,
    both_kinds,
    everyones,
    plain_training,
    spread,
    text,
    whole,
)
from tests.support import NO_PROBE, Toy, cap, cross_entropy, relative_error


def trainer_for(model, loader, **options):
    defaults = {"optimizers": adamw(model), "device": "cpu", "progress": False}
    return Trainer(model, loader, **defaults | options)


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class ShuffledRows(Rows):
    def __iter__(self):
        return iter(random.sample(self.rows, len(self.rows)))


class Backwards(DataLoader):
    def __iter__(self):
        return ((tokens.flip(1), labels) for tokens, labels in super().__iter__())


# Each ends an epoch on a batch of one sample, which is less than there are ranks.
LOADERS = {
    "shuffled": lambda data: DataLoader(data, 5, shuffle=True),
    "generator": lambda data: DataLoader(data, 5, True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda data: DataLoader(data, 5, shuffle=True, num_workers=1),
    "persistent": lambda data: DataLoader(data, 5, True, num_workers=1, persistent_workers=True),
    "subclass": lambda data: Backwards(data, 5, shuffle=True),
    "list": lambda data: [data[start : start + 5] for start in (0, 5, 10)],
    "stream": lambda data: DataLoader(ShuffledRows(list(data)), 5),
}


@pytest.mark.parametrize("name", LOADERS)
@on_ranks(3)
def test_the_loaders_batch_stays_the_global_one(rank, size, name):
    plain, data = Tagger(), TensorDataset(*text(11))
    model = copy.deepcopy(plain)
    torch.manual_seed(rank), random.seed(rank)  # The order of rank 0 counts.
    if rank == 1:
        cap(model, 1, "backward")
    history = trainer_for(model, LOADERS[name](data), max_duration=3, grad_accum=NO_PROBE).fit()
    torch.manual_seed(0), random.seed(0)
    assert_same_weights(model, plain_training(plain, LOADERS[name](data), epochs=3))
    assert [step.samples for step in history.steps] == [5, 5, 1] * 3


@on_ranks(2)
def test_a_stream_that_can_be_read_only_once_loses_no_batch(rank, size):
    start, data = Tagger(), TensorDataset(*text(11))
    for loader in (
        iter(DataLoader(data, 5)),
        DataLoader(Rows(iter(data)), 5),
        DataLoader(data, batch_sampler=iter(DataLoader(range(11), 5, collate_fn=list))),
    ):
        plain, model = copy.deepcopy(start), copy.deepcopy(start)
        trainer_for(model, loader).fit()
        assert_same_weights(model, plain_training(plain, DataLoader(data, 5)))


@both_kinds
@on_ranks(3)
def test_a_wrapped_model_is_clipped_and_stepped_over_several_batches(rank, size, kind):
    plain, data = Tagger(blocks=1), TensorDataset(*text(13))
    model = spread(plain, kind)
    trainer_for(model, DataLoader(data, 4), batches_per_step=3, clip_grad_norm=0.1).fit()
    assert_same_weights(model, plain_training(plain, DataLoader(data, 12), clip=0.1))


@both_kinds
@on_ranks(2)
def test_a_rank_without_data_joins_a_step_over_several_batches(rank, size, kind):
    for per_step in (2, "all"):
        plain, data = Tagger(blocks=1), TensorDataset(*text(8))
        model, loader = spread(plain, kind), [] if rank else DataLoader(data, 4)
        trainer_for(model, loader, batches_per_step=per_step, share_batches=False).fit()
        assert_same_weights(model, plain_training(plain, DataLoader(data, 8)))


@both_kinds
@on_ranks(2)
def test_one_rank_alone_can_read_the_whole_gradients_norm(rank, size, kind):
    for clip in (None, 0.01):
        plain, batch, norms = Tagger(blocks=1), text(5), []
        model = spread(plain, kind)
        cross_entropy(plain, batch).backward()
        readers = (
            [] if rank else [lambda report, norms=norms: norms.append(report.grad_norm.item())]
        )
        loaders = {"near": [batch], "far": [text(1)]}
        options = {"callbacks": readers, "clip_grad_norm": clip, "eval_dataloader": loaders}
        history = trainer_for(model, [batch], **options).fit()
        expected = whole(p.grad for p in plain.parameters()).norm().item()
        assert norms == ([] if rank else [pytest.approx(expected, rel=1e-9)])
        assert list(history.evaluations[1]) == ["near/loss", "far/loss"]


@both_kinds
@on_ranks(2)
def test_a_rank_without_room_to_step_leaves_no_other_waiting_for_the_norm(rank, size, kind):
    trainer = trainer_for(spread(Tagger(blocks=0), kind), [text(2)], callbacks=lambda _: None)
    short = mock.Mock(side_effect=RuntimeError("no room") if rank else None)
    with (
        mock.patch.object(Update, "_require_memory", short),
        pytest.raises(RuntimeError, match="no room"),
    ):
        trainer.fit()


@on_ranks(2)
def test_a_distributed_sampler_makes_the_batch_size_per_rank(rank, size):
    plain, data = Tagger(), TensorDataset(*text(12))
    model = copy.deepcopy(plain)
    trainer_for(model, DataLoader(data, 2, sampler=DistributedSampler(data)), max_duration=2).fit()
    order, batches = DistributedSampler(data, num_replicas=1, rank=0), []
    for epoch in range(2):
        order.set_epoch(epoch)
        batches += DataLoader(data, 4, sampler=order)
    assert_same_weights(model, plain_training(plain, batches))


@both_kinds
@on_ranks(3)
def test_shards_of_uneven_length_end_cleanly(rank, size, kind):
    start, data = Tagger(blocks=0), TensorDataset(*text(7))
    own = TensorDataset(*data[[slice(0, 5), slice(5, 7), slice(0, 0)][rank]])
    joined = [data[[0, 1, 5, 6]], data[2:4], data[4:5]]
    for loader in (DataLoader(own, 2), list(DataLoader(own, 2)), DataLoader(Rows(own), 2)):
        plain = copy.deepcopy(start)
        model = spread(plain, kind)
        trainer = trainer_for(model, loader)
        assert [step.samples for step in trainer.fit().steps] == [4, 2, 1]
        assert_same_weights(model, plain_training(plain, joined))
        loss = cross_entropy(plain, data[:]).item()
        assert trainer.evaluate(loader)["loss"] == pytest.approx(loss, rel=1e-9)


class Noisy(Dataset):
    def __init__(self, noise, labelled=True):
        self.noise, self.labelled, self.loaded = noise, labelled, []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.loaded.append(index)
        return (self.noise(), index) if self.labelled else (self.noise(),)


def batches_seen(loader, **options):
    """The batches that this rank trains on in one epoch."""
    seen = []
    trainer_for(
        Toy(),
        loader,
        compute_loss=lambda model, batch: (model(batch[0]).mean(), batch),
        callbacks=lambda report: seen.append(report.outputs),
        **options,
    ).fit()
    return [torch.cat(column).tolist() for column in zip(*seen, strict=True)]


@on_ranks(2)
def test_each_rank_loads_its_own_samples_and_augments_them_differently(rank, size):
    noises = [random.random, np.random.rand, lambda: torch.rand(()), random.SystemRandom().random]
    for noise, workers in zip([*noises, noises[2]], [0, 0, 0, 0, 1], strict=True):
        random.seed(0), np.random.seed(0)
        data = Noisy(noise)
        own = batches_seen(DataLoader(data, 4, shuffle=True, num_workers=workers))
        first, second = everyones(own)
        assert sorted(first[1] + second[1]) == list(range(8))
        assert len({*first[0], *second[0]}) == 8
        assert workers or data.loaded[-4:] == own[1]


@on_ranks(2)
def test_share_batches_decides_what_cannot_be_seen(rank, size):
    loader = DataLoader(Noisy(random.SystemRandom().random, labelled=False), 4)
    with pytest.raises(ValueError, match=r"Cannot tell.*share_batches"):
        batches_seen(loader)
    assert len(batches_seen(loader, share_batches=True)[0]) == 4
    assert len(batches_seen(loader, share_batches=False)[0]) == 8


@both_kinds
@on_ranks(3)
def test_evaluation_counts_each_sample_once(rank, size, kind):
    torchmetrics = pytest.importorskip("torchmetrics")
    plain, (tokens, labels) = Tagger(blocks=1), text(11)
    model = spread(plain, kind)
    cap(model, 1 if rank == 1 else 9)
    metrics = {
        "accuracy": torchmetrics.Accuracy("multiclass", num_classes=WORDS, ignore_index=-100),
        "samples": lambda outputs, targets: len(outputs),
        "median": lambda outputs, targets: outputs.median(),
    }
    trainer, outputs = trainer_for(model, [], metrics=metrics), plain(tokens).detach()
    for samples in (11, 2):
        batch, logits = (tokens[:samples], labels[:samples]), outputs[:samples]
        results = trainer.evaluate(DataLoader(TensorDataset(*batch), 5, shuffle=True))
        hits = (logits.argmax(1) == batch[1]).sum() / (batch[1] >= 0).sum()
        assert results == {
            "loss": pytest.approx(cross_entropy(plain, batch).item(), rel=1e-9),
            "accuracy": pytest.approx(hits.item()),
            "samples": samples,
            "median": pytest.approx(logits.median().item(), rel=1e-9),
        }


@on_ranks(2)
def test_a_metric_that_keeps_lists_copes_with_a_rank_without_samples(rank, size):
    torchmetrics = pytest.importorskip("torchmetrics")
    # Probabilities, since torchmetrics decides for each batch whether it was given logits.
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Softmax(1))
    x, y = torch.randn(6, 3), torch.arange(6) % 2
    metrics = {"auroc": torchmetrics.AUROC("multiclass", num_classes=2)}
    results = trainer_for(model, [], metrics=metrics).evaluate(DataLoader(TensorDataset(x, y), 1))
    expected = torchmetrics.functional.auroc(model(x), y, "multiclass", num_classes=2)
    assert results["auroc"] == pytest.approx(expected.item())


@both_kinds
@on_ranks(2)
def test_predict_gives_each_rank_the_outputs_of_its_own_loader(rank, size, kind):
    plain = Tagger(blocks=1)
    data = TensorDataset(*text(3 + 4 * rank))
    model = spread(plain, kind)
    cap(model, 1 + rank)
    outputs = trainer_for(model, []).predict(DataLoader(data, 3))
    assert relative_error(outputs, plain(data[:][0]).detach()) <= 1e-9


@on_ranks(2)
def test_layers_may_be_frozen_and_unfrozen_during_fit(rank, size):
    plain, batches = Tagger(), [text(4) for _ in range(4)]
    plain.embedding.requires_grad_(False)
    model = copy.deepcopy(plain)

    def swap(model):
        model.embedding.requires_grad_(not model.embedding.weight.requires_grad)
        model.head.requires_grad_(not model.head.weight.requires_grad)

    def swapping():
        for batch in batches:
            yield batch
            swap(plain)

    trainer_for(model, batches, callbacks=lambda report: swap(model)).fit()
    assert_same_weights(model, plain_training(plain, swapping()))


@both_kinds
@on_ranks(2)
def test_an_overflow_in_one_shard_skips_the_step_on_every_rank(rank, size, kind):
    model, weights = spread(Tagger(blocks=0).float(), kind), []
    start = whole(model.parameters())

    def loss(model, batch):
        logits = model(batch[0]) * (torch.inf if rank == 1 and not weights else 1.0)
        return torch.nn.functional.cross_entropy(logits, batch[1])

    scaler = torch.amp.GradScaler("cpu", 1024.0)
    trainer_for(
        model,
        [text(4), text(4)],
        compute_loss=loss,
        precision="fp16",
        scaler=scaler,
        clip_grad_norm=1.0,
        callbacks=lambda report: weights.append(whole(model.parameters())),
    ).fit()
    assert [torch.equal(after, start) for after in weights] == [True, False]
    assert weights[1].isfinite().all()
    assert scaler.get_scale() == 512


@on_ranks(2)
def test_one_rank_can_stop_the_run(rank, size):
    trainer = trainer_for(
        Tagger(), [text(4)] * 5, callbacks=lambda _: rank and trainer.step == 2 and trainer.stop()
    )
    assert len(trainer.fit().steps) == 2


@on_ranks(2)
def test_ranks_with_one_seed_draw_different_dropout_and_are_alike_again_after(rank, size):
    draws = []
    trainer_for(Tagger(), [text(4)], callbacks=lambda _: draws.append(torch.rand(()).item())).fit()
    assert len(set(everyones(draws[0]))) == 2
    assert len(set(everyones(torch.rand(()).item()))) == 1
