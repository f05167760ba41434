"""DDP communicates even in forward, so micro-batches bypass it and it reduces once."""

import contextlib
import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoaccum.batch.merge import join_batches
from autoaccum.batch.split import Batch, BatchReader
from autoaccum.counts import Packed
from autoaccum.internals.modes import with_gradients, wrapped_forward
from autoaccum.memory.oom import outlasting_oom
from autoaccum.parallel.consensus import (
    MOST_NUMBERS,
    Distributed,
    require_all_ranks,
    require_shared,
)
from autoaccum.parallel.pooling import first_few, gather_offers
from autoaccum.parallel.strategy import Strategy, known_to_all

_CHANGED = "Parameters were frozen or unfrozen after DDP was set up. Wrap the model again."
_ADDING_UP = 2  # A place in the step.


class HiddenDDP(DistributedDataParallel):
    """The Trainer's own wrapper, which the user's code never sees."""


class _OneReplica(Strategy):
    """A rank that runs its copy of the model by itself."""

    def __init__(self, replicated: Strategy) -> None:
        self._replicated = replicated

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        return self._replicated.stepping()


class Replicated(Distributed):
    def __init__(self, ddp: DistributedDataParallel) -> None:
        require_all_ranks(ddp.process_group.size(), "DistributedDataParallel")
        if ddp._delay_all_reduce_params or ddp.mixed_precision or ddp._use_python_reducer:
            raise ValueError(
                "DDP's `delay_all_reduce_named_params`, `mixed_precision` and Python reducer "
                "communicate during backward, where a retry would hang. Leave them out."
            )
        super().__init__(ddp)
        self._adopt(ddp)
        if len(self._trained) != ddp._get_ddp_logging_data()["num_parameter_tensors"]:
            raise ValueError(_CHANGED)

    def unwrap(self, model: nn.Module) -> nn.Module:
        return model.module if isinstance(model, HiddenDDP) else model

    @property
    def lockstep(self) -> Strategy:
        return _OneReplica(self)

    def samples_to_check(
        self, batch: Batch | None, size: int, reader: BatchReader
    ) -> tuple[Batch | None, int]:
        """The rank's own, and then its neighbours'."""
        offers = gather_offers(self, batch, size)
        if (own := offers[self.rank]) is None or not own.is_whole:
            return batch, size
        chosen = first_few(offers[self.rank :] + offers[: self.rank], reader)
        return join_batches(reader, chosen) or batch, size

    def add_up(self, packed: Packed | None, leaves: list[Tensor] | None) -> list[Packed] | None:
        """The floats travel with a vote, and the tensors in one all-reduce on the device."""
        if packed is None or len(packed.floats) + 2 > MOST_NUMBERS:
            self.vote(place=_ADDING_UP)
            return None
        device = self.memory.device
        tensors = [tensor.to(device, torch.float64) for tensor in packed.tensors]
        sums = torch.stack(tensors) if tensors else None
        is_ready = leaves is not None and self._can_reduce_at_once(leaves)
        self.memory.leave_room()
        rows = self.ballots([packed.layout + 1, is_ready, *packed.floats], _ADDING_UP).tolist()
        if any(row[0] != packed.layout + 1 for row in rows):
            return None
        if sums is not None:
            self._ddp.process_group.allreduce([sums]).wait()
            tensors = list(sums.unbind())
        self.is_settled = self._is_reducing = all(row[1] for row in rows)
        return [Packed(packed.layout, row[2:], tensors) for row in rows]

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        self.refuse_synced_layers()
        return wrapped_forward([self._ddp], lambda ddp, _, *args, **kw: ddp.module(*args, **kw))

    def protect_gradients(self) -> None:
        if self._ddp.gradient_as_bucket_view:
            for parameter in self._trained:
                if parameter.grad is not None:
                    parameter.grad = outlasting_oom(parameter.grad.clone)

    def reduce(self, leaves: list[Tensor]) -> None:
        changed, unused = (False, set()) if self.is_settled else self._agree_to_reduce(leaves)
        try:
            if changed:
                self._adopt(HiddenDDP(self._ddp.module))
            self._run_reducer()
        except BaseException as error:
            raise known_to_all(error) from None  # The others are inside it, and cannot hear a vote.
        self._is_reducing = False
        for index in unused:
            self._trained[index].grad = None

    def _can_reduce_at_once(self, leaves: list[Tensor]) -> bool:
        """Whether `_agree_to_reduce` would find nothing to do on this rank."""
        trained = list(map(id, self._trained))
        return (
            list(map(id, _trained_by(self._ddp))) == trained
            and {id(p) for p in leaves if isinstance(p, nn.Parameter)} <= set(trained)
            and all(parameter.grad is not None for parameter in self._trained)
        )

    def _agree_to_reduce(self, leaves: list[Tensor]) -> tuple[bool, set[int]]:
        """Whether other parameters are trained now, and which of them no rank has used."""
        trained = _trained_by(self._ddp)
        changed = list(map(id, trained)) != list(map(id, self._trained))
        if changed and not isinstance(self._ddp, HiddenDDP):
            raise ValueError(_CHANGED)
        require_shared([p for p in leaves if isinstance(p, nn.Parameter)], trained)
        unused = [index for index, p in enumerate(trained) if p.grad is None]
        for parameter in (trained[index] for index in unused):
            parameter.grad = outlasting_oom(partial(self._zeros_for, parameter))
        self.memory.leave_room()
        mark = zlib.crc32(repr(unused).encode())
        highest, lowest = self.vote(mark, -mark, place=-len(trained))
        shares = [unused] if highest == -lowest else self.gather(unused)
        return changed, set(unused).intersection(*shares)

    def _adopt(self, ddp: DistributedDataParallel) -> None:
        self._ddp, self._trained = ddp, _trained_by(ddp)
        self._sparse = {id(m.weight) for m in ddp.modules() if getattr(m, "sparse", None) is True}
        if ddp.static_graph:  # Its first reduction only records the graph, and must come first.
            self.protect_gradients()
            earlier = [parameter.grad for parameter in self._trained]
            for parameter in self._trained:
                parameter.grad = self._zeros_for(parameter)
            self._run_reducer()
            for parameter, grad in zip(self._trained, earlier, strict=True):
                parameter.grad = grad

    def _zeros_for(self, parameter: Tensor) -> Tensor:
        zeros = torch.zeros_like(parameter)
        return zeros.to_sparse(1) if id(parameter) in self._sparse else zeros

    def _run_reducer(self) -> None:
        """Drives DDP's own reducer, so that its buckets and the user's hooks still apply."""
        ddp = self._ddp
        ddp.require_forward_param_sync = True
        synced, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, True
        vars(ddp)["_run_ddp_forward"] = lambda *_: _Touch.apply(*self._trained)
        try:
            with with_gradients():
                DistributedDataParallel.forward(ddp, None).backward()
        finally:
            del vars(ddp)["_run_ddp_forward"]
            ddp.require_backward_grad_sync = synced


def _trained_by(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    ignored = ddp.parameters_to_ignore
    return [
        p for name, p in ddp.module.named_parameters() if p.requires_grad and name not in ignored
    ]


class _Touch(torch.autograd.Function):
    """Fires the parameters' gradient hooks without adding to their gradients."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.parameters = len(parameters)
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.parameters
