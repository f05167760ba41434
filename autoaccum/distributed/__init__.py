"""Finds out how a model is spread over ranks."""

import sys
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoaccum.distributed.ddp import HiddenDDP, Replicated
from autoaccum.distributed.strategy import Strategy, require_shared
from autoaccum.memory.tracker import local_part


def _holds(model: nn.Module, package: str, name: str) -> bool:
    """Whether some module is of that class. Its package is slow to import, and loaded if in use."""
    kind = getattr(sys.modules.get(f"torch.distributed.{package}"), name, ())
    return any(isinstance(module, kind) for module in model.modules())


def is_sharded(model: nn.Module) -> bool:
    return _holds(model, "fsdp", "FSDPModule")


def sharded_groups(model: nn.Module) -> list[Any]:
    if not is_sharded(model):
        return []
    from autoaccum.distributed.fsdp import groups_of

    return groups_of(model.modules())


def other_parallelism(model: nn.Module) -> str | None:
    """The name of a way to spread it that has no strategy."""
    if any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__):
        return "DeepSpeed"
    if _holds(model, "fsdp", "FullyShardedDataParallel"):
        return "FullyShardedDataParallel (FSDP1)"
    if is_sharded(model):
        return None
    if any(local_part(parameter) is not parameter for parameter in model.parameters()):
        return "Tensor parallelism (DTensor parameters without `fully_shard`)"
    return "`replicate`" if _holds(model, "_composable.replicate", "DDP") else None


def is_parallel(model: nn.Module) -> bool:
    has_ddp = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    return has_ddp or is_sharded(model) or bool(other_parallelism(model))


def spread(model: nn.Module, trained: list[Tensor]) -> nn.Module:
    """The model over all ranks: under DDP, unless the user has chosen."""
    require_shared(trained, list(model.parameters()))
    return model if is_parallel(model) else HiddenDDP(model)


def strategy_for(model: nn.Module) -> Strategy:
    """For a model that `unsupported.py` has let through."""
    if isinstance(model, DistributedDataParallel):
        return Replicated(model)
    if not is_sharded(model):
        return Strategy()
    from autoaccum.distributed.fsdp import Sharded

    return Sharded(model)
