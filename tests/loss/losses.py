"""Losses as people write them, on one kind of batch: padded sequences with a mask."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from autoaccum import Loss
from tests.support import assert_matches, on_device, unsplit

CLASSES = 3


def sequences(samples, length=4, keep=0.6, empty=()):
    mask = torch.rand(samples, length) < keep
    mask[:, 0] = True
    mask[list(empty)] = False
    return {
        "x": torch.randn(samples, length, 4, dtype=torch.float64),
        "y": torch.randint(CLASSES, (samples, length)).masked_fill(~mask, -100),
        "t": torch.rand(samples, length, CLASSES, dtype=torch.float64),
        "mask": mask,
    }


def entropy(model, b, **options):
    return F.cross_entropy(model(b["x"]).flatten(0, 1), b["y"].flatten(), **options)


def class_weights(b):
    return torch.tensor([1.0, 3.0, 0.5], dtype=torch.float64, device=b["x"].device)


def squares(model, b):
    return (model(b["x"]) - b["t"]).pow(2).sum(-1)


def penalty(model):
    return 0.01 * sum(p.pow(2).sum() for p in model.parameters())


def masked(model, b):
    return (squares(model, b) * b["mask"]).sum()


def orthogonality(model):
    weight = model[0].weight
    return (weight.T @ weight - torch.eye(4).to(weight)).pow(2).sum()


def added_in_place(model, b):
    loss = entropy(model, b)
    loss += 0.3 * squares(model, b).mean()
    for parameter in model.parameters():
        loss += 0.01 * parameter.norm()
    return loss


def optional_term(model, b):
    loss = F.mse_loss(model(b["x"]), b["t"])
    return loss + entropy(model, b) if b["mask"].any() else loss


def zero_when_empty(model, b):
    return entropy(model, b) if b["mask"].any() else model(b["x"]).sum() * 0


def constant_when_empty(model, b):
    return entropy(model, b) if b["mask"].any() else torch.zeros((), dtype=torch.float64)


def gradient_penalty(model, b):
    x = b["x"].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return entropy(model, b) + slope.pow(2).mean()


def start_and_end(model, b):
    logits = model(b["x"])
    return (
        F.cross_entropy(logits[:, 0], b["y"][:, 0]) + F.cross_entropy(logits[:, 1], b["y"][:, 0])
    ) / 2


LOSSES = {
    "ignored labels": entropy,
    "class weights": lambda m, b: entropy(m, b, weight=class_weights(b)),
    "a class of no weight": lambda m, b: entropy(m, b, weight=class_weights(b) - 0.5),
    "label smoothing": lambda m, b: entropy(m, b, label_smoothing=0.1),
    "smoothing and weights": lambda m, b: entropy(
        m, b, label_smoothing=0.1, weight=class_weights(b)
    ),
    "summed smoothing": lambda m, b: entropy(m, b, label_smoothing=0.1, reduction="sum"),
    "soft targets": lambda m, b: F.cross_entropy(m(b["x"])[:, 0], b["t"][:, 0]),
    "segmentation": lambda m, b: F.cross_entropy(m(b["x"]).mT[..., None], b["y"][..., None]),
    "sequence axis": lambda m, b: F.cross_entropy(m(b["x"]).mT, b["y"], label_smoothing=0.2),
    "mse": lambda m, b: F.mse_loss(m(b["x"]), b["t"]),
    "l1": lambda m, b: F.l1_loss(m(b["x"]), b["t"]),
    "huber": lambda m, b: F.huber_loss(m(b["x"]), b["t"]),
    "bce": lambda m, b: F.binary_cross_entropy_with_logits(m(b["x"]), b["t"]),
    "kl batchmean": lambda m, b: F.kl_div(m(b["x"]).log_softmax(-1), b["t"], reduction="batchmean"),
    "masked mean": lambda m, b: masked(m, b) / b["mask"].sum(),
    "masked mean, clamped": lambda m, b: masked(m, b) / b["mask"].sum().clamp(min=1),
    "masked mean, epsilon": lambda m, b: masked(m, b) / (b["mask"].double().sum() + 1e-5),
    "masked mean, python": lambda m, b: masked(m, b) / max(int(b["mask"].sum()), 1),
    "where": lambda m, b: (
        torch.where(b["mask"], squares(m, b), 0).sum() / b["mask"].sum().clamp(min=1)
    ),
    "summed entropy over count": lambda m, b: (
        entropy(m, b, reduction="sum") / b["mask"].sum().clamp(min=1)
    ),
    "unreduced entropy": lambda m, b: (
        entropy(m, b, reduction="none").sum() / b["mask"].sum().clamp(min=1)
    ),
    "selected elements": lambda m, b: squares(m, b)[b["mask"]].mean(),
    "selected mse": lambda m, b: F.mse_loss(m(b["x"])[b["mask"]], b["t"][b["mask"]]),
    "sum": masked,
    "summed entropy": lambda m, b: entropy(m, b, reduction="sum"),
    "sum over length": lambda m, b: masked(m, b) / len(b["x"]),
    "sum over numel": lambda m, b: masked(m, b) / b["x"].numel(),
    "sum over a constant": lambda m, b: masked(m, b) / 128,
    "sum over a constant 4": lambda m, b: masked(m, b) / 4,
    "sum times a reciprocal": lambda m, b: masked(m, b) * (1 / len(b["x"])),
    "mean times length": lambda m, b: squares(m, b).mean() * len(b["x"]),
    "mean, then sum": lambda m, b: squares(m, b).mean(0).sum(),
    "mean of a scalar": lambda m, b: entropy(m, b).mean(),
    "scaled and negated": lambda m, b: 1 - 0.5 * squares(m, b).mean() / 3,
    "two sums over length": lambda m, b: (masked(m, b) + m(b["x"]).abs().sum()) / len(b["x"]),
    "mean and penalty": lambda m, b: entropy(m, b) + penalty(m),
    "epsilon and penalty": lambda m, b: LOSSES["masked mean, epsilon"](m, b) + penalty(m),
    "penalty first": lambda m, b: penalty(m) + squares(m, b).mean(),
    "sum and penalty": lambda m, b: masked(m, b) + penalty(m),
    "sum and orthogonality": lambda m, b: masked(m, b) + orthogonality(m),
    "mean and sum": lambda m, b: entropy(m, b) + masked(m, b),
    "different counts": lambda m, b: entropy(m, b) - 0.2 * squares(m, b).mean(),
    "start and end": start_and_end,
    "added in place": added_in_place,
    "stack of terms": lambda m, b: torch.stack([entropy(m, b), squares(m, b).mean()]).sum(),
    "stack of samples": lambda m, b: torch.stack([row.sum() for row in squares(m, b)]).mean(),
    "loop over samples": lambda m, b: sum(row.mean() for row in squares(m, b)) / len(b["x"]),
    "optional term": optional_term,
    "optional sum over length": lambda m, b: (
        squares(m, b).mean() + (masked(m, b) / len(b["x"]) if b["mask"].any() else 0)
    ),
    "optional selection": lambda m, b: (
        masked(m, b) + (squares(m, b)[b["mask"]].mean() if b["mask"].any() else 0)
    ),
    "sum over length, or zero": lambda m, b: (
        masked(m, b) / len(b["x"]) if b["mask"].any() else m(b["x"]).sum() * 0
    ),
    "mean over a mean": lambda m, b: (squares(m, b) * b["mask"]).mean() / b["mask"].double().mean(),
    "checkpointed": lambda m, b: checkpoint(
        F.cross_entropy, m(b["x"]).mT, b["y"], use_reentrant=False
    ),
    "gradient penalty": gradient_penalty,
    "zero when empty": zero_when_empty,
    "constant when empty": constant_when_empty,
    "declared": lambda m, b: Loss(masked(m, b), b["mask"].sum()),
    "declared list": lambda m, b: [
        Loss(entropy(m, b, reduction="sum"), b["mask"].sum()),
        Loss(squares(m, b).sum(), len(b["x"])),
        Loss(penalty(m), 1),
    ],
    "declared, total without count": lambda m, b: Loss(squares(m, b).sum(), b["mask"].sum()),
}


def plain(loss):
    """`loss` as a function that gives one tensor."""

    def compute(model, batch):
        result = loss(model, batch)
        if isinstance(result, torch.Tensor):
            return result
        return sum(t.total / t.count for t in (result if isinstance(result, list) else [result]))

    return compute


def in_batch_negatives(model, batch):
    queries, keys = model(batch[0]), model(batch[1])
    labels = torch.arange(len(queries), device=queries.device)
    return nn.functional.cross_entropy(queries @ keys.T, labels)


def rows_of(batch, start, stop):
    return {name: value[start:stop] for name, value in batch.items()}


def in_batches(batch, *sizes):
    """A list of batches with so many samples each."""
    ends = itertools.accumulate(sizes, initial=0)
    return [rows_of(batch, start, stop) for start, stop in itertools.pairwise(ends)]


def halves(batch):
    samples = len(batch["x"])
    return in_batches(batch, samples // 2, samples - samples // 2)


def pairs(batch):
    return batch["x"][:, 0], batch["x"][:, 1]


def contrastive(model, batch):
    return in_batch_negatives(model, pairs(batch))


def assert_step_is_exact(accumulator, model, loss, batch, batches=None, tolerance=1e-9):
    """Compares a step on `batch`, or on the `batches` that make it up, with plain PyTorch."""
    expected = unsplit(model, loss, batch)
    model.zero_grad()
    report = accumulator.backward_all([batch] if batches is None else batches)
    assert_matches(report, model, expected, tolerance)
    return report


def mean_by_samples(model, loss, batches):
    """What evaluation gives for a loss whose batches do not add up."""
    total = sum(loss(model, on_device(batch)).detach() * len(batch["x"]) for batch in batches)
    return total / sum(len(batch["x"]) for batch in batches)


def refused(reason=""):
    return pytest.raises(ValueError, match=f"This loss cannot be split exactly: .*{reason}")
