"""Adds a loss's sums up over micro-batches, batches and ranks, and replays the calls that make the
loss from them. That gives the whole batch's loss, its named values, and the slope of each sum."""

import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoaccum.batch.containers import moved, on_host
from autoaccum.distributed.strategy import Strategy
from autoaccum.facts import Doubt, Form
from autoaccum.loss.means import FUNCTIONS, Number, guarded_call, ratio, read_at_once, widest
from autoaccum.loss.record import DECLARED, LOSS, Like, Node, Record, numbers_in

Slopes = dict[int, Number]  # By index into a form's sums, or into its shared tensors.

BRANCHES = Doubt("it takes different branches in different micro-batches")


class Totals(NamedTuple):
    """What some samples add up to."""

    form: Form
    samples: int
    sums: list[Tensor]
    counts: list[Number | None]  # None for a plain sum.
    shared: list[Tensor]
    numbers: list[float]  # The tape's, each to its power, so that they add up.
    branches: list[bool]
    drift: Any = False  # Whether the shared tensors have differed, as a tensor on the device.
    was_gathered: bool = False  # Whether some rank may have had no samples.

    @classmethod
    def of(cls, record: Record, form: Form, samples: int) -> "Totals":
        sums, counts, shared, numbers, nodes = [], [], [], [], record.nodes
        for place in form.sums:
            node = nodes[place]
            assert node.reduced is not None
            total, count = node.value.detach(), node.reduced.count
            wide = widest(total)
            if isinstance(count, Tensor) and (count.dtype, count.device) != (wide, total.device):
                count = count.to(total.device, wide)
            total = total.to(wide if total.is_floating_point() else torch.int64, copy=True)
            if count is not None and not node.is_total:
                total = total.zero_() if _is_empty_and_fused(node) else total.mul_(count)
            sums.append(total)
            counts.append(count)
        for place in form.shared:
            value = nodes[place].value
            shared.append(value if value.grad_fn is None else value.detach())
        if form.powers:
            own = numbers_in([(nodes[place].args, nodes[place].kwargs) for place in form.steps])
            for number, power in zip(own, form.powers, strict=True):
                numbers.append(1 / number if power == -1 else float(number))
        branches = [e.answer for e in record.escapes if isinstance(e.answer, bool)]
        return cls(form, samples, sums, counts, shared, numbers, branches)

    def plus(self, other: "Totals") -> "Totals | Doubt":
        if self.form.signature != other.form.signature or self.branches != other.branches:
            return BRANCHES
        numbers = _added_numbers(self.form, [self.numbers, other.numbers]) if self.numbers else []
        if isinstance(numbers, Doubt):
            return numbers
        sums, counts, drift = [], [], self.drift | other.drift
        for place, (own, theirs) in enumerate(zip(self.sums, other.sums, strict=True)):
            if own.shape != theirs.shape:
                return Doubt("the shape of one of its sums differs between micro-batches")
            sums.append(own + theirs)
            count: Any = self.counts[place]
            counts.append(None if count is None else count + other.counts[place])
        for own, theirs in zip(self.shared, other.shared, strict=True):
            if own is not theirs:
                drift = drift | (own.shape != theirs.shape or (own != theirs).any())
        samples, was_gathered = self.samples + other.samples, self.was_gathered | other.was_gathered
        added = samples, sums, counts, self.shared, numbers, self.branches, drift, was_gathered
        return Totals(self.form, *added)

    def is_like(self, other: "Totals") -> bool:
        """Up to generous rounding. The host waits for the device."""
        own, theirs = (
            read_at_once([*totals.sums, *(n for n in totals.counts if isinstance(n, Tensor))])
            for totals in (self, other)
        )
        return torch.allclose(own, theirs, 1e-3, 1e-6, equal_nan=True)

    def find_drift(self) -> Doubt | None:
        """The host waits for the device here, if the tape has tensors beside its sums."""
        if self.drift is False or getattr(self.drift, "is_meta", False) or not self.drift:
            return None
        return Doubt("a tensor that scales or shifts it differs between micro-batches")


