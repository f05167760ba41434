"""The options of DDP and FSDP2 either keep working or are refused by name."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from autoaccum import Accumulator, Trainer, TwoStage
from tests.distributed.processes import on_ranks
from tests.distributed.support import (
    Tagger,
    assert_joined,
    both_kinds,
    needs_fsdp2,
    share,
    spread,
    text,
    whole_gradient,
)
from tests.support import NO_PROBE, cap, classification, cross_entropy, mlp, relative_error, unsplit


def assert_steps_add_up(model, plain, rank, tolerance=1e-9):
    """Four steps, since DDP rebuilds its buckets in the second; the last two are not zeroed."""
    if rank == 1:
        cap(model, 2, "backward")
    accumulator = Accumulator(model, grad_accum=NO_PROBE)
    for step in range(4):
        if step < 2:
            model.zero_grad()
            total = 0
        batch = text(7)
        report = accumulator.backward(share(batch, [3, 4], rank))
        loss, gradient = unsplit(plain, cross_entropy, batch)
        total = total + gradient
        assert_joined(report, model, (loss, total), tolerance)


@pytest.mark.parametrize(
    "options",
    [
        "gradient_as_bucket_view",
        "find_unused_parameters",
        "static_graph",
        "static_graph gradient_as_bucket_view",
        "find_unused_parameters gradient_as_bucket_view",
    ],
)
@on_ranks(2)
def test_ddp_options_keep_the_gradient(rank, size, options):
    plain = Tagger()
    model = spread(plain, "ddp", bucket_cap_mb=1e-4, **dict.fromkeys(options.split(), True))
    assert_steps_add_up(model, plain, rank)


@on_ranks(2)
def test_a_comm_hook_runs_once_per_step(rank, size):
    plain, calls = Tagger(), []

    def hook(state, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    model = spread(plain, "ddp")
    model.register_comm_hook(None, hook)
    assert_steps_add_up(model, plain, rank)
    assert calls == [0] * 4


@on_ranks(2)
def test_sparse_gradients_are_reduced(rank, size):
    plain = Tagger()
    plain.embedding.sparse = True
    model, batch = spread(plain, "ddp"), text(5)
    accumulator = Accumulator(model, grad_accum=2)
    for own in ([share(batch, [2, 3], rank)], [batch] * rank):
        model.zero_grad()
        assert_joined(accumulator.backward_all(own), model, unsplit(plain, cross_entropy, batch))
        assert model.module.embedding.weight.grad.is_sparse


@both_kinds
@on_ranks(2)
def test_the_wrapper_still_works_in_a_plain_loop(rank, size, kind):
    plain, batch = mlp(), classification(8)
    model, own = spread(plain, kind), share(batch, 4, rank)
    accumulator = Accumulator(model, grad_accum=2)
    for backward in [accumulator.backward, lambda b: cross_entropy(model, b).backward()] * 2:
        model.zero_grad()
        backward(own)
        expected = unsplit(plain, cross_entropy, batch)[1]
        assert relative_error(whole_gradient(model), expected) <= 1e-9


class Experts(nn.Module):
    """Negative inputs go to the first expert, the others to the second, and none to the third."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(1, 2) for _ in range(3)).double()

    def forward(self, x):
        return torch.stack([self.experts[int(row >= 0)](row) for row in x])


def routed():
    return torch.tensor([[-1.0], [-2.0], [3.0], [4.0]]).double(), torch.tensor([0, 1, 1, 0])


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}], ids=["plain", "find"])
@on_ranks(2)
def test_a_parameter_that_no_rank_used_keeps_no_gradient(rank, size, options):
    plain = Experts()
    model = spread(plain, "ddp", **options)
    report = Accumulator(model).backward(share(routed(), 2, rank))
    assert_joined(report, model, unsplit(plain, cross_entropy, routed()))
    assert [expert.weight.grad is None for expert in model.module.experts] == [False, False, True]


@needs_fsdp2
@on_ranks(2)
def test_fsdp_ranks_that_use_different_parameters_are_told_the_cure(rank, size):
    plain, own = Experts(), share(routed(), 2, rank)
    model = spread(plain, "fsdp")
    with pytest.raises(RuntimeError, match=r"out of step.*set_reduce_scatter_unused_params"):
        Accumulator(model).backward(own)
    model.set_reduce_scatter_unused_params(True)
    assert_joined(Accumulator(model).backward(own), model, unsplit(plain, cross_entropy, routed()))


