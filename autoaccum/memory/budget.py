"""The memory that steps may use: the model's cards, less what its optimizers will need."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from autoaccum.memory.cuda import CudaMemory
from autoaccum.memory.devices import CpuMemory, Memory, MpsMemory, Usage, available_ram
from autoaccum.memory.tracker import bytes_of
from autoaccum.types import Size

_SHARE_OF_HOST = 0.5
_NOTHING = contextlib.nullcontext()


class Budget:
    """`devices` are all that the model lies on. Batches and the limit go to the first."""

    def __init__(
        self,
        module: nn.Module,
        devices: list[torch.device],
        optimizers: list[Optimizer],
        limit: Size | None,
    ) -> None:
        self.device, self.devices, self.optimizers = devices[0], devices, optimizers
        self.memory = memory_of(self.device, limit)
        others = (other for other in devices[1:] if other.type == self.device.type)
        self.cards = [self.memory, *map(memory_of, others)]
        self.residents = partial(resident_tensors, module, optimizers)
        self._host_room: float | None = None

    def limited(self) -> contextlib.AbstractContextManager[object]:
        return _NOTHING if self.memory.limit is None else self.memory.limited(self.residents)

    def for_optimizers(self, device: torch.device) -> int:
        """The bytes of state that they have yet to create."""
        return missing_state_bytes(self.optimizers, device)

    def host_room(self, ranks: int) -> float:
        """For pinned activations. It is read once, since torch keeps what it has pinned."""
        if self._host_room is None:
            neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
            self._host_room = available_ram() * _SHARE_OF_HOST / neighbours
        return self._host_room

    def require_room_for_update(self, always: bool) -> None:
        """The optimizers' step cannot be retried, so this runs out of memory in its place."""
        for card in self.cards if self.optimizers else ():
            card.require_unfragmented(partial(step_blocks, self.optimizers, card.device), always)


_STATE_COPIES: dict[type, int] = {
    **dict.fromkeys((optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax), 2),
    **dict.fromkeys((optim.SparseAdam, optim.Adadelta, optim.Rprop), 2),
    **dict.fromkeys((optim.ASGD, optim.Adagrad, optim.RMSprop), 1),
    **dict.fromkeys((optim.SGD, optim.Adafactor), 0),
}


class Gauge:
    """Finds how far a step raises the memory in use.

    The device's peak is never reset, since that would wipe the user's own. So it tells a step's
    peak only when it rises. Other steps are judged by one of about their load, sampled if need be.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._rise_per_load: dict[Hashable, float] = {}
        self._start = Usage(None)
        self._highest = self.passes_to_sample = 0
        self._load = 1.0
        self._kind: Hashable = None

    def start(self) -> None:
        """Comes before a batch's probe and attempts."""
        self._start = self._memory.usage()

    def attempt(self, load: float, kind: Hashable) -> float | None:
        """The rise that is expected of micro-batches with this load, if one is known."""
        self._load, self._kind, self._highest, self.passes_to_sample = load, kind, 0, 0
        if self._start.allocated is None:
            return None
        if (rise := self.expected_rise(load, kind)) is None:
            self.passes_to_sample = 2  # The second is the first to run beside the gradients.
        return rise

    def sample(self, *_: object) -> None:
        self._highest = max(self._highest, self._memory.usage().allocated or 0)

    def reached(self, allocated: int) -> None:
        """For work that knows its own peak, and has it elsewhere than in autograd's nodes."""
        self._highest = max(self._highest, allocated)

    def expected_rise(self, load: float, kind: Hashable) -> float | None:
        rate = self._rise_per_load.get((_class_of(load), kind))
        return None if rate is None else rate * load

    def peak(self, is_first_attempt: bool, guess: Callable[[], float | None]) -> int | None:
        """`guess` gives the probe's idea of the rise, for work that has no backward pass."""
        start, load, kind, self.passes_to_sample = self._start, self._load, self._kind, 0
        if start.allocated is None or start.peak is None:
            return self._memory.peak
        end = self._memory.usage().peak or 0
        is_record = end > start.peak
        # cuDNN's search for kernels tries workspaces as large as the card, once for each shape.
        is_typical = is_first_attempt and not torch.backends.cudnn.benchmark
        if highest := end if is_record and is_typical else self._highest:
            self._rise_per_load[_class_of(load), kind] = (highest - start.allocated) / load
        rise = self.expected_rise(load, kind) or guess()
        return end if is_record or not rise else min(end, round(start.allocated + rise))


