"""FSDP2 communicates inside forward and backward, so the ranks vote before each collective."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from autoaccum.memory.policy import Plan
from autoaccum.step.peers import Peers
from autoaccum.step.ranks import Ranks, require_all_ranks, require_shared

_COLLECTIVES = ("_all_gather_comm", "_reduce_scatter_comm")


class _Voted:
    """A collective that starts only if every rank has reached it."""

    def __init__(self, collective: Any, peers: Peers, place: int) -> None:
        self._collective, self._peers, self._place = collective, peers, place

    def __getattr__(self, name: str) -> Any:
        return getattr(self._collective, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._peers.vote(place=self._place)
        return self._collective(*args, **kwargs)


class Sharded(Ranks):
    sharded = True
    peers: Peers

    def __init__(self, model: nn.Module) -> None:
        if not hasattr(FSDPModule, "reset_iter_state"):
            raise ValueError(
                f"Retrying under FSDP2 needs `FSDPModule.reset_iter_state`, which torch "
                f"{torch.__version__} lacks. Upgrade to torch 2.14, or use DDP."
            )
        if not isinstance(model, FSDPModule):
            raise ValueError("Only parts of the model are sharded. Call `fully_shard(model)` last.")
        self._root: Any = model
        states: list[Any] = [
            m._get_fsdp_state() for m in model.modules() if isinstance(m, FSDPModule)
        ]
        self._groups = list(dict.fromkeys(g for state in states for g in state._fsdp_param_groups))
        for group in self._groups:
            if group.mesh_info.mesh.ndim > 1:
                raise ValueError(
                    "HSDP (`fully_shard` on a 2-D mesh) has an all-reduce that a retry would hang. "
                    "Shard over a 1-D mesh."
                )
            require_all_ranks(group.mesh_info.mesh.size(), "fully_shard")
        self._shards = [p.sharded_param for group in self._groups for p in group.fsdp_params]
        require_shared(list(model.parameters()), self._shards)
        super().__init__(model, Peers())

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        own = [(g, name, getattr(g, name)) for g in self._groups for name in _COLLECTIVES]
        try:
            for place, (group, name, collective) in enumerate(own, start=2):
                setattr(group, name, _Voted(collective, self.peers, place))
            yield
        finally:
            for group, name, collective in own:
                setattr(group, name, collective)

    def agree_on(self, plan: Plan) -> Plan:
        parts, recompute = self.peers.vote(*plan)
        return Plan(parts, bool(recompute))

    def reset(self) -> None:
        if self._root._get_fsdp_state()._is_root:  # None until the first forward pass.
            self._root.reset_iter_state()
        # torch leaves these behind, and would add them to the next attempt's gradients.
        for parameter in (p for group in self._groups for p in group.fsdp_params):
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None

    def reduce(self, leaves: list[Tensor]) -> None:
        # Backward has reduced the shards already.
        unsharded = [leaf for leaf in leaves if not isinstance(leaf, DTensor)]
        require_shared([leaf for leaf in unsharded if leaf.grad is not None], [])
