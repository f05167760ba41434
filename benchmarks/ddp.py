"""A steady unsplit step of the Trainer on two gloo ranks, over that of a plain DDP loop."""

import copy
import dataclasses
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autoaccum import Trainer
from benchmarks.reporting import Row, Run, benchmark
from benchmarks.timing import Race, orders

RANKS = 2
BATCH_SIZE = 32  # Of each rank.
_WARM_UP = 2  # Steps of each turn that are not timed: they hold the start of `fit`.


@dataclasses.dataclass(frozen=True)
class Size:
    name: str
    widths: tuple[int, ...]
    steps: int  # Timed in each turn.
    target: float


SIZES = (
    Size("MLP 16-32-4", (16, 32, 4), 64, 2.0),
    Size("MLP of 8 million", (1024, 2048, 2048, 1024, 4), 6, 1.05),
)


class Contestant:
    """A model of its own, whose turns are timed at its optimizer."""

    def __init__(self, model: nn.Module, batches: list[Any], uses_trainer: bool) -> None:
        self._model, self._batches = DistributedDataParallel(copy.deepcopy(model)), batches
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=1e-3)
        self._marks: list[float] = []
        self._optimizer.register_step_post_hook(lambda *_: self._marks.append(time.perf_counter()))
        self._loop: Callable[[], object] = self._plain_loop
        if uses_trainer:
            options: Any = {"device": "cpu", "progress": False, "share_batches": False}
            self._loop = Trainer(self._model, batches, optimizers=self._optimizer, **options).fit

    def seconds_per_step(self) -> float:
        self._marks.clear()
        self._loop()
        return (self._marks[-1] - self._marks[_WARM_UP - 1]) / (len(self._marks) - _WARM_UP)

    def _plain_loop(self) -> None:
        for inputs, labels in self._batches:
            self._optimizer.zero_grad()
            nn.functional.cross_entropy(self._model(inputs), labels).backward()
            self._optimizer.step()


def race_on_this_rank(run: Run, size: Size) -> Race:
    widths = (4, 4) if run.quick else size.widths
    layers = [[nn.Linear(*pair), nn.ReLU()] for pair in itertools.pairwise(widths)]
    model = nn.Sequential(*[*itertools.chain(*layers)][:-1])
    batches = [
        (torch.randn(BATCH_SIZE, widths[0]), torch.randint(widths[-1], (BATCH_SIZE,)))
        for _ in range(_WARM_UP + (1 if run.quick else size.steps))
    ]
    names = ("plain", "autoaccum", "control")
    contestants = {name: Contestant(model, batches, name == "autoaccum") for name in names}
    for name in names * (1 if run.quick else 5):  # Past the early checks.
        contestants[name].seconds_per_step()
    race, end = Race(run, names), time.perf_counter() + run.seconds
    while not race.rounds or _on_any_rank(time.perf_counter() < end):
        for name in itertools.chain(*orders(names)):
            race.times[name].append(contestants[name].seconds_per_step())
    return race


def _on_any_rank(condition: bool) -> bool:
    flag = torch.tensor(int(condition))
    dist.all_reduce(flag)
    return bool(flag)


def _serve(rank: int, address: str, run: Run) -> list[Race]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", address, rank=rank, world_size=RANKS)
    try:
        return [race_on_this_rank(run, size) for size in SIZES]
    finally:
        dist.destroy_process_group()


def row_of(size: Size, race: Race) -> Row:
    ratio = race.ratio("autoaccum", "plain")
    return {
        "model": size.name,
        "rounds": race.rounds,
        "plain DDP, ms": race.milliseconds("plain"),
        "control ÷ plain": race.ratio("control", "plain"),
        "autoaccum ÷ plain": ratio,
        "at most": size.target,
        "target": ratio.against(size.target),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("ddp", __doc__, arguments, seconds=40) as run:
        run = dataclasses.replace(run, device=torch.device("cpu"))
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(RANKS, context) as pool:
            address = f"file://{folder}/store"
            results = [pool.submit(_serve, rank, address, run) for rank in range(RANKS)]
            races, *_ = [result.result() for result in results]
        rows = [row_of(*pair) for pair in zip(SIZES, races, strict=True)]
        run.show("An unsplit step on two gloo ranks", rows)
        run.save(rows=rows, seconds=[race.times for race in races])


if __name__ == "__main__":
    main()
