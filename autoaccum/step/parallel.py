"""Finds out how a model is spread over ranks, and refuses what a retry would break."""

import sys

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autoaccum.step.peers import Solo
from autoaccum.step.ranks import Ranks, Replicated


def _is_sharded(model: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Slow to import, and loaded if in use.
    if fsdp is None:
        return False
    if any(isinstance(module, fsdp.FullyShardedDataParallel) for module in model.modules()):
        raise ValueError(
            "FullyShardedDataParallel (FSDP1) cannot be retried safely. Use `fully_shard` (FSDP2)."
        )
    return any(isinstance(module, fsdp.FSDPModule) for module in model.modules())


def is_parallel(model: nn.Module) -> bool:
    return _is_sharded(model) or any(
        isinstance(m, DistributedDataParallel) for m in model.modules()
    )


def ranks_of(model: nn.Module) -> Ranks:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    if not (dist.is_available() and dist.is_initialized() and is_parallel(model)):
        return Ranks(model, Solo())
    if any(isinstance(module, nn.SyncBatchNorm) and module.training for module in model.modules()):
        raise ValueError(
            "SyncBatchNorm communicates in forward, and would hang ranks whose splits differ. Keep "
            "plain BatchNorm and pass `batchnorm_group=`."
        )
    if isinstance(model, DistributedDataParallel):
        return Replicated(model)
    if not _is_sharded(model):
        raise ValueError(
            "DistributedDataParallel must be the outermost wrapper. With torch.compile, write "
            "`DistributedDataParallel(torch.compile(model))`."
        )
    from autoaccum.step.fsdp import Sharded

    return Sharded(model)
