"""The one comparison of two ways to run the same samples. The checks of a loss and of trimming,
the trials of modules and `verify` all use it."""

import enum
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from autoaccum import _torch
from autoaccum.distributed.strategy import Strategy
from autoaccum.grads import GradStash
from autoaccum.loss.means import Number, read_at_once
from autoaccum.memory.tracker import local_part, uncounted
from autoaccum.rollback.rng import seeded
from autoaccum.rollback.snapshot import Snapshot

GRADIENT = "the gradient"

_WIDTH = 61  # A prime, so that a checksum does not line up with classes, whose gradients cancel.
_OTHER_SEED = 0x5EED0FF  # None that a program is likely to have started from.
_BEYOND_NOISE = 10


class Observation(NamedTuple):
    """What one run gave. Large tensors are kept as checksums."""

    values: Mapping[Hashable, Tensor]
    gradient: Mapping[int, Tensor]  # By the id of the leaf.
    dtypes: frozenset[torch.dtype]  # All that it computed in.


class Status(enum.Enum):
    PASSED = enum.auto()
    FAILED = enum.auto()
    INCONCLUSIVE = enum.auto()


class Verdict(NamedTuple):
    status: Status
    errors: Mapping[Hashable, float] = {}  # Relative, for each value and for `GRADIENT`.
    failed: frozenset[Hashable] = frozenset()
    passed: frozenset[Hashable] = frozenset()
    is_noisy: bool = False  # Whether random numbers have made it inconclusive.


class Tolerance(NamedTuple):
    """The relative errors that rounding can make."""

    values: float
    gradient: float

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype], is_loose: bool) -> "Tolerance":
        """A loose one allows for float32 being computed as TF32."""
        found = set(dtypes)
        if found & {torch.float16, torch.bfloat16}:
            return cls(3e-2, 0.25)
        if torch.float32 in found:
            return cls(3e-3, 5e-2) if is_loose else cls(1e-5, 1e-3)
        return cls(1e-6, 1e-5)


def uses_tf32(device: torch.device) -> bool:
    """GPUs convolve in TF32 by default, and many programs ask for it in products too."""
    return device.type != "cpu"


def compare(
    reference: Callable[[], Observation | None],
    candidate: Callable[[], Observation | None],
    start: Snapshot,
    is_loose: bool,
    strategy: Strategy | None = None,
) -> Verdict:
    """Runs both from the state `start`, and leaves that state. Either may give None if it cannot
    be run. With a `strategy`, each rank holds a shard of the gradient."""

    def observe(run: Callable[[], Observation | None]) -> Observation | None:
        try:
            return run()
        finally:
            start.restore()

    start.restore()
    if (expected := observe(reference)) is None or (found := observe(candidate)) is None:
        return Verdict(Status.INCONCLUSIVE)
    tolerance = Tolerance.of(expected.dtypes, is_loose)
    # A value near 0 may be a difference of terms near 1, and is rounded as those are.
    floors = Tolerance(1.0, tolerance.values)
    errors = relative_errors(expected, found, floors, strategy)
    limits = {label: tolerance[label == GRADIENT] for label in errors}
    passed = frozenset(label for label in errors if errors[label] <= limits[label])
    failed = frozenset(label for label in errors if errors[label] > limits[label])
    if not failed:
        status = Status.PASSED if len(passed) == len(errors) else Status.INCONCLUSIVE
        return Verdict(status, errors, failed, passed)
    # Random numbers that could not be switched off would make the reference differ from itself.
    with seeded(_OTHER_SEED, start.devices):
        again = observe(reference)
    noise = max(relative_errors(expected, again, floors, strategy).values()) if again else 0.0
    failed = frozenset(label for label in failed if errors[label] > _BEYOND_NOISE * noise)
    status = Status.FAILED if failed else Status.INCONCLUSIVE
    return Verdict(status, errors, failed, passed, is_noisy=not failed)


def relative_errors(
    expected: Observation, found: Observation, floors: Tolerance, strategy: Strategy | None = None
) -> dict[Hashable, float]:
    """NaN where the reference is not finite, and endless where only the other one is not.
    The `floors` are added to the sizes by which they are divided."""
    errors: dict[Hashable, float] = {}
    for label in {**expected.values, **found.values}:
        own = ({0: values[label]} if label in values else {} for values in (expected[0], found[0]))
        with uncounted():  # They are on the host, if they are large.
            size, gap = _squares(*own)
        errors[label] = _relative(size, gap, floors.values)
    squares = _squares(expected.gradient, found.gradient)
    size, gap = map(sum, zip(*(strategy or Strategy()).gather(squares), strict=True))
    errors[GRADIENT] = _relative(size, gap, floors.gradient)
    return errors


def _relative(size: float, gap: float, floor: float) -> float:
    if not math.isfinite(size):
        return math.nan
    return math.sqrt(gap) / (math.sqrt(size) + floor) if math.isfinite(gap) else math.inf


def _squares(expected: Mapping[int, Tensor], found: Mapping[int, Tensor]) -> tuple[float, float]:
    """The squared size of `expected`, and of its difference from `found`."""
    keys = list({**expected, **found})
    if any(expected[k].shape != found[k].shape for k in keys if k in expected and k in found):
        return 1.0, math.inf
    if not keys:
        return 0.0, 0.0
    first, second = (
        read_at_once([own[key] if key in own else torch.zeros_like(other[key]) for key in keys])
        for own, other in ((expected, found), (found, expected))
    )
    return float(first.square().sum()), float((first - second).square().sum())


def checksum(tensor: Tensor) -> Tensor:
    """A linear map to a few numbers, which keeps relative errors about the same."""
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        places = tensor.indices().sum(0).to(tensor.dtype).cos()
        tensor = torch.tensordot(places, tensor.values(), 1)
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    dtype = torch.float64 if flat.dtype is torch.float64 else torch.float32
    full, rest = divmod(len(flat), _WIDTH)
    tail = functional.pad(flat[full * _WIDTH :].to(dtype), (0, _WIDTH - rest))
    return flat[: full * _WIDTH].view(full, _WIDTH).sum(0, dtype=dtype) + tail if full else tail


def gradient_checksums(
    run: Callable[[Callable[[list[tuple[Tensor, Number]]], None]], None], weights: list[Tensor]
) -> dict[int, Tensor]:
    """What the backward passes of `run(backward)` add to the gradients, which are left as they
    were. A re-entrant `checkpoint` hides its weights from the graph, so `weights` names them."""

    def backward(seeds: list[tuple[Tensor, Number]]) -> None:
        roots = [root for root, _ in seeds]
        stash.adopt(_torch.leaves_of(roots))
        if roots:
            _torch.backward(roots, [_torch.seed_for(root, seed) for root, seed in seeds])

    stash, lasting = GradStash(weights), set(map(id, weights))
    try:
        run(backward)
        # Inputs that need gradients have other leaves in each run.
        grads = (
            (key, leaf.grad)
            for key, leaf in stash.leaves.items()
            if key in lasting or isinstance(leaf, torch.nn.Parameter)
        )
        return {key: checksum(local_part(grad)) for key, grad in grads if grad is not None}
    finally:
        stash.roll_back()
