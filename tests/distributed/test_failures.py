"""An error on one rank ends the call on all of them, with its rank and its cause."""

import datetime

import pytest
import torch

from autoaccum import Accumulator, BatchDoesNotFitError, Checkpoints, Trainer
from autoaccum.distributed import strategy
from tests.distributed.processes import on_ranks
from tests.distributed.support import (
    Tagger,
    adamw,
    assert_joined,
    both_kinds,
    share,
    spread,
    text,
    whole_gradient,
)
from tests.support import NO_PROBE, cap, cross_entropy, oom, unsplit


def raises_from(culprit, rank, kind, cause):
    """The culprit keeps its own error, and the others get one that names it."""
    if rank == culprit:
        return pytest.raises(kind, match=cause)
    return pytest.raises(RuntimeError, match=f"^Rank {culprit} failed: {kind.__name__}: .*{cause}")


@both_kinds
@on_ranks(3)
def test_an_error_in_a_step_reaches_every_rank_and_leaves_no_trace(rank, size, kind):
    plain, batch = Tagger(), text(6)
    model, own = spread(plain, kind), share(batch, 2, rank)
    layer = getattr(model, "module", model).blocks[0]
    accumulator = Accumulator(model, grad_accum=NO_PROBE)
    accumulator.backward(own)
    earlier = whole_gradient(model)

    def fail(*_):
        if rank == 1:
            raise LookupError("no such word")

    for register in (layer.register_forward_hook, layer.linear.register_full_backward_hook):
        with register(fail), raises_from(1, rank, LookupError, "no such word"):
            accumulator.backward(own)
        assert torch.equal(whole_gradient(model), earlier)

    with (
        cap(layer, 0 if rank == 2 else 9),
        raises_from(2, rank, BatchDoesNotFitError, "Even one sample does not fit"),
    ):
        accumulator.backward(own)
    assert torch.equal(whole_gradient(model), earlier)

    model.zero_grad()
    assert_joined(accumulator.backward(own), model, unsplit(plain, cross_entropy, batch))


@both_kinds
@on_ranks(2)
def test_an_oom_at_a_fixed_split_is_not_retried_by_the_others(rank, size, kind):
    model = spread(Tagger(), kind)
    cap(model, 0 if rank else 9, "backward")
    with raises_from(1, rank, torch.OutOfMemoryError, "CUDA out of memory"):
        Accumulator(model, grad_accum=2 if rank else NO_PROBE).backward(text(4))


@both_kinds
@on_ranks(2)
def test_an_error_anywhere_in_fit_reaches_every_rank(rank, size, kind, tmp_path):
    culprit = int(kind == "fsdp")

    def fail_in(place):
        if place == failing and rank == culprit:
            raise oom() if place == "update" else LookupError(f"bad {place}")

    class Loader:
        def __iter__(self):
            yield text(4)
            fail_in("loader")

    def loss(model, batch):
        fail_in("loss" if model.training else "evaluation")
        return cross_entropy(model, batch)

    for failing in ("loss", "loader", "callback", "optimizer", "update", "evaluation", "metric"):
        model = spread(Tagger(blocks=0), "plain" if kind == "ddp" else kind)
        optimizer = adamw(model)
        optimizer.register_step_pre_hook(lambda *_: fail_in("optimizer") or fail_in("update"))
        trainer = Trainer(
            model,
            Loader(),
            eval_dataloader=[text(4)],
            optimizers=optimizer,
            compute_loss=loss,
            clip_grad_norm=1.0,
            callbacks=lambda report: fail_in("callback"),
            metrics={"metric": lambda outputs, targets: fail_in("metric") or 0.0},
            checkpoints=Checkpoints(tmp_path / failing, every="1ba"),
            device="cpu",
            progress=False,
        )
        error = (LookupError, f"bad {failing}")
        if failing == "update":
            error = (RuntimeError, "optimizer step ran out of memory")
        with raises_from(culprit, rank, *error):
            trainer.fit()
        if failing in ("optimizer", "update"):
            assert not list((tmp_path / failing).glob("*.pt"))


@on_ranks(2)
def test_a_rank_that_nobody_listens_to_still_raises_its_error(rank, size):
    strategy._PATIENCE = datetime.timedelta(seconds=0.2)
    model = Tagger()
    trainer = Trainer(model, [text(2)], optimizers=adamw(model), device="cpu")
    if rank == 1:
        with pytest.raises(ValueError, match="nothing to evaluate"):
            trainer.evaluate()
    torch.distributed.barrier()
