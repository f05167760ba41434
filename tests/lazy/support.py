"""Runs code under lazy rows with nearly every tensor lazy, and under plain PyTorch."""

import contextlib
import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autoaccum.batch.containers import on_host
from autoaccum.batch.split import cut_rows
from autoaccum.lazy.keep import Keeper
from autoaccum.lazy.layout import Cut
from autoaccum.lazy.mode import lazy_rows
from autoaccum.lazy.store import Room
from tests.support import current_device, on_device

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.bfloat16: 4e-2}
DTYPES = list(TOLERANCE)


@contextlib.contextmanager
def lazily(samples, chunks=3, free=0, model=None, small=16):
    """Yields a function that makes a batch's field lazy. Its `whole` lists what could not be."""
    edges = (0, *(rows.stop for rows in cut_rows(samples, chunks, 1)))
    room = Room(free, share=1.0, small=small, allocated=lambda: None)
    modules = list(model.modules()) if model else []
    with lazy_rows(modules, current_device(), edges, room, Keeper()) as rows:

        def field(tensor):
            with rows.store.below():
                return rows.store.from_host(on_host(tensor), Cut(0, edges))

        field.whole = []
        rows.store.on_whole = lambda reason, nbytes: field.whole.append(reason)
        yield field


def assert_close(found, expected, dtype=torch.float64):
    """Relative to the largest element, since single ones may be the rest of a cancellation."""
    for own, right in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if not isinstance(right, torch.Tensor):
            assert own == right or abs(own - right) <= TOLERANCE[dtype] * abs(right)
            continue
        assert type(own) is type(right)
        assert (own.shape, own.dtype, own.device) == (right.shape, right.dtype, right.device)
        own, right = own.detach().cpu().double(), right.detach().cpu().double()
        scale = float(right.nan_to_num(0, 0, 0).abs().max()) if right.numel() else 0
        torch.testing.assert_close(
            own, right, rtol=0, atol=TOLERANCE[dtype] * scale + 1e-14, equal_nan=True
        )


def assert_same_step(model, loss, x, dtype=torch.float64, **options):
    """Compares loss, gradients and buffers. Gives what had to run whole."""
    plain = copy.deepcopy(model)
    expected = loss(plain, on_device(x.clone()))
    expected.backward()
    with lazily(len(x), model=model, **options) as field:
        found = loss(model, field(x))
        found.backward()
    assert_close(
        *(
            [value, flat_gradient(m), list(m.buffers())]
            for value, m in ((found, model), (expected, plain))
        ),
        dtype,
    )
    return field.whole


def flat_gradient(model):
    grads = [p.grad for p in model.parameters()]
    assert all(grad is None or type(grad) is torch.Tensor for grad in grads)
    return [grad is None for grad in grads], torch.cat(
        [g.to_dense().flatten() for g in grads if g is not None]
    )


class Largest(TorchDispatchMode):
    """Notes the most elements that any real operator has returned."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and (kwargs or {}).get("device") != torch.device("meta"):
            sizes = [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            self.elements = max([self.elements, *sizes])
        return result
