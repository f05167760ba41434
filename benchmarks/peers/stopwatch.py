"""Times whole training loops on a model so small that a step is mostly bookkeeping."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from benchmarks.models import Supervised
from benchmarks.peers.job import Job, samples_of
from benchmarks.reporting import Run
from benchmarks.timing import Estimate, Race, now

Loop = Callable[[Job], object]

BATCH_SIZE = 32
_WARM_UP = 4  # Steps of each turn that are not timed: they hold every library's set-up.


def race_loops(run: Run, loops: Mapping[str, Loop], parts: int) -> Race:
    """Seconds per step. A turn is a short run of its own, timed at the optimizer."""
    steps = 2 if run.quick else 64
    count = (_WARM_UP + steps) * BATCH_SIZE
    samples = samples_of({"inputs": torch.randn(count, 16), "labels": torch.randint(4, (count,))})
    model = Supervised(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)))
    race = Race(run, loops)
    for name, counts in race.schedule():
        model.to(run.device).zero_grad()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        job = Job(model, optimizer, samples, BATCH_SIZE, parts, run.device)
        seconds = _seconds_per_step(loops[name], job, steps)
        if counts:
            race.times[name].append(seconds)
    return race


def added_microseconds(race: Race, name: str, baseline: str) -> Estimate:
    return race.estimate(lambda times: 1e6 * (times[name] - times[baseline]))


def _seconds_per_step(loop: Loop, job: Job, steps: int) -> float:
    done, marks = 0, []

    def mark(*_: object) -> None:
        nonlocal done
        done += 1
        if done in (_WARM_UP, _WARM_UP + steps):
            marks.append(now(job.device))

    job.optimizer.register_step_post_hook(mark)
    loop(job)
    if done != _WARM_UP + steps:
        raise RuntimeError(f"A loop took {done} optimizer steps in place of {_WARM_UP + steps}.")
    return (marks[1] - marks[0]) / steps
