"""DDP communicates even in forward, so micro-batches bypass it and it reduces once."""

import contextlib
import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoaccum._torch import with_gradients, wrapped_forward
from autoaccum.distributed.strategy import Distributed, Strategy, known_to_all, require_shared
from autoaccum.memory.oom import outlasting_oom

_CHANGED = "Parameters were frozen or unfrozen after DDP was set up. Wrap the model again."


class HiddenDDP(DistributedDataParallel):
    """The Trainer's own wrapper, which the user's code never sees."""


class _OneReplica(Strategy):
    """A rank that runs its copy of the model by itself."""

    def __init__(self, replicated: Strategy) -> None:
        self._replicated, self.memory = replicated, replicated.memory

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        return self._replicated.stepping()


class Replicated(Distributed):
    def __init__(self, ddp: DistributedDataParallel) -> None:
        super().__init__(ddp.process_group)
        self._adopt(ddp)
        if len(self._trained) != ddp._get_ddp_logging_data()["num_parameter_tensors"]:
            raise ValueError(_CHANGED)

    def unwrap(self, model: nn.Module) -> nn.Module:
        return model.module if isinstance(model, HiddenDDP) else model

    @property
    def lockstep(self) -> Strategy:
        return _OneReplica(self)

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        return wrapped_forward([self._ddp], lambda ddp, _, *args, **kw: ddp.module(*args, **kw))

    def protect_gradients(self) -> None:
        if self._ddp.gradient_as_bucket_view:
            for parameter in self._trained:
                if parameter.grad is not None:
                    parameter.grad = outlasting_oom(parameter.grad.clone)

    def prepare_reduction(self, leaves: list[Tensor]) -> None:
        trained = _trained_by(self._ddp)
        self._has_changed = list(map(id, trained)) != list(map(id, self._trained))
        if self._has_changed and not isinstance(self._ddp, HiddenDDP):
            raise ValueError(_CHANGED)
        require_shared([p for p in leaves if isinstance(p, nn.Parameter)], trained)
        self._unused = [index for index, p in enumerate(trained) if p.grad is None]
        for parameter in (trained[index] for index in self._unused):
            parameter.grad = outlasting_oom(partial(self._zeros_for, parameter))
        self.memory.leave_room()
        self._mark = zlib.crc32(repr((len(trained), self._unused)).encode())

    def reduce(self) -> None:
        shares = [(len(_trained_by(self._ddp)) if self._marks_differ else 0, self._unused)]
        if self._marks_differ:
            shares = self.gather(shares[0])
            if len({trained for trained, _ in shares}) > 1:
                raise known_to_all(ValueError("The ranks train different parameters."))
        try:
            if self._has_changed:
                self._adopt(HiddenDDP(self._ddp.module))
            self._run_reducer()
        except BaseException as error:
            raise known_to_all(error) from None  # The others are inside it, and cannot hear a vote.
        for index in set(self._unused).intersection(*(unused for _, unused in shares)):
            self._trained[index].grad = None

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
