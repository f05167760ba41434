"""Finds out how a model is spread over ranks, and refuses what a retry would break."""

import sys

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoaccum.distributed.ddp import HiddenDDP, Replicated
from autoaccum.distributed.strategy import Strategy, require_shared
from autoaccum.memory.tracker import local_part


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
    if any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__):
        raise ValueError(
            "DeepSpeed runs its own backward, which cannot be retried. Use `fully_shard` or "
            "DistributedDataParallel."
        )
    if _is_sharded(model):
        return True
    if any(local_part(parameter) is not parameter for parameter in model.parameters()):
        raise ValueError(
            "Tensor parallelism (DTensor parameters without `fully_shard`) cannot be retried "
            "safely. Use `fully_shard` or DistributedDataParallel."
        )
    composable = sys.modules.get("torch.distributed._composable.replicate")
    if composable and any(isinstance(module, composable.DDP) for module in model.modules()):
        raise ValueError("`replicate` cannot be retried safely. Use DistributedDataParallel.")
    return any(isinstance(module, DistributedDataParallel) for module in model.modules())


def spread(model: nn.Module, trained: list[Tensor]) -> nn.Module:
    """The model over all ranks: under DDP, unless the user has chosen."""
    require_shared(trained, list(model.parameters()))
    return model if is_parallel(model) else HiddenDDP(model)


def strategy_for(model: nn.Module) -> Strategy:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    if not (dist.is_available() and is_parallel(model)):
        return Strategy()
    if isinstance(model, DistributedDataParallel):
        return Replicated(model)
    if not _is_sharded(model):
        raise ValueError(
            "DistributedDataParallel must be the outermost wrapper. With torch.compile, write "
            "`DistributedDataParallel(torch.compile(model))`."
        )
    from autoaccum.distributed.fsdp import Sharded

    return Sharded(model)
