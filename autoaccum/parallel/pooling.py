"""Pools the ranks' samples for a check, since coupling may show only across their batches."""

from typing import Any, NamedTuple

from autoaccum.batch.containers import on_host
from autoaccum.batch.split import Batch, BatchReader
from autoaccum.memory.tracker import bytes_of
from autoaccum.parallel.strategy import Strategy

_FEWEST_OFFERED = 6  # Samples.
_MOST_SHARED = 2**26  # Bytes of batches, from all ranks together.
_ENOUGH_JOINED = 256  # Samples.


class Offer(NamedTuple):
    data: Any
    size: int  # Of the rank's micro-batches.
    is_whole: bool


def gather_offers(strategy: Strategy, batch: Batch | None, size: int) -> list[Offer | None]:
    offer = None
    if batch is not None:
        share = _MOST_SHARED / strategy.size / (bytes_of(batch.tensors) or 1)
        rows = min(batch.samples, max(_FEWEST_OFFERED, int(batch.samples * share)))
        offer = Offer(on_host(batch.take(slice(0, rows))), size, rows == batch.samples)
    return strategy.gather(offer)


def first_few(offers: list[Offer | None], reader: BatchReader) -> list[Batch]:
    chosen: list[Batch] = []
    for offer in filter(None, offers):
        if len(chosen) < 2 or sum(batch.samples for batch in chosen) < _ENOUGH_JOINED:
            chosen.append(reader.read(offer.data))
    return chosen
