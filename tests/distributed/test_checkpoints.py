"""A run on several ranks resumes where it stopped, also on another number of them."""

import contextlib
import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from autoaccum import Checkpoints, Trainer
from autoaccum.memory.tracker import local_part
from autoaccum.trainer.checkpoints import locked
from tests.distributed.processes import on_ranks, run_ranks
from tests.distributed.support import (
    Tagger,
    adamw,
    needs_fsdp2,
    plain_training,
    spread,
    text,
    whole,
)
from tests.support import relative_error

kinds = pytest.mark.parametrize("kind", ["plain", pytest.param("fsdp", marks=needs_fsdp2)])


def set_up(kind="plain", dropout=0.0):
    torch.manual_seed(0)
    model, data = Tagger(blocks=1), TensorDataset(*text(11))
    model.blocks.append(torch.nn.Dropout(dropout))
    return spread(model, kind), DataLoader(data, 4, shuffle=True)


def trainer_for(folder, kind, steps, dropout=0.0, best=None, **options):
    """Three steps make an epoch."""
    model, loader = set_up(kind, dropout)
    return Trainer(
        model,
        loader,
        optimizers=adamw(model),
        max_duration=f"{steps}ba",
        checkpoints=Checkpoints(folder, every="2ba", best=best),
        device="cpu",
        progress=False,
        **options,
    )


def train(rank, size, folder, kind, steps, **options):
    trainer = trainer_for(folder, kind, steps, **options)
    assert len(trainer.fit(resume=True).steps) == steps
    return whole(trainer.model.parameters()).tolist()


def unbroken(epochs):
    return whole(plain_training(*set_up(), epochs).parameters())


@kinds
@on_ranks(2)
def test_sigterm_on_one_rank_saves_and_the_resumed_run_is_identical(rank, size, kind, tmp_path):
    def terminate(report):
        if rank == 1 and trainer.step == 5:
            os.kill(os.getpid(), signal.SIGTERM)

    trainer = trainer_for(tmp_path / "broken", kind, 8, dropout=0.3, callbacks=terminate)
    with pytest.raises(SystemExit, match="143"):
        trainer.fit()
    assert (tmp_path / "broken" / "step-00000005.pt").exists()
    resumed = train(rank, size, tmp_path / "broken", kind, 8, dropout=0.3)
    assert resumed == train(rank, size, tmp_path / "unbroken", kind, 8, dropout=0.3)


@kinds
def test_a_run_goes_on_with_another_number_of_ranks(kind, tmp_path):
    train(0, 1, tmp_path, "plain", steps=1)
    run_ranks(2, train, folder=tmp_path, kind=kind, steps=2)
    run_ranks(3, train, folder=tmp_path, kind=kind, steps=4)
    assert relative_error(train(0, 1, tmp_path, "plain", steps=9), unbroken(3)) <= 1e-9


@kinds
@on_ranks(2)
def test_the_best_weights_load_into_a_sharded_or_a_plain_model(rank, size, kind, tmp_path):
    batch, seen = text(5), []
    trainer = trainer_for(
        tmp_path,
        kind,
        steps=4,
        best="max:loss",
        eval_dataloader=[batch],
        eval_interval="1ba",
        callbacks=lambda _: seen.append(whole(trainer.model.parameters())),
    )
    losses = [results["loss"] for results in trainer.fit().evaluations.values()]
    plain = set_up()[0]
    for model in (trainer.model, plain):
        Checkpoints(tmp_path).load_best(model)
        assert torch.equal(whole(model.parameters()), seen[losses.index(max(losses))])
    assert trainer.evaluate()["loss"] == pytest.approx(max(losses), rel=1e-9)
    assert len(list(tmp_path.glob("*.shards"))) == (3 if kind == "fsdp" else 0)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    content = path.read_bytes()
    start = content.index(b"/data/0") + 7
    start += -start % 64
    path.write_bytes(bytes(b ^ (start <= i < start + 128) for i, b in enumerate(content)))


