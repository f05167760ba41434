"""Takes randomness and BatchNorm out of a pass, so that two passes can be compared."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from autoaccum import _torch

_DROPOUTS = {
    *(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(functional.alpha_dropout, functional.feature_alpha_dropout, torch.dropout),
}
_NOISES: dict[Any, Any] = {
    torch.rand: torch.zeros,
    torch.randn: torch.zeros,
    torch.rand_like: torch.zeros_like,
    torch.randn_like: torch.zeros_like,
}
_FILLS = (Tensor.normal_, Tensor.exponential_)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_CHANGED = {
    *(*_DROPOUTS, *_NOISES, *_FILLS, *_RECURRENT, Tensor.uniform_, torch.randint, torch.normal),
    *(torch.randint_like, functional.gumbel_softmax),
    *(torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_, torch.multinomial, Tensor.multinomial),
    *(functional.scaled_dot_product_attention, functional.multi_head_attention_forward),
    functional.batch_norm,
}
_LEVEL = 0.5  # What a uniform or normal draw gives.


class Deterministic(TorchFunctionMode):
    """Covers the common sources of randomness: dropout is off, and every draw is a constant."""

    def __init__(self, randomness: bool = True) -> None:
        super().__init__()
        self._randomness = randomness
        # If the loss switches one of these to training, the step has not planned for it.
        modules = _torch.thread.model.modules() if _torch.thread.model else ()
        layers = (module for module in modules if isinstance(module, _BatchNorm))
        self._frozen = {id(m) for m in layers if not m.training and m.running_mean is not None}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _CHANGED:
            return func(*args, **(kwargs or {}))
        kwargs = dict(kwargs or {})
        if func is functional.batch_norm and kwargs["training"] and _in_layer(self._frozen):
            # Each sample by itself, since running statistics may let the activations explode.
            inputs = args[0]
            outputs = functional.layer_norm(inputs, inputs.shape[1:])
            zeros = outputs.new_zeros(inputs.shape[1], dtype=getattr(args[1], "dtype", None))
            return func(outputs, zeros, zeros + 1, **(kwargs | {"training": False}))
        if self._randomness:
            return _without_randomness(func, args, kwargs)
        return func(*args, **kwargs)


def _in_layer(frozen: set[int]) -> bool:
    """A layer gets its whole batch anyway. A loss that calls `batch_norm` couples samples."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "forward":
        frame = frame.f_back
    layer = frame and frame.f_locals.get("self")
    return isinstance(layer, _BatchNorm) and id(layer) not in frozen


def _whole_number(func: Any, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
    kwargs.pop("generator", None)
    if func is torch.randint:
        fill, shape = torch.full, kwargs.pop("size") if "size" in kwargs else args.pop()
    else:
        fill, shape = torch.full_like, args.pop(0)  # type: ignore[assignment]
    bounds = [*args, *(kwargs.pop(name) for name in ("low", "high") if name in kwargs)]
    low, high = bounds if len(bounds) == 2 else (0, bounds[0])
    return fill(shape, low + int(_LEVEL * (high - low)), **kwargs)


def _without_randomness(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in _DROPOUTS:
        return args[0]
    if func in _NOISES:
        kwargs.pop("generator", None)
        return _NOISES[func](*args, **kwargs) + _LEVEL
    if func in _FILLS:
        return args[0].fill_(_LEVEL)
    if func is Tensor.uniform_ and not kwargs.keys() - {"generator"}:
        low, high = (args[1] if args[1:] else 0), (args[2] if args[2:] else 1)
        return args[0].fill_(low + _LEVEL * (high - low))
    if func in (torch.randint, torch.randint_like):
        return _whole_number(func, list(args), kwargs)
    if func is torch.normal:
        kwargs.pop("generator", None)
        named = [kwargs.pop(name) for name in ("mean", "std", "size") if name in kwargs]
        given: list[Any] = [*args, *named]
        given += [1.0] * (len(given) == 1)
        mean, std, *size = given
        value = mean + _LEVEL * std
        return torch.full(size[0], float(value), **kwargs) if size else value.detach()
    if func is functional.gumbel_softmax:
        soft = (args[0] / kwargs["tau"]).softmax(kwargs["dim"])
        hard = (soft == soft.amax(kwargs["dim"], keepdim=True)).to(soft.dtype)
        return hard - soft.detach() + soft if kwargs["hard"] else soft
    if func in (torch.bernoulli, Tensor.bernoulli) and len(args) == 1:
        return (args[0] > _LEVEL).to(args[0].dtype)
    if func in (torch.multinomial, Tensor.multinomial) and args[1:2] == (1,):
        shares = args[0].cumsum(-1)
        return (shares <= _LEVEL * shares[..., -1:]).sum(-1, keepdim=True)
    if func in _RECURRENT:
        args = [0.0 if isinstance(arg, float) else arg for arg in args]  # Only dropout is one.
    if func is Tensor.bernoulli_:
        return args[0].fill_(1)
    if func is functional.scaled_dot_product_attention:
        if len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        kwargs.pop("dropout_p", None)
    elif func is functional.multi_head_attention_forward:
        kwargs["training"] = False
    return func(*args, **kwargs)
