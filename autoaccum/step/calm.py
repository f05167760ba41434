"""Takes chance and BatchNorm out of a forward pass, so that two passes can be compared."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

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


class Calm(TorchFunctionMode):
    """Covers the common sources of chance. Callers repeat a pass to find the rest."""

    def __init__(self, chance: bool = True, batchnorm: bool = True) -> None:
        super().__init__()
        self._chance = chance
        self._batchnorm = batchnorm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if self._batchnorm and func is functional.batch_norm:
            inputs, mean, variance = args
            if mean is None:
                mean, variance = (inputs.new_full(inputs.shape[1:2], fill) for fill in (0, 1))
            return func(inputs, mean, variance, **(kwargs | {"training": False}))
        return (_without_chance if self._chance else _call)(func, args, kwargs)


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _without_chance(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in _DROPOUTS:
        return args[0]
    if func in _NOISES:
        kwargs.pop("generator", None)
        return _NOISES[func](*args, **kwargs) + 0.5
    if func is torch.randint and (len(args) > 1 or "size" in kwargs) and args:
        kwargs.pop("generator", None)
        *bounds, size = (*args, kwargs.pop("size")) if "size" in kwargs else args
        low, high = bounds if len(bounds) == 2 else (0, bounds[0])
        return torch.full(size, (low + high) // 2, **kwargs)
    if func in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
        args = [0.0 if isinstance(arg, float) else arg for arg in args]  # Only dropout is one.
    if func is torch.Tensor.bernoulli_:
        return args[0].fill_(1)
    if func is functional.scaled_dot_product_attention:
        if len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        kwargs.pop("dropout_p", None)
    elif func is functional.multi_head_attention_forward:
        kwargs["training"] = False
    return func(*args, **kwargs)
