"""FSDP2 communicates inside forward and backward, so the ranks vote before each collective."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from autoaccum.batch.containers import on_host
from autoaccum.batch.split import Batch
from autoaccum.distributed.strategy import Distributed, Strategy, require_shared


class _Voted:
    """A collective that starts only if every rank has reached it."""

    def __init__(self, collective: Any, strategy: Strategy, place: int) -> None:
        self.collective, self._strategy, self.place = collective, strategy, place

    def __getattr__(self, name: str) -> Any:
        return getattr(self.collective, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._strategy.memory.leave_room()
        self._strategy.vote(place=self.place)
        return self.collective(*args, **kwargs)


class Sharded(Distributed):
    is_sharded = True

    def __init__(self, model: nn.Module) -> None:
        self._root: Any = model
        self._groups = groups_of(model.modules())
        self._others: list[Any] = []  # During a step, the sharded modules outside the model.
        self.reset()
        shards = [p.sharded_param for group in self._groups for p in group.fsdp_params]
        require_shared(list(model.parameters()), shards)
        super().__init__(self._groups[0].mesh_info.shard_process_group)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        # The loss may call another sharded model, such as DPO's reference. Its collectives would
        # hang as well, so they need votes too.
        inside = set(self._root.modules())
        others = [m for m in _module_state_mapping if isinstance(m, FSDPModule) and m not in inside]
        with contextlib.ExitStack() as stack:
            self._others = others
            stack.callback(others.clear)
            stack.callback(self.reset)  # A forward pass alone leaves the root unsharded.
            for index, group in enumerate(self._groups):
                stack.enter_context(self._voting(group, index))
            for group in groups_of(others):
                # They share one place, since a rank may list a model that another has freed.
                stack.enter_context(self._voting(group, len(self._groups)))
            yield

    def borrow(self, batches: list[Batch], read: Callable[[Any], Batch]) -> list[Batch]:
        """Lends the ranks without data a sample, to run with a weight of zero."""
        some_have, some_lack = self.vote(bool(batches), not batches)
        if not (some_have and some_lack):
            return batches
        offer = [on_host(b.take(b.cut(1 if b.refusal else b.samples)[0])) for b in batches[:1]]
        offers = self.gather(offer)
        if not batches:
            batches = [read(next(filter(None, offers))[0])]
            batches[0].borrowed = True
        return batches

    def extra_roots(self) -> list[Tensor]:
        """FSDP2 learns that backward has begun from a hook on the model's outputs. But if the
        model computes the loss, a pass starts at the sums inside it, and never meets that hook."""
        root = torch.zeros((), device=self.memory.device, requires_grad=True).clone()
        root.register_hook(self._root._get_fsdp_state()._pre_backward)
        return [root]

    def prepare_to_save(self) -> None:
        self.memory.leave_room(always=True)  # Shards are saved through collectives of other kinds.

    def reset(self) -> None:
        for module in (self._root, *self._others):
            if module._get_fsdp_state()._is_root:  # None until the first forward pass.
                module.reset_iter_state()
        # torch leaves these behind, and would add them to the next attempt's gradients.
        for parameter in (p for group in self._groups for p in group.fsdp_params):
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None

    def prepare_reduction(self, leaves: list[Tensor]) -> None:
        # Backward has reduced the shards already.
        parameters = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
        require_shared(
            [p for p in parameters if p.grad is not None and not isinstance(p, DTensor)], []
        )

    @contextlib.contextmanager
    def _voting(self, group: Any, index: int) -> Iterator[None]:
        gather = _Voted(group._all_gather_comm, self, index + 3)
        scatter = _Voted(group._reduce_scatter_comm, self, 0)

        def post_backward(*args: Any) -> None:
            # Ranks that took different branches would add up gradients of different parameters.
            used = (
                group.reduce_scatter_unused_params
                or (hasattr(p, "_unsharded_param") and p._unsharded_param.grad is not None)
                for p in group.fsdp_params
            )
            scatter.place = hash((index, *used)) // 2
            type(group).post_backward(group, *args)

        group._all_gather_comm, group._reduce_scatter_comm = gather, scatter
        group.post_backward = post_backward
        try:
            yield
        finally:
            del group.post_backward
            group._all_gather_comm = gather.collective
            group._reduce_scatter_comm = scatter.collective


def groups_of(modules: Iterable[nn.Module]) -> list[Any]:
    """The sets of parameters that are gathered together."""
    states: list[Any] = [m._get_fsdp_state() for m in modules if isinstance(m, FSDPModule)]
    return list(dict.fromkeys(group for state in states for group in state._fsdp_param_groups))
