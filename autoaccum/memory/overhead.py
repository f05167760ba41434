"""What a micro-batch costs beside its tokens, by counting the work of a few short rows.

Nothing is timed, so every run finds the same overhead, and makes the same groups.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoaccum.batch.containers import tensors_in
from autoaccum.batch.text import Padding, Trim
from autoaccum.memory.tracker import Tracker, bytes_of

_PROHIBITIVE = 2.0**40  # Tokens. Where padding costs nothing, only memory calls for a split.


class Rates(NamedTuple):
    """What a device does in a second. Rough figures will do: the best number of micro-batches
    goes with the overhead's square root, and a few more or fewer cost little."""

    operators: float
    bytes: float
    flops: float
    half_precision_flops: float

    @classmethod
    def of(cls, device: torch.device) -> "Rates":
        if device.type != "cpu":
            return cls(5e4, 1.5e12, 4e13, 2e14)  # About an A100's.
        threads = torch.get_num_threads()
        return cls(5e4, 1e10 * threads, 8e10 * threads, 8e10 * threads)


class _Counter(Tracker):
    """Counts operators, and the seconds that their FLOPs and bytes take at the device's rates."""

    def __init__(self, device: torch.device) -> None:
        from torch.utils.flop_counter import flop_registry  # It imports Triton, which is slow.

        super().__init__(device)
        self.operators, self.seconds = 0, 0.0
        self._rates, self._formulas = Rates.of(device), flop_registry

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, rates = super().__torch_dispatch__(func, types, args, kwargs), self._rates
        if result is NotImplemented or not isinstance(func, torch._ops.OpOverload) or func.is_view:
            return result
        tensors: list[Tensor] = [t for t in tensors_in([args, result]) if not t.is_nested]
        self.operators += 1
        self.seconds += bytes_of(tensors) / rates.bytes
        if formula := self._formulas.get(func.overloadpacket):
            rate = rates.half_precision_flops if tensors[0].element_size() < 4 else rates.flops
            self.seconds += formula(*args, **(kwargs or {}), out_val=result) / rate
        return result


def count_overhead(
    run: Callable[[list[int], Trim], None],
    roll_back: Callable[[], None],
    padding: Padding,
    gradient_bytes: int,
    device: torch.device,
) -> float:
    """The tokens that take as long as a micro-batch's operators and its passes over the weights.

    `run(rows, trim)` runs those rows. For audio, a token is a sample of the waveform.
    """
    row, rates = int(padding.lengths().argmin()), Rates.of(device)
    narrow, wide = padding.tightest([row]), padding.trim_to([row], lambda _, n: 2 * n)

    def counted(rows: int, trim: Trim) -> _Counter:
        try:
            with _Counter(device) as counter:
                run([row] * rows, trim)
        finally:
            roll_back()
        return counter

    two, three, wider = counted(2, narrow), counted(3, narrow), counted(2, wide)
    per_token = (wider.seconds - two.seconds) / (2 * (narrow.columns - wide.columns))
    fixed = two.operators / rates.operators + max(3 * two.seconds - 2 * three.seconds, 0.0)
    fixed += 3 * gradient_bytes / rates.bytes  # Adding to a gradient reads two, and writes one.
    # Rounded up to a power of two, so that the length of the row that was counted hardly matters.
    return 2.0 ** math.ceil(math.log2(fixed / per_token)) if per_token > 0 else _PROHIBITIVE
