"""Compares gradients without keeping them, against a measure of what rounding alone can do."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autoaccum.counts import Number
from autoaccum.internals import engine
from autoaccum.memory.tracker import local_part
from autoaccum.rollback.gradients import Gradients

WIDTH = 61  # A prime, so that the folds do not line up with classes, whose gradients cancel.
_MARGIN = 3  # On the measured noise.
_BLIND = 0.2  # With more noise than this, agreement means nothing.
_LEAST = {torch.float64: 1e-11, torch.float32: 1e-6}
_TF32 = 1e-3
_SUMS = {
    *("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "einsum", "embedding", "layer_norm"),
    *("conv1d", "conv2d", "conv3d", "lstm", "gru", "multi_head_attention_forward"),
}

Sketch = dict[int, Tensor]  # By the id of a leaf, or any other number.


def fold(tensor: Tensor, rows: int = 1) -> Tensor:
    """A linear map of each row to `WIDTH` numbers, which keeps relative errors about the same."""
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        places = tensor.indices().sum(0).to(tensor.dtype).cos()
        tensor = torch.tensordot(places, tensor.values(), 1)
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(rows, -1)
    dtype = torch.float64 if flat.dtype is torch.float64 else torch.float32
    full, rest = divmod(flat.shape[1], WIDTH)
    tail = functional.pad(flat[:, full * WIDTH :], (0, WIDTH - rest))
    if not full:
        return tail.to(dtype)
    return flat[:, : full * WIDTH].reshape(rows, full, WIDTH).sum(1, dtype=dtype) + tail


def sketch_gradient(
    seeds: list[tuple[Any, Number]], leaves: Iterable[Tensor], retain_graph: bool = False
) -> Sketch:
    """What a backward pass adds to each of `leaves`, which are left as they were."""
    with torch._C.DisableTorchFunction():  # Modes are for the backward pass alone.
        gradients = Gradients(leaves)
    try:
        if seeds:
            grads = [engine.seed_for(root, value) for root, value in seeds]
            engine.backward([root for root, _ in seeds], grads, retain_graph)
        with torch._C.DisableTorchFunction():
            found = ((key, leaf.grad) for key, leaf in gradients.leaves.items())
            return {key: fold(local_part(grad)) for key, grad in found if grad is not None}
    finally:
        with torch._C.DisableTorchFunction():
            gradients.roll_back()


def added(sketches: Iterable[Sketch]) -> Sketch:
    total: Sketch = {}
    for sketch in sketches:
        for key, values in sketch.items():
            total[key] = total[key] + values if key in total else values
    return total


def squared_distance(first: Mapping[int, Tensor], second: Mapping[int, Tensor]) -> float:
    gaps = [(first.get(key, 0) - second.get(key, 0)).flatten() for key in {*first, *second}]  # type: ignore[union-attr]
    by_device: dict[torch.device, list[Tensor]] = {}
    for gap in gaps:
        by_device.setdefault(gap.device, []).append(gap)
    return sum(float(torch.cat(g).cpu().double().square().sum()) for g in by_device.values())


class Agreement(NamedTuple):
    """Sizes of a gradient, of its difference from another, and of what rounding makes of it."""

    size: float
    gap: float
    noise: float

    @classmethod
    def of(
        cls,
        size: float,
        gap: float,
        dtypes: Iterable[torch.dtype],
        noise: Callable[[], float],
        parts: float = 0.0,
    ) -> "Agreement":
        """Measures the noise only if the gap is too wide to be passed without. `parts` is the
        size of what was added up, which may have cancelled."""
        least = max(size, parts if parts < math.inf else 0.0) * max(
            map(_least_rounding, dtypes), default=0.0
        )
        if gap <= least or not math.isfinite(size):
            return cls(size, gap, least / _MARGIN)
        return cls(size, gap, max(least / _MARGIN, noise()))

    @property
    def error(self) -> float:
        return self.gap / self.size if self.size else math.inf if self.gap else 0.0

    @property
    def differs(self) -> bool:
        """Never where the reference is NaN, and always where only the other one is."""
        is_sound = math.isfinite(self.size) and math.isfinite(self.noise)
        return is_sound and not self.gap <= _MARGIN * self.noise

    @property
    def confirms(self) -> bool:
        return not self.differs and self.noise < _BLIND * self.size < math.inf


def _least_rounding(dtype: torch.dtype) -> float:
    return _LEAST.get(dtype) or (torch.finfo(dtype).eps if dtype.is_floating_point else 0.0)


class Jitter(TorchFunctionMode):
    """Moves the results of long sums by as much as another order of adding would.

    A `coarse` one moves them further, so that it flips every ReLU that rounding might.
    """

    def __init__(self, coarse: bool) -> None:
        super().__init__()
        self._least = 1e-5 if coarse else 1e-6
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (name := getattr(func, "__name__", None)) not in _SUMS:
            return result
        if isinstance(result, tuple):
            return (self._moved(result[0], name), *result[1:])
        return self._moved(result, name)

    def _moved(self, result: Any, name: str) -> Any:
        if type(result) is not Tensor or not result.is_floating_point() or result.is_sparse:
            return result
        share = 1e-14 if result.dtype is torch.float64 else torch.finfo(result.dtype).eps
        if result.dtype is torch.float32:
            by_cudnn = name.startswith(("conv", "lstm", "gru"))
            in_tf32 = by_cudnn or torch.backends.cuda.matmul.fp32_precision == "tf32"
            share = _TF32 if result.is_cuda and in_tf32 else self._least
        if (device := result.device) not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        # Only towards zero, so that a probability stays one.
        scale = torch.empty_like(result).uniform_(1 - share, 1, generator=self._generators[device])
        return result * scale
