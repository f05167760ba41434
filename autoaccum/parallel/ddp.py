"""How a model is spread over ranks: not at all, replicated by DDP, or sharded by FSDP2."""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoaccum.internals.modes import with_gradients
from autoaccum.layers.batchnorm import wrapped_forward
from autoaccum.memory.base import Memory
from autoaccum.memory.oom import outlasting_oom
from autoaccum.parallel.consensus import Peers, Strategy, known_to_all
from autoaccum.planning.policy import Split

_CHANGED = "Parameters were frozen or unfrozen after DDP was set up. Wrap the model again."


class Ranks:
    """One process with the whole model."""

    sharded = False  # Whether a forward or backward pass needs all the ranks at once.
    memory: Memory  # Of this rank's device, once the workspace has found it.

    def __init__(self, model: nn.Module, peers: Strategy) -> None:
        self.model = model  # What `compute_loss` is given.
        self.peers = peers
        self._synced = [m for m in model.modules() if isinstance(m, nn.SyncBatchNorm)]
        self.refuse_synced_layers()

    def refuse_synced_layers(self) -> None:
        if self.peers.size > 1 and any(layer.training for layer in self._synced):
            raise ValueError(
                "SyncBatchNorm communicates in forward, and would hang ranks whose splits differ. "
                "Keep plain BatchNorm and pass `batchnorm_group=`."
            )

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the micro-batches of a step."""
        return contextlib.nullcontext()

    def agree_on(self, plan: Split) -> Split:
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
        if ddp._delay_all_reduce_params or ddp.mixed_precision or ddp._use_python_reducer:
            raise ValueError(
                "DDP's `delay_all_reduce_named_params`, `mixed_precision` and Python reducer "
                "communicate during backward, where a retry would hang. Leave them out."
            )
        super().__init__(ddp.module if isinstance(ddp, HiddenDDP) else ddp, Peers())
        self._adopt(ddp)
        if len(self._trained) != ddp._get_ddp_logging_data()["num_parameter_tensors"]:
            raise ValueError(_CHANGED)

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        self.refuse_synced_layers()
        return wrapped_forward([self._ddp], lambda ddp, _, *args, **kw: ddp.module(*args, **kw))

    def protect_gradients(self) -> None:
        if self._ddp.gradient_as_bucket_view:
            for parameter in self._trained:
                if parameter.grad is not None:
                    parameter.grad = outlasting_oom(parameter.grad.clone)

    def reduce(self, leaves: list[Tensor]) -> None:
        trained = _trained_by(self._ddp)
        changed = list(map(id, trained)) != list(map(id, self._trained))
        if changed and not isinstance(self._ddp, HiddenDDP):
            raise ValueError(_CHANGED)
        require_shared([p for p in leaves if isinstance(p, nn.Parameter)], trained)
        unused = {index for index, p in enumerate(trained) if p.grad is None}
        for parameter in (trained[index] for index in unused):
            parameter.grad = outlasting_oom(partial(self._zeros_for, parameter))
        self.memory.leave_room()
        if self.peers.vote(len(unused), place=-len(trained))[0]:
            unused = set.intersection(*self.peers.gather(unused))
        try:
            if changed:
                self._adopt(HiddenDDP(self.model))
            self._run_reducer()
        except BaseException as error:
            raise known_to_all(error) from None  # The others are inside it, and cannot hear a vote.
        for index in unused:
            trained[index].grad = None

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


def require_all_ranks(size: int, name: str) -> None:
    if size != torch.distributed.get_world_size():
        raise ValueError(
            f"{name} over a part of the ranks (tensor or pipeline parallelism) cannot be retried "
            "safely. Use it over the whole default process group."
        )


def require_shared(leaves: list[Tensor], shared: list[Any]) -> None:
    known = set(map(id, shared))
    for leaf in leaves:
        if leaf.requires_grad and id(leaf) not in known:
            raise ValueError(
                f"A parameter of shape {tuple(leaf.shape)} is trained but not shared between the "
                "ranks. Make it a trainable part of the model before the model is wrapped."
            )
