"""How a model is spread over ranks: not at all, replicated by DDP, or sharded by FSDP2."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoaccum.memory.policy import Plan
from autoaccum.step.batchnorm import wrapped_forward
from autoaccum.step.peers import Peers, Solo, known_to_all


class Ranks:
    """One process with the whole model."""

    sharded = False  # Whether a forward or backward pass needs all the ranks at once.

    def __init__(self, model: nn.Module, peers: Solo) -> None:
        self.model = model  # What `compute_loss` is given.
        self.peers = peers

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the micro-batches of a step."""
        return contextlib.nullcontext()

    def agree_on(self, plan: Plan) -> Plan:
        return plan

    def reset(self) -> None:
        """Forgets a forward or backward pass that was not completed."""

    def protect_gradients(self) -> None:
        """Moves earlier gradients out of any buffer that the next reduction overwrites."""

    def reduce(self, leaves: list[Tensor]) -> None:
        """Replaces each gradient by its mean over the ranks."""


class HiddenDDP(DistributedDataParallel):
    """The Trainer's own wrapper, which the user's code never sees."""


class Replicated(Ranks):
    """DDP communicates even in forward, so micro-batches bypass it and it reduces once."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        require_all_ranks(ddp.process_group.size(), "DistributedDataParallel")
        if getattr(ddp, "_delay_all_reduce_params", None) or ddp.mixed_precision is not None:
            raise ValueError(
                "DDP's `delay_all_reduce_named_params` and `mixed_precision` communicate during "
                "backward, where a retry would hang. Leave them out."
            )
        super().__init__(ddp.module if isinstance(ddp, HiddenDDP) else ddp, Peers())
        self._ddp = ddp
        self._trained = self._find_trained()
        self._sparse = {id(m.weight) for m in ddp.modules() if getattr(m, "sparse", None) is True}
        self._primed = not ddp.static_graph

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        return wrapped_forward([self._ddp], lambda ddp, _, *args, **kw: ddp.module(*args, **kw))

    def protect_gradients(self) -> None:
        if self._ddp.gradient_as_bucket_view:
            for parameter in self._trained:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.clone()

    def reduce(self, leaves: list[Tensor]) -> None:
        require_shared(leaves, self._trained)
        if len(self._find_trained()) != len(self._trained):
            raise ValueError(
                "Parameters were frozen after DDP was set up. Wrap the model again, or make a new "
                "Trainer."
            )
        unused = {index for index, p in enumerate(self._trained) if p.grad is None}
        for parameter in (self._trained[index] for index in unused):
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if id(parameter) in self._sparse else zeros
        if self.peers.vote(len(unused))[0]:
            unused = set.intersection(*self.peers.gather(unused))
        try:
            self._run_reducer()
        except BaseException as error:
            raise known_to_all(error) from None  # The others are inside it, and cannot hear a vote.
        for index in unused:
            self._trained[index].grad = None

    def _run_reducer(self) -> None:
        """Drives DDP's own reducer, so that its buckets and the user's hooks still apply."""
        ddp = self._ddp
        if not self._primed:  # A static graph's first reduction only records the order.
            self._primed = True
            grads = [parameter.grad for parameter in self._trained]
            for parameter in self._trained:
                parameter.grad = torch.zeros_like(parameter)
            self._run_reducer()
            for parameter, grad in zip(self._trained, grads, strict=True):
                parameter.grad = grad
        ddp.require_forward_param_sync = True
        synced, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, True
        vars(ddp)["_run_ddp_forward"] = lambda *_: _Touch.apply(*self._trained)
        try:
            DistributedDataParallel.forward(ddp, None).backward()
        finally:
            del vars(ddp)["_run_ddp_forward"]
            ddp.require_backward_grad_sync = synced

    def _find_trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._ddp.parameters() if parameter.requires_grad]


class _Touch(torch.autograd.Function):
    """Fires the parameters' gradient hooks without adding to their gradients."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.parameters = len(parameters)
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.parameters


def require_all_ranks(size: int, name: str) -> None:
    if size != torch.distributed.get_world_size():
        raise ValueError(
            f"{name} over a part of the ranks (tensor or pipeline parallelism) cannot be retried "
            "safely. Use it over the whole default process group."
        )


def require_shared(leaves: list[Tensor], shared: list[Any]) -> None:
    known = set(map(id, shared))
    for leaf in leaves:
        if isinstance(leaf, nn.Parameter) and leaf.requires_grad and id(leaf) not in known:
            raise ValueError(
                f"A parameter of shape {tuple(leaf.shape)} is trained but not shared between the "
                "ranks. Make it a trainable part of the model before the model is wrapped."
            )
