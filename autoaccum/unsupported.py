"""The registry of set-ups that cannot be split or retried exactly. All of a set-up's problems are
listed in one error, before anything has run.

A rule takes the `SetUp`, and yields a sentence with the cause and the cure for each problem.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from autoaccum.distributed import is_parallel, is_sharded, other_parallelism, sharded_groups
from autoaccum.memory.budget import parameters_of
from autoaccum.messages import CLOSED

_USE_DDP_OR_FSDP2 = "Use `fully_shard` (FSDP2) or DistributedDataParallel."


class SetUp:
    """Raises if the model cannot be run at all. `whole` names a declaration of the user's that
    asks for whole-batch mode, if there is one."""

    def __init__(self, model: nn.Module, optimizers: list[Optimizer], whole: str | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
        self.model, self.whole = model, whole
        self.sharded_groups = sharded_groups(model)
        has_ranks = is_parallel(model) and dist.is_initialized()
        self.ranks = dist.get_world_size() if has_ranks else 1
        self.synced_layers = [m for m in model.modules() if isinstance(m, nn.SyncBatchNorm)]
        own = {id(parameter): parameter for parameter in model.parameters()}
        self._outside = [p for o in optimizers for p in parameters_of(o) if id(p) not in own]
        # What only training suffers from waits for a training step, unless there is more to say.
        if problems := self._problems([*_AT_THE_START, *_AT_EVERY_STEP]):
            _refuse([*problems, *_gradient_consumers([*own.values(), *self._outside])])

    def check_step(self, parameters: list[Tensor] | None) -> None:
        """For what may have changed since the start. `parameters` are given if they are trained."""
        problems = self._problems(_AT_EVERY_STEP)
        if parameters is not None:
            problems += _gradient_consumers(parameters + self._outside)
        if problems:
            _refuse(problems)

    def _problems(self, rules: Iterable[Callable[["SetUp"], Iterator[str]]]) -> list[str]:
        return [problem for rule in rules for problem in rule(self)]


def _refuse(problems: list[str]) -> None:
    first, *others = dict.fromkeys(problems)
    lines = [f"This set-up has {1 + len(others)} problems:", first, *others]
    raise ValueError("\n- ".join(lines) if others else first)


def _lazy_layers(setup: SetUp) -> Iterator[str]:
    if any(map(nn.parameter.is_lazy, (*setup.model.parameters(), *setup.model.buffers()))):
        yield (
            "The model has lazy layers, whose first run could not be rolled back. Run one small "
            "batch through it first."
        )


def _other_parallelism(setup: SetUp) -> Iterator[str]:
    if name := other_parallelism(setup.model):
        yield f"{name} cannot be retried safely. {_USE_DDP_OR_FSDP2}"


def _ddp(setup: SetUp) -> Iterator[str]:
    for ddp in (m for m in setup.model.modules() if isinstance(m, DistributedDataParallel)):
        if ddp is not setup.model:
            yield (
                "DistributedDataParallel must be the outermost wrapper. With torch.compile, write "
                "`DistributedDataParallel(torch.compile(model))`."
            )
        if ddp.process_group.size() != setup.ranks:
            yield _over_a_part("DistributedDataParallel")
        if ddp._delay_all_reduce_params or ddp.mixed_precision or ddp._use_python_reducer:
            yield (
                "DDP's `delay_all_reduce_named_params`, `mixed_precision` and Python reducer "
                "communicate during backward, where a retry would hang. Leave them out."
            )


def _fsdp2(setup: SetUp) -> Iterator[str]:
    if not is_sharded(setup.model):
        return
    from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule

    if not hasattr(FSDPModule, "reset_iter_state"):
        yield (
            "Retrying under FSDP2 needs `FSDPModule.reset_iter_state`, which torch "
            f"{torch.__version__} lacks. Upgrade to torch 2.14, or use DDP."
        )
    if not isinstance(setup.model, FSDPModule):
        yield (
            "The outermost module is not sharded. Call `fully_shard(model)` last, and compile "
            "with `model.compile()`."
        )
    if setup.whole:
        yield f"{setup.whole} cannot be retried safely. {CLOSED['FSDP2']}."
    for group in setup.sharded_groups:
        if group.mesh_info.replicate_mesh_dim is not None:
            yield (
                "HSDP (`fully_shard` on a 2-D mesh) and `replicate` have an all-reduce that a "
                "retry would hang. Shard over a 1-D mesh, or use DistributedDataParallel."
            )
        elif group.mesh_info.mesh.size() != setup.ranks:
            yield _over_a_part("fully_shard")
        if isinstance(group.offload_policy, CPUOffloadPolicy):
            yield "CPUOffloadPolicy hides the device whose memory must be managed. Leave it out."


def _over_a_part(name: str) -> str:
    return (
        f"{name} over a part of the ranks (tensor or pipeline parallelism) cannot be retried "
        "safely. Use it over the whole default process group."
    )


def _synced_layers(setup: SetUp) -> Iterator[str]:
    if setup.ranks > 1 and any(layer.training for layer in setup.synced_layers):
        yield (
            "SyncBatchNorm communicates in forward, and would hang ranks whose splits differ. "
            "Keep plain BatchNorm and pass `batchnorm_group=`."
        )


def _fsdp2_reduction(setup: SetUp) -> Iterator[str]:
    for group in setup.sharded_groups:
        if not group.reduce_grads or group.gradient_divide_factor is not None:
            yield (
                "`set_requires_gradient_sync(False)` and `set_gradient_divide_factor` would give "
                "wrong gradients. Leave them out: micro-batches and ranks are weighted for you."
            )


_AT_THE_START = [_lazy_layers, _other_parallelism, _ddp, _fsdp2]
_AT_EVERY_STEP = [_synced_layers, _fsdp2_reduction]


def _gradient_consumers(parameters: Iterable[Tensor]) -> Iterator[str]:
    """What takes each backward pass for a whole step. It runs at every step, so it is one loop."""
    for parameter in parameters:
        marks, hooks = parameter.__dict__, parameter._post_accumulate_grad_hooks
        if not (marks or hooks) or not parameter.requires_grad:
            continue
        if "grad_sample" in marks and "_forward_counter" in marks:
            yield (
                "Opacus would keep the per-sample gradients of probes and failed attempts. Train "
                "this model in a plain loop, and split with Opacus's `BatchMemoryManager`."
            )
        if "_in_backward_optimizers" in marks:
            yield (
                "An optimizer from `_apply_optimizer_in_backward` would step in every micro-batch, "
                "probe and retry. Use an ordinary optimizer, and step it after `backward`."
            )
        if hooks and not all(map(_is_torchs_own, hooks.values())):
            yield (
                "A hook from `register_post_accumulate_grad_hook` would get unfinished gradients "
                "in every micro-batch, probe and retry, and an optimizer in it would step on them. "
                "Remove the hook, and do its work after `backward`."
            )


def _is_torchs_own(hook: Any) -> bool:
    """DDP and FSDP reduce gradients in such hooks, and have rules of their own."""
    function = getattr(hook, "func", hook)  # Inside a `partial`.
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.")