@needs_fsdp2
@pytest.mark.parametrize("option", ["keep", "reshard", "prefetch", "frozen", "bf16"])
@on_ranks(2)
def test_fsdp_options_keep_the_gradient(rank, size, option):
    plain = Tagger().float() if option == "bf16" else Tagger()
    plain.blocks[0].requires_grad_(option != "frozen")
    options = {
        "keep": {"reshard_after_forward": False},
        "reshard": {"reshard_after_forward": True},
        "bf16": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    }
    model = spread(plain, "fsdp", **options.get(option, {}))
    if option == "prefetch":
        model.blocks[0].set_modules_to_forward_prefetch([model.blocks[1]])
    assert_steps_add_up(model, plain, rank, 3e-2 if option == "bf16" else 1e-9)


@on_ranks(2)
def test_unsafe_replication_is_refused_by_name(rank, size):
    from torch.distributed._composable.replicate import replicate

    alone, _ = torch.distributed.new_subgroups(1)
    mesh = init_device_mesh("cpu", (size,))
    refused = {
        "outermost": nn.Sequential(spread(mlp(), "ddp")),
        "part of the ranks": spread(mlp(), "ddp", process_group=alone),
        "frozen or unfrozen": spread(mlp(), "ddp"),
        "Tensor parallelism": parallelize_module(mlp(), mesh, {"0": ColwiseParallel()}),
        "DeepSpeed": type("DeepSpeedEngine", (nn.Module,), {})(),
        "`replicate`": replicate(mlp()),
        "FSDP1": FullyShardedDataParallel(mlp(), device_id=torch.device("cpu")),
        "SyncBatchNorm": spread(mlp(), "ddp"),
    }
    refused["frozen or unfrozen"].module[0].requires_grad_(False)
    refused["SyncBatchNorm"].module.append(nn.SyncBatchNorm(3, affine=False))
    for name, model in refused.items():
        with pytest.raises(ValueError, match=name):
            Accumulator(model)

    with pytest.raises(ValueError, match=r"2 problems:\n- Distr.* outermost.*\n- SyncBatchNorm"):
        Accumulator(nn.Sequential(refused["SyncBatchNorm"]))

    model, batch = refused["SyncBatchNorm"].eval(), classification(4)
    accumulator = Accumulator(model)
    model.train()
    with pytest.raises(ValueError, match="SyncBatchNorm"):
        accumulator.backward(batch)


@both_kinds
@on_ranks(2)
def test_a_trained_parameter_outside_the_model_is_refused(rank, size, kind):
    model, batch, weight = spread(mlp(), kind), classification(4), nn.Parameter(torch.ones(()))
    with pytest.raises(ValueError, match="trained but not shared"):
        Accumulator(model, lambda m, b: (m(b[0]) * weight).mean()).backward(batch)
    assert weight.grad is None
    with pytest.raises(ValueError, match="trained but not shared"):
        Trainer(model, [batch], optimizers=torch.optim.SGD([*model.parameters(), weight]))


@needs_fsdp2
@on_ranks(2)
def test_unsafe_sharding_is_refused_by_name(rank, size):
    grid = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    refused = {
        "HSDP": fully_shard(mlp(), mesh=grid),
        "part of the ranks": fully_shard(mlp(), mesh=grid["shard"]),
        "outermost module": nn.Sequential(spread(mlp(), "fsdp")),
        "CPUOffloadPolicy": spread(mlp(), "fsdp", offload_policy=CPUOffloadPolicy(False)),
        "set_requires_gradient_sync": spread(mlp(), "fsdp"),
        "set_gradient_divide_factor": spread(mlp(), "fsdp"),
    }
    refused["set_requires_gradient_sync"].set_requires_gradient_sync(False)
    refused["set_gradient_divide_factor"].set_gradient_divide_factor(1.0)
    for name, model in refused.items():
        with pytest.raises(ValueError, match=name):
            Accumulator(model)
    with pytest.raises(ValueError, match=r"TwoStage.*FSDP2"):
        Accumulator(spread(mlp(), "fsdp"), TwoStage(print, print))


@on_ranks(2)
def test_a_torch_that_cannot_reset_fsdp_is_refused_by_version(rank, size):
    if hasattr(FSDPModule, "reset_iter_state"):
        del FSDPModule.reset_iter_state
    with pytest.raises(ValueError, match=r"FSDP2.*Upgrade to torch"):
        Accumulator(spread(mlp(), "fsdp"))
