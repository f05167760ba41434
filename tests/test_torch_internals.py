"""What the package takes from torch's private side, on whichever torch is installed."""

import sys

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from autoaccum import _torch
from autoaccum.lazy import operators
from tests.lazy.support import lazily


def test_a_value_that_is_handed_down_is_neither_freed_nor_kept():
    value = object()
    held = [value] * 8  # So that a lost reference fails this test, and does not crash it.
    references = sys.getrefcount(value)
    with _torch.handed_down("a test", value):
        with _torch.handed_down("a test", 1):
            assert _torch.inherited("a test") == 1
        assert _torch.inherited("a test") is held[0]
    assert _torch.inherited("a test") is None
    assert sys.getrefcount(value) == references


def test_ever_new_shapes_do_not_pile_up_in_torchs_cache(monkeypatch):
    monkeypatch.setattr(operators, "_MOST_REMEMBERED", 8)
    for width in range(100, 160):
        with lazily(6) as field:
            field(torch.ones(6, width)).tanh().sum().item()
    assert len(FakeTensorMode.cache) < 30
