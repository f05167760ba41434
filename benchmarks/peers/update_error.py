"""How far one accumulated update is from plain PyTorch's on the whole batch, in float64."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models import IGNORED, Batch, Supervised, cross_entropy
from benchmarks.peers.accelerate_loop import with_accelerate
from benchmarks.peers.job import Job, plain_joining, samples_of, with_autoaccum
from benchmarks.peers.lightning_loop import with_lightning
from benchmarks.peers.stopwatch import Loop
from benchmarks.peers.transformers_loop import with_transformers
from benchmarks.reporting import Row, Run
from benchmarks.workloads import gpt2_model

SAMPLES, PARTS, TOKENS, FEATURES, CLASSES = 16, 4, 12, 8, 5
CLASS_WEIGHTS = torch.tensor([1, 1, 2, 5, 10], dtype=torch.float64)
LIBRARIES: dict[str, Loop] = {
    "autoaccum": with_autoaccum,
    "Accelerate": with_accelerate,
    "Lightning": with_lightning,
    "Transformers": with_transformers,
}

Total = Callable[[Any, Tensor], Tensor]


class Case(NamedTuple):
    name: str
    model: nn.Module
    batch: Batch
    remedies: dict[str, Loop]  # What each library's user can write to get the right update.


def summed(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits, labels, "sum")


def weighted(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    return functional.cross_entropy(logits, labels, CLASS_WEIGHTS.to(logits), reduction=reduction)


def in_batch_negatives(pairs: Tensor, _: Tensor | None = None) -> Tensor:
    scores = pairs[:, 0] @ pairs[:, 1].T
    return functional.cross_entropy(scores, torch.arange(len(pairs), device=pairs.device))


def counting_by_hand(total: Total, count: float, counts_labels: bool) -> dict[str, Loop]:
    """The peers' remedy: sum the loss, and divide it by a count over the whole step."""

    def undivided(loop: Loop, job: Job) -> None:
        # These two divide every loss by the number of micro-batches.
        job.model.criterion = lambda logits, labels: total(logits, labels) * PARTS / count
        loop(job)

    def compute_loss_func(outputs: Batch, labels: Tensor, num_items_in_batch: Tensor) -> Tensor:
        return total(outputs["logits"], labels) / (num_items_in_batch if counts_labels else count)

    return {
        "Accelerate": functools.partial(undivided, with_accelerate),
        "Lightning": functools.partial(undivided, with_lightning),
        "Transformers": functools.partial(with_transformers, compute_loss_func=compute_loss_func),
    }


def telling_the_model(count: int) -> dict[str, Loop]:
    """Gives a Transformers model the step's count of tokens, as its own Trainer does unasked."""

    def told(loop: Loop, job: Job) -> None:
        job.model.forward = functools.partial(job.model.forward, num_items_in_batch=count / PARTS)
        loop(job)

    return {name: functools.partial(told, LIBRARIES[name]) for name in ("Accelerate", "Lightning")}


def cases() -> Iterator[Case]:
    def mlp(criterion: Total = cross_entropy, *between: nn.Module) -> Supervised:
        layers = nn.Linear(FEATURES, 16), *between, nn.Tanh(), nn.Linear(16, CLASSES)
        return Supervised(nn.Sequential(*layers), criterion)

    def batch(*shape: int) -> Batch:
        inputs = torch.randn(SAMPLES, *shape, FEATURES, dtype=torch.float64)
        return {"inputs": inputs, "labels": torch.randint(CLASSES, (SAMPLES, *shape))}

    def ignoring(name: str, where: Tensor) -> Case:
        tokens = batch(TOKENS)
        tokens["labels"][where] = IGNORED
        count = int((tokens["labels"] != IGNORED).sum())
        return Case(name, mlp(), tokens, counting_by_hand(summed, count, counts_labels=True))

    rows = batch()
    padding = torch.arange(TOKENS) >= torch.randint(2, TOKENS + 1, (SAMPLES, 1))
    weight = float(CLASS_WEIGHTS[rows["labels"]].sum())
    total_weighted = functools.partial(weighted, reduction="sum")
    tokens = torch.randint(64, (SAMPLES, TOKENS))

    yield Case("mean over samples", mlp(), rows, {})
    yield ignoring("padded tokens", padding)
    yield ignoring("a wholly masked micro-batch", torch.arange(SAMPLES) < SAMPLES // PARTS)
    yield Case(
        "class weights", mlp(weighted), rows, counting_by_hand(total_weighted, weight, False)
    )
    yield Case("summed loss", mlp(summed), rows, counting_by_hand(summed, 1, False))
    yield Case(
        "GPT-2's own loss, padded",
        gpt2_model(64, TOKENS, 16, 1, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
        {"input_ids": tokens, "labels": tokens.masked_fill(padding, IGNORED)},
        telling_the_model(int((~padding[:, 1:]).sum())),
    )
    yield Case(
        "in-batch negatives",
        mlp(in_batch_negatives),
        batch(2),
        {},
    )
    yield Case("BatchNorm", mlp(cross_entropy, nn.BatchNorm1d(16)), rows, {})


def update(run: Run, case: Case, loop: Loop, parts: int) -> Tensor:
    def weights() -> Tensor:
        return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()

    model = copy.deepcopy(case.model).to(run.device, torch.float64)
    before = weights()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    loop(Job(model, optimizer, samples_of(case.batch), SAMPLES, parts, run.device))
    return weights() - before


def errors(run: Run, case: Case) -> Iterator[Row]:
    expected = update(run, case, plain_joining, parts=1)

    def error(loop: Loop) -> float:
        return float((update(run, case, loop, PARTS) - expected).norm() / expected.norm())

    for library, loop in LIBRARIES.items():
        remedy = case.remedies.get(library)
        yield {
            "loss": case.name,
            "library": library,
            "error": error(loop),
            "with its remedy": error(remedy) if remedy else None,
        }


def compare(run: Run) -> list[Row]:
    torch.manual_seed(0)
    return [row for case in list(cases()) for row in errors(run, case)]


def side_by_side(rows: list[Row]) -> list[Row]:
    table: dict[str, Row] = {}
    for row in rows:
        cell = f"{row['error']:.2g}"
        if row["with its remedy"] is not None:
            cell += f" → {row['with its remedy']:.2g}"
        table.setdefault(row["loss"], {"loss": row["loss"]})[row["library"]] = cell
    return list(table.values())