def _is_empty_and_fused(node: Node) -> bool:
    """A fused mean over no labels is NaN, and its gradient may be too, however it is scaled."""
    if node.name != DECLARED or node.is_total or node.reduced is None:
        return False
    return type(node.reduced.count) is float and not node.reduced.count


def _added_numbers(form: Form, rows: list[list[float]]) -> list[float] | Doubt:
    numbers = []
    for power, column in zip(form.powers, zip(*rows, strict=True), strict=True):
        if power == 0 and len(set(column)) > 1:
            return Doubt("a Python number in it differs between micro-batches, and is no count")
        numbers.append(math.fsum(column) if power else column[0])
    return numbers


def over_ranks(own: Totals | None, strategy: Strategy) -> Totals | Doubt | None:
    """The totals of all ranks together. None if no rank has any samples."""
    # Numbers travel with a vote and sums in one all-reduce, so the host need not wait for the
    # device. Any other tensors have to be compared between the ranks, and are gathered.
    if own is None or not all(isinstance(tensor, nn.Parameter) for tensor in own.shared):
        strategy.add_up(0, [], [])
    else:
        tensors: list[Any] = own.sums + [count for count in own.counts if count is not None]
        shapes = [tuple(total.shape) for total in own.sums]
        layout = zlib.crc32(repr((own.form.signature, own.branches, shapes)).encode()) + 1
        if added := strategy.add_up(layout, [own.samples, *own.numbers], tensors):
            rows, tensors = added
            numbers = _added_numbers(own.form, [row[1:] for row in rows])
            if isinstance(numbers, Doubt):
                return numbers
            wide = iter(tensors)
            sums = [next(wide).to(total.dtype) for total in own.sums]
            counts: list[Any] = [None if count is None else next(wide) for count in own.counts]
            samples = int(sum(row[0] for row in rows))
            return own._replace(samples=samples, sums=sums, counts=counts, numbers=numbers)
    totals: Totals | None = None
    for share in filter(None, strategy.gather(on_host(own))):
        share = moved(share, strategy.memory.device)._replace(was_gathered=True)
        joined = share if totals is None else totals.plus(share)
        if isinstance(joined, Doubt):
            return joined
        totals = joined
    return totals


class Solution(NamedTuple):
    values: dict[str, Tensor]  # The loss and the named losses.
    slopes: Slopes  # The loss's derivative by each sum over samples.
    shared_slopes: Slopes
    answers: list[Any]  # For the escapes.


def replay(
    record: Record, form: Form, totals: Totals, scale: float = 1.0, slopes: bool = True
) -> Solution:
    """The tape of `record`, on other totals. A `scale` pretends that they are so much larger."""
    nodes = record.nodes
    values: dict[Node, Any] = {}
    for place, total, count in zip(form.sums, totals.sums, totals.counts, strict=True):
        if count is not None:
            total = ratio(total, count)  # type: ignore[assignment]
        elif scale != 1:
            total = total.to(widest(total)) * scale
        values[nodes[place]] = _in_type_of(nodes[place], total)
    for place, tensor in zip(form.shared, totals.shared, strict=True):
        values[nodes[place]] = _in_type_of(nodes[place], tensor.detach())
    sources = [nodes[form.sums[index]] for index in form.trained] if slopes else []
    if slopes and form.trained_shared:
        sources += [nodes[form.shared[index]] for index in form.trained_shared]
    found: Any = [1.0] * len(sources)  # If the loss is one mean, the tape is empty.
    if form.steps:
        with torch.enable_grad():
            for node in sources:
                values[node] = values[node].detach().requires_grad_()
            _run_steps(record, form, [n * scale for n in totals.numbers], values)
        if sources and record.outputs[LOSS] not in sources:
            inputs = [values[node] for node in sources]
            found = torch.autograd.grad(
                values[record.outputs[LOSS]], inputs, materialize_grads=True
            )
    solution = Solution({}, {}, {}, [])
    for name, node in record.outputs.items():
        solution.values[name] = values[node].detach()
    for index, slope in zip(form.trained, found, strict=False):
        count = totals.counts[index]
        solution.slopes[index] = (
            slope if count is None else ratio(slope, count if scale == 1 else count * scale)
        )
    solution.shared_slopes.update(
        zip(form.trained_shared, found[len(form.trained) :], strict=False)
    )
    for escape, is_replayed in zip(record.escapes, form.replayed, strict=True):
        answer = escape.answer
        solution.answers.append(type(answer)(values[escape.node].item()) if is_replayed else answer)
    return solution


