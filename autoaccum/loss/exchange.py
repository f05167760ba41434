"""Adds up the ranks' totals: as plain numbers where they are laid out alike, or else pickled."""

import copy
import zlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from autoaccum.counts import Packed
from autoaccum.loss.totals import Totals
from autoaccum.parallel.strategy import Strategy

_SCALARS = ("samples", "parts", "unsure", "untested", "constant")
_TABLES = ("sums", "counts", "lengths", "idle")


def over_ranks(own: Totals, strategy: Strategy, leaves: list[Tensor] | None) -> Totals:
    """For `leaves`, see `Strategy.add_up`."""
    if (packs := strategy.add_up(_packed(own), leaves)) is not None:
        return _unpacked(own, packs)
    own.read_from_device()
    total = Totals()
    for share in strategy.gather(own):
        total.absorb(share)
    return total


def _packed(own: Totals) -> Packed | None:
    # The host has to see these anyway, to tell whether the pass can be trusted.
    judged = (own.unsure, own.untested, *own.weights.values())
    if any(isinstance(figure, Tensor) for figure in judged):
        own.read_from_device()
    if own.rows and (own.offsets or not own.is_proportional()):
        return None
    everything = own, *own.named.values()
    figures = [figure for totals in everything for figure in _figures(totals)]
    layout = (
        [None if figure is None else isinstance(figure, Tensor) for figure in figures],
        [list(getattr(totals, name)) for totals in everything for name in _TABLES],
        [(label, totals.offsets) for label, totals in own.named.items()],
        [sorted(keys) for keys in (own.penalties, own.divisors, own.graphs, own.signatures)],
        sorted(own.outers),
        (own.differentiable, own.is_opaque, own.doubt, own.offsets, own.weights, own.covers_all),
    )
    return Packed(
        zlib.crc32(repr(layout).encode()),
        [figure for figure in figures if isinstance(figure, int | float)],
        [figure for figure in figures if isinstance(figure, Tensor)],
    )


def _figures(totals: Totals) -> list[Any]:
    figures = [getattr(totals, name) for name in _SCALARS]
    return figures + [figure for name in _TABLES for figure in getattr(totals, name).values()]


def _unpacked(own: Totals, packs: list[Packed]) -> Totals:
    floats = [sum(column) for column in zip(*(pack.floats for pack in packs), strict=True)]
    total = _filled(own, packs[0]._replace(floats=floats))
    # Each rank's micro-batches are in proportion, so its own counts can stand for them.
    total.rows = [_filled(own, pack).counts for pack in packs] if own.rows else []
    return total


def _filled(like: Totals, packed: Packed) -> Totals:
    return _taken(like, iter(packed.floats), iter(packed.tensors))


def _taken(like: Totals, floats: Iterator[float], tensors: Iterator[Tensor]) -> Totals:
    totals = copy.copy(like)
    for name in _SCALARS:
        setattr(totals, name, next(floats))
    totals.samples, totals.parts = int(totals.samples), int(totals.parts)
    for name in _TABLES:
        table = {
            key: figure
            if figure is None
            else next(tensors if isinstance(figure, Tensor) else floats)
            for key, figure in getattr(like, name).items()
        }
        setattr(totals, name, table)
    totals.named = {label: _taken(own, floats, tensors) for label, own in like.named.items()}
    return totals
