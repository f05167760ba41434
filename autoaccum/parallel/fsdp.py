"""FSDP2 communicates inside forward and backward, so the ranks vote before each collective."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule
from torch.distributed.tensor import DTensor

from autoaccum.batch.containers import on_host
from autoaccum.batch.merge import join_batches
from autoaccum.batch.split import Batch, BatchReader
from autoaccum.counts import Number
from autoaccum.parallel.consensus import Distributed, require_all_ranks, require_shared
from autoaccum.parallel.pooling import first_few, gather_offers
from autoaccum.parallel.strategy import Failure, Strategy
from autoaccum.planning.plan import Plan
from autoaccum.planning.policy import Split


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
    why_not_whole = "Under FSDP2 it cannot run on the whole batch. Use DDP"

    def __init__(self, model: nn.Module) -> None:
        if not hasattr(FSDPModule, "reset_iter_state"):
            raise ValueError(
                f"Retrying under FSDP2 needs `FSDPModule.reset_iter_state`, which torch "
                f"{torch.__version__} lacks. Upgrade to torch 2.14, or use DDP."
            )
        if not isinstance(model, FSDPModule):
            raise ValueError(
                "The outermost module is not sharded. Call `fully_shard(model)` last, and compile "
                "with `model.compile()`."
            )
        self._root: Any = model
        states: list[Any] = [
            m._get_fsdp_state() for m in model.modules() if isinstance(m, FSDPModule)
        ]
        self._groups = list(dict.fromkeys(g for state in states for g in state._fsdp_param_groups))
        for group in self._groups:
            _require_plain_sharding(group)
        self.reset()
        shards = [p.sharded_param for group in self._groups for p in group.fsdp_params]
        require_shared(list(model.parameters()), shards)
        super().__init__(model)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        self.refuse_synced_layers()
        with contextlib.ExitStack() as stack:
            stack.callback(self.reset)  # A forward pass alone leaves the root unsharded.
            for index, group in enumerate(self._groups):
                _require_plain_sharding(group)
                stack.enter_context(self._voting(group, index))
            yield

    def alone(self, work: Any) -> None:
        return None

    def roll_call(self, batches: int | None, trains: bool, can_repeat: bool = True) -> bool:
        return super().roll_call(batches, trains, False)  # It votes too often to gain by skipping.

    def next_batch(
        self, batch: Batch | None, read: Callable[[Any], Batch]
    ) -> tuple[bool, Batch | None]:
        """Lends the ranks without data a sample, to run with a weight of zero."""
        some_have, some_lack = self.vote(batch is not None, batch is None)
        if some_have and some_lack:
            offer = []
            if batch is not None:
                offer = [on_host(batch.take(batch.cut(1 if batch.refusal else batch.samples)[0]))]
            offers = self.gather(offer)
            if batch is None:
                batch = read(next(filter(None, offers))[0])
                batch.borrowed = True
        return bool(some_have), batch

    def agree_on(self, split: Split) -> Split:
        return Split(*self.vote(*split))

    def padded(self, plan: Plan) -> Plan:
        return plan._replace(idle=plan.split.parts - len(plan.rows))

    def common(self, guess: Number) -> Number:
        return max(self.gather(float(guess)))

    def samples_to_check(
        self, batch: Batch | None, size: int, reader: BatchReader
    ) -> tuple[Batch | None, int]:
        """The same on all ranks."""
        offers = gather_offers(self, batch, size)
        if not (chosen := first_few(offers, reader)):
            return None, 0
        batch = join_batches(reader, chosen) or max(chosen, key=lambda other: other.samples)
        return batch, min(offer.size for offer in offers if offer)

    def is_retry(self, failure: Failure) -> bool:
        return failure.out_of_memory

    def prepare_to_save(self) -> None:
        self.memory.leave_room(always=True)  # Shards are saved through collectives of other kinds.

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


def _require_plain_sharding(group: Any) -> None:
    if group.mesh_info.replicate_mesh_dim is not None:
        raise ValueError(
            "HSDP (`fully_shard` on a 2-D mesh) and `replicate` have an all-reduce that a retry "
            "would hang. Shard over a 1-D mesh, or use DistributedDataParallel."
        )
    require_all_ranks(group.mesh_info.mesh.size(), "fully_shard")
    if isinstance(group.offload_policy, CPUOffloadPolicy):
        raise ValueError(
            "CPUOffloadPolicy hides the device whose memory must be managed. Leave it out."
        )
    if not group.reduce_grads or group.gradient_divide_factor is not None:
        raise ValueError(
            "`set_requires_gradient_sync(False)` and `set_gradient_divide_factor` would give wrong "
            "gradients. Leave them out: micro-batches and ranks are weighted for you."
        )
