"""Finds BatchNorm layers that a split would affect, and makes them normalise fixed groups."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from autoaccum import _torch
from autoaccum._torch import wrapped_forward
from autoaccum.batch.split import count_groups
from autoaccum.layers import compiled_norm
from autoaccum.layers.ghost_norm import GhostNorm
from autoaccum.loss.deterministic import Deterministic

_FEW_GROUPS = 4  # Up to here, a call for each takes no more operators than GhostNorm.


def uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)


def keeps_statistics(module: nn.Module) -> bool:
    """Whether it averages over its samples into buffers, as an InstanceNorm may."""
    return isinstance(module, _NormBase) and module.training and module.track_running_stats


class GroupedBatchNorm:
    """Normalises each `group` samples on their own, in order, wherever the batch is cut."""

    def __init__(self, group: int, running_samples: Callable[[], int]) -> None:
        self.group, self._running_samples = group, running_samples
        self._key = compiled_norm.register(self)
        self._bind = functools.cache(functools.partial)

    @contextlib.contextmanager
    def applied(self, modules: list[nn.Module], lasting: bool = True) -> Iterator[None]:
        """Nothing is kept of modules that are not `lasting`."""
        bind = self._bind if lasting else _closure
        layers = list(filter(uses_batch_statistics, modules))
        del modules  # Some may be built for a single call.
        plain, custom = list(filter(_is_plain, layers)), [m for m in layers if not _is_plain(m)]
        with (
            wrapped_forward(plain, self._all_at_once, bind),
            wrapped_forward(custom, self._one_by_one, bind),
        ):
            yield

    def blocks(self, rows: int, layer: object = "a BatchNorm layer") -> list[tuple[int, int]]:
        """The groups and rows of each run of equal groups: two runs if the last group differs."""
        samples = self._running_samples()
        groups = count_groups(samples, self.group)
        if groups == 1:
            return [(1, rows)]
        if rows % samples:  # Not `divmod`, which cannot be compiled for a size that varies.
            raise ValueError(
                f"`batchnorm_group` cannot tell which of the {rows} rows that reach {layer} "
                f"belong to which of {samples} samples. Leave it out, or freeze that layer."
            )
        if samples % self.group == 0:
            return [(groups, rows)]
        most = (groups - 1) * self.group * (rows // samples)
        return [(groups - 1, most), (1, rows - most)]

    def _one_by_one(self, layer: Any, forward: Callable[..., Tensor], inputs: Tensor) -> Tensor:
        blocks = self.blocks(len(inputs), layer)
        sizes = [rows // groups for groups, rows in blocks for _ in range(groups)]
        return _joined([forward(part) for part in _parts(inputs, sizes)])

    def _all_at_once(self, layer: Any, forward: Callable[..., Tensor], inputs: Tensor) -> Tensor:
        if not uses_batch_statistics(layer) or _needs_own_forward(inputs):
            return self._one_by_one(layer, forward, inputs)
        layer._check_input_dim(inputs)
        buffers = _buffers(layer) if layer.training and layer.track_running_stats else []
        settings = layer.weight, layer.bias, buffers, layer.momentum, layer.eps
        if torch.compiler.is_compiling():
            outputs, _, updated = compiled_norm.normalise(inputs, *settings, self._key)
            for buffer, value in zip(buffers, updated, strict=True):
                buffer.copy_(value.detach())
            return outputs
        blocks = self.blocks(len(inputs), layer)
        if blocks[0][0] <= _FEW_GROUPS:
            return self._one_by_one(layer, forward, inputs)
        parts = _parts(inputs, [rows for _, rows in blocks])
        return _joined(
            [
                forward(part) if groups == 1 else GhostNorm.apply(part, *settings, groups)
                for (groups, _), part in zip(blocks, parts, strict=True)
            ]
        )


def _closure(wrapper: Callable[..., Any], *bound: Any) -> Callable[..., Any]:
    """Compiled code knows a function by its code, so unlike a `partial` it need not be kept."""
    return lambda *args, **kwargs: wrapper(*bound, *args, **kwargs)


def _parts(inputs: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    # Not slices, each of which would make a gradient as large as the whole input.
    return [inputs] if len(sizes) == 1 else inputs.split(sizes)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _buffers(layer: Any) -> list[Tensor]:
    return [layer.running_mean, layer.running_var, layer.num_batches_tracked]


def _is_plain(layer: Any) -> bool:
    """Whether the layer's forward is torch's own, and it has every buffer that it tracks."""
    return (
        type(layer).forward is _BatchNorm.forward
        and "forward" not in vars(layer)
        and not (layer.track_running_stats and any(b is None for b in _buffers(layer)))
    )


def _needs_own_forward(inputs: Tensor) -> bool:
    return (
        # It looks for `functional.batch_norm`. First, since compiled it mixes up attributes.
        any(isinstance(mode, Deterministic) for mode in _torch.current_modes())
        or inputs.numel() == 0
        or inputs.device.type not in ("cpu", "cuda")  # Other kernels may save other statistics.
        # GhostNorm has no rules for `torch.func` or forward-mode differentiation.
        or _torch.is_transforming()
    )
