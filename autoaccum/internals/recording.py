"""Changes what a forward pass keeps, for graphs that will be read rather than run."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_IN_PLACE = {
    *(Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_, Tensor.neg_),
    *(Tensor.__iadd__, Tensor.__isub__, Tensor.__imul__, Tensor.__itruediv__),
}
_SIGNS = {"add": 1, "add_": 1, "__rsub__": 1, "sub": -1, "sub_": -1}


def graph_without_activations() -> contextlib.AbstractContextManager[Any]:
    """Builds a graph that can be read but not run, in little more memory than `no_grad`."""

    def unpack(saved: Tensor | None) -> Tensor:
        if saved is None:
            raise RuntimeError("This activation was dropped by saved tensor hooks.")
        return saved

    return torch.autograd.graph.saved_tensors_hooks(
        lambda t: None if t.requires_grad and t.numel() != 1 else t.detach(), unpack
    )


def lacks_activations(error: BaseException) -> bool:
    return "saved tensor hooks" in str(error)  # torch.func's words, and ours.


class Recorder(TorchFunctionMode):
    """Notes the value of each scalar in the graph, which the graph itself does not keep."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Any, Any] = {}
        self.dtypes: set[torch.dtype] = set()  # A model may autocast inside its own forward.

    def paused(self, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A wrapper for the forward of a module that makes no term of the loss."""
        if (
            torch.compiler.is_compiling()
            or torch.overrides._get_current_function_mode() is not self
        ):
            return forward(*args, **kwargs)
        with torch.overrides._pop_mode_temporarily():
            return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        if func in _IN_PLACE and (node := getattr(args[0], "grad_fn", None)) in self.values:
            self.values[node] = self.values[node].clone()  # As in `loss += other`.
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            return result
        if result.grad_fn is not None:
            self.dtypes.add(result.dtype)
            if result.numel() == 1:
                self.values[result.grad_fn] = result.detach()
                if sign := _SIGNS.get(getattr(func, "__name__", "")):
                    is_number = isinstance(args[-1], int | float) and not kwargs
                    self.values[result.grad_fn, "constant"] = sign * args[-1] if is_number else 0
        return result