def _in_type_of(node: Node, value: Tensor) -> Tensor:
    """As the loss itself would have had it, but never in half precision."""
    if not node.dtype.is_floating_point:
        return value
    return value.to(torch.float64 if node.dtype is torch.float64 else torch.float32)


def _run_steps(record: Record, form: Form, totals: list[float], values: dict[Node, Any]) -> None:
    numbers = zip(totals, form.powers, strict=True)
    for place in form.steps:
        node = record.nodes[place]
        args = _filled(node.args, values, numbers)
        kwargs = {key: _filled(value, values, numbers) for key, value in node.kwargs.items()}
        name, _, writes = FUNCTIONS[node.func]
        if writes:
            args[0] = args[0].clone()
        result = guarded_call(node.func, args, kwargs)[0]
        result = args[0] if name == "__setitem__" else result
        result = result if node.output < 0 else result[node.output]
        values[node] = result if node.has_grad else result.detach()


def _filled(value: Any, values: dict[Node, Any], numbers: Iterator[Any]) -> Any:
    if isinstance(value, Node):
        return values[value]
    if isinstance(value, Like):
        return torch.empty(0, dtype=value.dtype, device=value.device)
    if type(value) is list or type(value) is tuple:
        return type(value)(_filled(item, values, numbers) for item in value)
    for _ in numbers_in(value):
        total, power = next(numbers)
        value = total**power if power else value
    return value


def seeds_for(
    record: Record, form: Form, slopes: Slopes, shared_slopes: Slopes, must_run: bool = False
) -> list[tuple[Tensor, Number]]:
    """Where a micro-batch's backward pass starts, and with which gradients.

    A pass that `must_run`, to keep step with other ranks, does so even with nothing to add.
    """
    seeds = []
    for index, slope in slopes.items():
        node = record.nodes[form.sums[index]]
        assert node.reduced is not None
        if node.reduced.count is not None and not node.is_total:  # The tensor is sum / count.
            count: Any = node.reduced.count
            is_narrow = isinstance(count, Tensor) and count.dtype is not torch.float64
            slope = slope * (count.to(widest(count)) if is_narrow else count)
        if must_run or not _is_empty_and_fused(node):
            seeds.append((node.value, slope))
    for index, slope in shared_slopes.items():
        seeds.append((record.nodes[form.shared[index]].value, slope))
    return seeds


def unit_slopes(record: Record, form: Form, scale: float) -> Slopes:
    """Slopes that make each sum a mean over `scale` micro-batches like this one. They stand in
    for the real ones until those are known, and keep fp16 gradients in range."""
    slopes: Slopes = {}
    for index in form.trained:
        node = record.nodes[form.sums[index]]
        assert node.reduced is not None
        is_plain_sum = node.is_plain_sum and node is record.outputs[LOSS]
        slopes[index] = 1.0 if is_plain_sum else 1 / (max(node.reduced.elements, 1) * scale)
    return slopes


def common_factor(guess: Slopes, slopes: Slopes) -> Number | None:
    """The one number by which `guess` has to be multiplied to give `slopes`, if there is one.

    With several slopes, the host waits for the device.
    """
    if len(guess) == 1:
        ((index, first),) = guess.items()
        if not isinstance(first, Tensor):
            return slopes[index] / first
    tensors = [
        torch.as_tensor(slope, dtype=None if isinstance(slope, Tensor) else torch.float64)
        for table in (guess, slopes)
        for slope in table.values()
    ]
    if any(tensor.is_meta for tensor in tensors):
        return 1.0
    guessed, real = read_at_once(tensors).chunk(2)
    if not real.isfinite().all():
        return math.nan  # The whole batch's gradient is NaN too.
    factor = float(guessed @ real / (guessed @ guessed).clamp(min=1e-300))
    rounding = 1e-12 if all(t.dtype is torch.float64 for t in tensors) else 1e-6
    return factor if torch.allclose(guessed * factor, real, rounding, 0) else None
