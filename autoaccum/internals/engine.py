"""Runs and walks autograd graphs. The engine's private names are used only here."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from autoaccum.counts import Number

_C: Any = torch._C
nodes_made = _C._autograd._get_sequence_nr  # So far, by this thread.
is_accumulating = torch.autograd._is_checkpoint_valid  # In `backward()`, not in `autograd.grad`.


def is_in_backward() -> bool:
    return _C._current_graph_task_id() >= 0


def is_transforming() -> bool:
    """Inside `torch.func` or forward-mode differentiation."""
    return _C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def seed_for(root: GradientEdge | Tensor, value: Number) -> Tensor:
    """The gradient `value`, in the form that a backward pass from `root` needs."""
    like = root if isinstance(root, Tensor) else root.node._input_metadata[root.output_nr]
    if type(value) is not float and isinstance(value, Tensor):
        # The engine casts it to the root's type.
        seed = value if value.device == like.device else value.to(like.device)
        return seed.reshape(like.shape) if like.shape else seed
    dtype = torch.float64 if like.dtype is torch.float64 else torch.float32
    return torch.full(like.shape, value, dtype=dtype, device=like.device)


def backward(roots: list[Any], grads: list[Tensor], retain_graph: bool = False) -> None:
    """`torch.autograd.backward` without its checks, which cost as much as a small layer."""
    if any(type(root) not in (Tensor, GradientEdge) for root in roots):
        torch.autograd.backward(roots, grads, retain_graph)
    else:
        torch.autograd.graph._engine_run_backward(
            *(tuple(roots), tuple(grads), retain_graph, False, ()),
            allow_unreachable=True,
            accumulate_grad=True,
        )


def nodes_of(roots: list[Any]) -> list[Any]:
    """Every node that a backward pass from these tensors or edges would run."""
    firsts = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    nodes = [node for node in dict.fromkeys(firsts) if node is not None]
    seen = {None, *nodes}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def leaves_in(nodes: list[Any]) -> list[Tensor]:
    kind = _C._functions.AccumulateGrad
    return [node.variable for node in nodes if type(node) is kind]


def leaves_of(root: Tensor) -> list[Tensor]:
    """Every tensor whose `.grad` a backward pass from `root` would add to."""
    return [root] if root.is_leaf else leaves_in(nodes_of([root]))


def number_of(node: Any) -> int:
    """Its place in the count of `nodes_made`. A leaf's is beyond them all."""
    return node._sequence_nr()


def fingerprint(nodes: list[Any]) -> int:
    """Tells graphs of different operators apart, and is the same in every process."""
    return _fingerprint(tuple(map(type, nodes)))


@functools.lru_cache(maxsize=16)
def _fingerprint(kinds: tuple[type, ...]) -> int:
    return zlib.crc32(" ".join(map(_name_of, kinds)).encode())


def _name_of(kind: type) -> str:
    """With its number for a compiled graph, since those all have one name."""
    return f"{kind.__name__}{getattr(getattr(kind, '_forward_cls', None), '_aot_id', '')}"


def needed_inputs(ctx: Any) -> Iterator[bool]:
    """For each tensor that a Function took, whether the running pass wants its gradient."""
    for node, _ in ctx.next_functions:
        try:
            is_needed = node is not None and _C._will_engine_execute_node(node)
        except RuntimeError:  # It declines to answer for a leaf that `autograd.grad` was given.
            is_needed = True
        yield is_needed


def when_gradient_is_read(tensor: Tensor, callback: Callable[[], None]) -> None:
    """Calls back from a pass that may hand the gradient of `tensor` to the user's code."""

    def hook(_: Tensor | None) -> None:
        is_target = not any(needed_inputs(_C._current_autograd_node()))  # The pass ends here.
        if is_target or not is_accumulating() or len(handle.hooks_dict_ref() or ()) > 1:
            callback()

    handle = tensor.register_hook(hook)


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def own_saved_tensors() -> contextlib.AbstractContextManager[Any]:
    """Keeps activations as usual, also inside `checkpoint` or a graph that keeps none."""
    if not has_saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