DAMAGES = {
    "cut": lambda folder: cut_short(folder / "__1_0.distcp"),
    "flipped": lambda folder: flip_a_bit(folder / "__1_0.distcp"),
    "missing": lambda folder: (folder / "__0_0.distcp").unlink(),
    "metadata": lambda folder: cut_short(folder / ".metadata"),
    "code": lambda folder: (folder / ".metadata").write_bytes(pickle.dumps(print)),
}


@needs_fsdp2
@on_ranks(2)
def test_a_torn_shard_falls_back_to_the_checkpoint_before(rank, size, tmp_path):
    expected = train(rank, size, tmp_path, "fsdp", steps=3)
    for damage in DAMAGES.values():
        if rank == 0:
            damage(next(tmp_path.glob("step-00000003.*.shards")))
        torch.distributed.barrier()
        with pytest.warns(UserWarning, match=r"damaged checkpoint.*step-00000003"):
            assert train(rank, size, tmp_path, "fsdp", steps=3) == expected


@needs_fsdp2
@on_ranks(2)
def test_a_full_disk_on_one_rank_loses_no_checkpoint(rank, size, tmp_path):
    import resource

    train(rank, size, tmp_path, "fsdp", steps=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]) if rank else limits)
    with pytest.raises(OSError, match=r"File too large.*Earlier checkpoints are intact"):
        train(rank, size, tmp_path, "fsdp", steps=3)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert relative_error(train(rank, size, tmp_path, "fsdp", steps=3), unbroken(1)) <= 1e-9


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_sharded_checkpoint_still_resumes(tmp_path, version):
    """Two ranks wrote it, with `train(kind="fsdp", steps=2)`."""
    shutil.copytree(Path(__file__).parent / f"sharded-format-{version}", tmp_path / "run")
    steps = []
    resumed = train(0, 1, tmp_path / "run", "plain", steps=3, callbacks=steps.append)
    assert len(steps) == 1
    assert relative_error(resumed, unbroken(1)) <= 1e-9


@kinds
@on_ranks(2)
def test_a_nan_in_one_ranks_weights_stops_all_and_is_not_saved(rank, size, kind, tmp_path):
    def spoil(report):
        if rank == 1 and trainer.step == 4:
            local_part(trainer.model.head.weight.detach()).fill_(torch.nan)

    trainer = trainer_for(tmp_path, kind, 8, callbacks=spoil)
    with pytest.raises((FloatingPointError, RuntimeError), match="diverged at step 4"):
        trainer.fit()
    assert [path.name for path in tmp_path.glob("*.pt")] == ["step-00000002.pt"]


@on_ranks(2)
def test_every_rank_of_a_second_run_is_refused(rank, size, tmp_path):
    with locked(tmp_path) if rank == 1 else contextlib.nullcontext():
        torch.distributed.barrier()
        with pytest.raises(Exception, match="in use by a run"):
            trainer_for(tmp_path, "plain", 1).fit()
    torch.distributed.barrier()
    train(rank, size, tmp_path, "plain", 1)


class Counted(TensorDataset):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def resume_stateful_loaders(rank, size, folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def run(name, steps, shared):
        model, _ = set_up(dropout=0.3)
        torch.manual_seed(0 if shared else rank)
        data = Counted(*text(10 if shared or rank else 4))  # One rank's own data ends early.
        Trainer(
            model,
            StatefulDataLoader(data, 2, shuffle=True),
            optimizers=adamw(model),
            max_duration=f"{steps}ba",
            checkpoints=Checkpoints(folder / f"{name}-{shared}"),
            device="cpu",
            progress=False,
        ).fit(resume=True)
        return whole(model.parameters()).tolist(), data.reads

    for shared in (True, False):
        run("broken", 4, shared)
        assert run("broken", 5, shared)[1] <= 4
        assert run("broken", 7, shared)[0] == run("unbroken", 7, shared)[0]


def test_each_rank_resumes_its_stateful_loader(tmp_path):
    pytest.importorskip("torchdata")
    run_ranks(2, resume_stateful_loaders, folder=tmp_path)
