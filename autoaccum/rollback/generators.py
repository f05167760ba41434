"""The global random generators of the host: how to read, write and seed each, and how to see that
this thread draws from it. That its state has moved does not tell, since any thread can move it."""

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import mtrand
from torch import Tensor

from autoaccum import _torch
from autoaccum._torch import Context

Note = Callable[[], None]


class Generator(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    seed: Callable[[int], Any]
    # `watch(on_draw, on_lost)` calls back for each draw of this thread, or when it has to give up.
    watch: Callable[[Note, Note], Context]

    def has_moved(self, before: Any) -> bool:
        with _torch.without_modes(), _torch.without_dispatch():
            return not _are_equal(before, self.read())


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_are_equal(value, second.get(key)) for key, value in first.items())
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    return np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second


# torch's draws are operators.


class _RandomOperators(_torch.DispatchMode):
    def __init__(self, on_draw: Note, _: Note) -> None:
        super().__init__()
        self._on_draw = on_draw

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and not isinstance(args[0], Tensor):
            return args[0]  # A Python number that autograd saved arrives here as itself.
        with _torch.without_modes():
            if _torch.is_operator(func) and _may_draw_on_host(func, args, kwargs or {}):
                self._on_draw()
            return func(*args, **(kwargs or {}))


def _may_draw_on_host(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    is_torchs_own = func.namespace in ("aten", "prim", "profiler") or "c10d" in func.namespace
    if is_torchs_own and torch.Tag.nondeterministic_seeded not in func.tags:
        return False  # An extension's operator need not say that it draws.
    parameters = func._schema.arguments
    given = {p.name: p.default_value for p in parameters}
    given |= dict(zip(given, args, strict=False)) | kwargs
    if given.get("dropout_p") == 0 or given.get("generator") not in (None, torch.default_generator):
        return False
    devices = (value.device for value in given.values() if isinstance(value, Tensor))
    return torch.device(given.get("device") or next(devices, "cpu")).type == "cpu"


# Python's all end in two functions written in C, whose calls a profile function is told of.


@contextlib.contextmanager
def _profiled(on_draw: Note, on_lost: Note) -> Iterator[None]:
    def profile(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            if function in (random.random, random.getrandbits):
                sys.setprofile(None)
                on_draw()
        elif frame.f_code.co_name == "_compile" and "_dynamo" in frame.f_code.co_filename:
            sys.setprofile(None)  # Or compiling would take several times as long.
            on_lost()

    _torch.hide_from_compiler(profile)
    if sys.getprofile() is None:
        sys.setprofile(profile)
    else:
        on_lost()
    try:
        yield
    finally:
        if sys.getprofile() is profile:
            sys.setprofile(None)


# NumPy's are hidden from a profile function, but each takes the lock of the bit generator.

_numpy_watchers: dict[int, Note] = {}  # By thread.


class _TellingBits:
    """Stands in for NumPy's bit generator, with the same state, and is its own lock."""

    def __init__(self, bits: Any) -> None:
        vars(self).update(_bits=bits, lock=self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`np.random.seed` asks."""
        return type(self._bits)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bits, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._bits, name, value)

    def __enter__(self) -> None:
        is_ours = sys._getframe(1).f_globals is globals()  # Reading and writing take it too.
        if not is_ours and (on_draw := _numpy_watchers.get(threading.get_ident())):
            on_draw()
        self._bits.lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._bits.lock.release()


_torch.hide_from_compiler(_TellingBits.__enter__)


def _set_bits(bits: Any) -> None:
    state: Any = np.random.get_state(legacy=False)
    mtrand.set_bit_generator(bits)
    if state["has_gauss"]:  # The second of a pair of normal draws, which that has thrown away.
        np.random.set_state(state)


@_torch.Shared
@contextlib.contextmanager
def _telling_bits() -> Iterator[None]:
    bits = mtrand.get_bit_generator()
    _set_bits(telling := _TellingBits(bits))
    try:
        yield
    finally:
        if mtrand.get_bit_generator() is telling:
            _set_bits(bits)


@contextlib.contextmanager
def _watching_numpy(on_draw: Note, on_lost: Note) -> Iterator[None]:
    if not isinstance(mtrand.get_bit_generator(), np.random.MT19937):
        on_lost()  # `np.random.seed` would make a new one of the stand-in's class.
        yield
        return
    _numpy_watchers[threading.get_ident()] = on_draw
    try:
        with _telling_bits:
            yield
    finally:
        del _numpy_watchers[threading.get_ident()]


GENERATORS = {
    "torch": Generator(
        torch.default_generator.get_state,
        torch.default_generator.set_state,
        torch.default_generator.manual_seed,
        _RandomOperators,
    ),
    "python": Generator(random.getstate, random.setstate, random.seed, _profiled),
    "numpy": Generator(
        lambda: np.random.get_state(legacy=False),
        lambda state: np.random.set_state(state),
        lambda seed: np.random.seed(seed),
        _watching_numpy,
    ),
}
