"""Ranks on cards of their own, over NCCL, through real CUDA OOMs."""

import copy

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.data import DataLoader, TensorDataset

from autoaccum import Accumulator, Checkpoints, Trainer
from tests import emulator
from tests.distributed.processes import on_ranks
from tests.distributed.support import (
    Tagger,
    adamw,
    assert_joined,
    assert_same_weights,
    both_kinds,
    needs_fsdp2,
    plain_training,
    share,
    spread,
    text,
)
from tests.gpu.support import never_waiting
from tests.support import MIB, NO_PROBE, classification, cross_entropy, mlp, unsplit

pytestmark = pytest.mark.gpu

# One card still runs NCCL, DDP's reducer and FSDP2's streams.
on_cards = on_ranks(1, 2, backend="nccl")


def on_card(batch):
    return tuple(tensor.cuda() for tensor in batch)


def exhaust_in(layer, phase, when):
    """Asks for more than the card has, so that the allocator itself refuses."""

    def allocate(tensor):
        if when(len(tensor)):
            torch.empty(2**45, dtype=torch.uint8, device="cuda")

    def hook(_, inputs, output):
        if phase == "forward":
            allocate(output)
        elif output.requires_grad:
            output.register_hook(allocate)

    return layer.register_forward_hook(hook)


@both_kinds
@on_cards
def test_oom_in_any_layer_on_one_rank_gives_the_joined_gradient(rank, size, kind):
    plain, sizes = Tagger().cuda(), [7, 4][:size]
    batch = text(sum(sizes))
    expected, model = unsplit(plain, cross_entropy, on_card(batch)), spread(plain, kind)
    for layer in model.modules():
        for phase in ("forward", "backward"):
            model.zero_grad()
            with exhaust_in(layer, phase, lambda rows: rows > 3 and rank == 0):
                report = Accumulator(model, grad_accum=NO_PROBE).backward(share(batch, sizes, rank))
            assert_joined(report, model, expected)
            assert report.retries or rank


@both_kinds
@on_cards
def test_a_memory_limit_may_differ_by_rank(rank, size, kind):
    plain, batch = Tagger(width=32).cuda(), text(256 * size, length=1024)
    expected, model = unsplit(plain, cross_entropy, on_card(batch)), spread(plain, kind)
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2**27 if rank == 0 else None
    accumulator = Accumulator(model, grad_accum=NO_PROBE, memory_limit=limit)
    report = accumulator.backward(share(batch, 256, rank))
    assert_joined(report, model, expected)
    assert (report.grad_accum > 1) == (rank == 0 or kind == "fsdp")


@both_kinds
@on_ranks(2, backend="nccl")
def test_an_error_in_backward_reaches_the_other_rank(rank, size, kind):
    def loss(model, batch):
        value = cross_entropy(model, batch)
        value.register_hook(lambda grad: {0: grad}[rank])
        return value

    expected = pytest.raises(KeyError) if rank else pytest.raises(RuntimeError, match="Rank 1")
    with expected:
        Accumulator(spread(Tagger().cuda(), kind), loss, reduction="mean").backward(text(4))


@pytest.mark.parametrize("kind", ["plain", pytest.param("fsdp", marks=needs_fsdp2)])
@on_cards
def test_a_resumed_trainer_ends_with_one_processs_weights(rank, size, kind, tmp_path):
    plain, data = Tagger().cuda(), TensorDataset(*text(11))
    for steps in ("2ba", "6ba"):
        model = spread(plain, kind)
        trainer = Trainer(
            model,
            DataLoader(data, 5, pin_memory=True),
            optimizers=adamw(model),
            max_duration=steps,
            clip_grad_norm=0.1,
            checkpoints=Checkpoints(tmp_path),
            progress=False,
        )
        trainer.fit(resume=True)
    assert trainer.device == torch.device("cuda", rank)
    batches = [on_card(batch) for batch in DataLoader(data, 5)]
    assert_same_weights(model, plain_training(copy.deepcopy(plain), batches, epochs=2, clip=0.1))


@pytest.mark.emulated
@on_ranks(2, backend="nccl")
def test_a_retried_backward_leaves_the_driver_room_for_nccl(rank, size):
    def note_free(state, bucket):
        free.append(torch.cuda.mem_get_info()[0])
        return default_hooks.allreduce_hook(None, bucket)

    model, free = spread(mlp(hidden=4096).cuda(), "ddp"), []
    model.register_comm_hook(None, note_free)
    taken = torch.cuda.mem_get_info()[0] / MIB - 400
    with emulator.memory_only(), emulator.other_process(taken, rank):
        accumulator = Accumulator(model, grad_accum=NO_PROBE, reduction="mean")
        assert accumulator.backward(classification(7000)).retries
    assert min(free) > 300 * MIB


@on_cards
def test_a_steady_ddp_step_never_waits_for_the_card(rank, size):
    plain, sizes = Tagger().cuda(), [7, 4][:size]
    batch, model = text(sum(sizes)), spread(plain, "ddp")
    own, accumulator = on_card(share(batch, sizes, rank)), Accumulator(model, grad_accum=2)
    for _ in range(4):
        accumulator.backward(own)
    model.zero_grad()
    with never_waiting():
        report = accumulator.backward(own)
    assert_joined(report, model, unsplit(plain, cross_entropy, on_card(batch)))