def _class_of(load: float) -> int:
    return round(4 * math.log2(load))


def memory_of(device: torch.device, limit: Size | None = None) -> Memory:
    kinds = {"cpu": CpuMemory, "cuda": CudaMemory, "mps": MpsMemory}
    return kinds.get(device.type, Memory)(device, limit)


def device_of(model: nn.Module) -> torch.device:
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def resident_tensors(
    model: nn.Module, optimizers: Iterable[torch.optim.Optimizer] = ()
) -> Iterator[Tensor]:
    """What stays on the device between steps: weights, buffers, gradients, optimizer state."""
    for parameter in model.parameters():
        yield parameter
        if parameter.grad is not None:
            yield parameter.grad
    yield from model.buffers()
    for optimizer in optimizers:
        for state in optimizer.state.values():
            yield from (value for value in state.values() if isinstance(value, Tensor))


@contextlib.contextmanager
def memory_limit(size: Size, model: nn.Module) -> Iterator[Memory]:
    """Makes the code inside run out of memory past `size` on the model's device.

    The limit covers the model's weights and gradients too. The object that it yields has `limit`
    and `peak`, both in bytes.
    """
    memory = memory_of(device_of(model), size)
    with memory.limited(lambda: resident_tensors(model)):
        yield memory


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside Accelerate's or Lightning's wrapper."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_known(optimizer: Optimizer) -> bool:
    return isinstance(unwrapped(optimizer), tuple(_STATE_COPIES))


def missing_state_bytes(optimizers: Iterable[Optimizer], device: torch.device | None = None) -> int:
    """The state that the first step of the known optimizers will create."""
    return sum(_missing_state(optimizers, device))


def step_temporary_bytes(optimizers: Iterable[Optimizer]) -> int:
    """What `optimizer.step()` allocates and frees again, after the activations are gone."""
    return sum(_temporaries(optimizers, None))


def step_blocks(optimizers: list[Optimizer], device: torch.device) -> list[int]:
    """The size of each tensor that the next step allocates."""
    return [*_missing_state(optimizers, device), *_temporaries(optimizers, device)]


def _groups(
    optimizers: Iterable[Optimizer], device: torch.device | None
) -> Iterator[tuple[Optimizer, dict[str, Any], list[Tensor]]]:
    for optimizer in map(unwrapped, optimizers):
        for group in optimizer.param_groups:
            trained = [p for p in group["params"] if p.requires_grad and device in (None, p.device)]
            if trained:
                yield optimizer, group, trained


def _missing_state(optimizers: Iterable[Optimizer], device: torch.device | None) -> Iterator[int]:
    for optimizer, group, trained in _groups(optimizers, device):
        # After a step, a parameter without state is one that gets no gradient.
        if not any(optimizer.state.values()):
            copies = _state_copies(optimizer, group)
            yield from (bytes_of([parameter]) for parameter in trained for _ in range(copies))


def _temporaries(optimizers: Iterable[Optimizer], device: torch.device | None) -> list[int]:
    needs: list[list[int]] = [[]]
    for optimizer, group, trained in _groups(optimizers, device):
        plain_sgd = isinstance(optimizer, optim.SGD) and not group["weight_decay"]
        if not group.get("fused") and not plain_sgd:
            foreach = group.get("foreach")
            if foreach is None:
                by_default = is_known(optimizer) and not isinstance(optimizer, optim.Adafactor)
                foreach = by_default and trained[0].is_cuda
            sizes = [bytes_of([parameter]) for parameter in trained]
            needs.append(sizes if foreach else [max(sizes)] * 2)
    return max(needs, key=sum)


def _state_copies(optimizer: Optimizer, group: dict[str, Any]) -> int:
    for kind, copies in _STATE_COPIES.items():
        if isinstance(optimizer, kind):
            return copies + sum(bool(group.get(k)) for k in ("momentum", "centered", "amsgrad"))
    return 0
