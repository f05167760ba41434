"""What the package takes from torch's private side, on whichever torch is installed."""

import sys

from autoaccum import _torch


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
