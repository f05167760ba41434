"""The terms that docs/losses.md calls exact in one pass, in their usual spellings."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.exactness.batches import CLASSES
from benchmarks.exactness.scope import Scope, Term

CLASS_WEIGHTS = [1.0, 3.0, 0.5]


def entropy(s: Scope, **options: Any) -> Tensor:
    return F.cross_entropy(s.out.flatten(0, 1), s.labels.flatten(), **options)


def _shifted(s: Scope) -> Tensor:
    # Reversed, because the first token is the one that a mask is sure to keep.
    logits, labels = s.out[:, :-1], s.labels.flip(1)[:, 1:]
    return F.cross_entropy(logits.reshape(-1, CLASSES), labels.reshape(-1))


def _start_and_end(s: Scope) -> Tensor:
    start = F.cross_entropy(s.out[:, 0], s.label)
    return (start + F.cross_entropy(s.out[:, 1], s.classes[:, 1])) / 2


def _distillation(s: Scope) -> Tensor:
    teacher = (s.frozen("teacher").mean(1) / 2).softmax(-1)
    return F.kl_div((s.logits / 2).log_softmax(-1), teacher, reduction="batchmean") * 4


def _cosine_classifier(s: Scope) -> Tensor:
    features = s.embed(s.x)
    return F.cross_entropy(4 * F.linear(features, s.network.head.weight.to(features)), s.label)


def _dice_per_sample(s: Scope) -> Tensor:
    p = s.out[..., 0].sigmoid()
    return 1 - ((2 * (p * s.mask).sum(1) + 1) / (p.sum(1) + s.mask.sum(1) + 1)).mean()


def focal(s: Scope) -> Tensor:
    positive = s.floats(s.mask)
    losses = F.binary_cross_entropy_with_logits(s.out[..., 0], positive, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


# Plain PyTorch gives NaN for these when the batch has nothing to count.
UNGUARDED: dict[str, Term] = {
    "ignored labels": entropy,
    "class weights": lambda s: entropy(s, weight=s.floats(CLASS_WEIGHTS)),
    "a class of no weight": lambda s: entropy(s, weight=s.floats([0.0, 1.0, 2.0])),
    "label smoothing": lambda s: entropy(s, label_smoothing=0.1),
    "smoothing and weights": lambda s: entropy(
        s, label_smoothing=0.1, weight=s.floats(CLASS_WEIGHTS)
    ),
    "shifted labels": _shifted,
    "sequence axis": lambda s: F.cross_entropy(s.out.mT, s.labels),
    "segmentation": lambda s: F.cross_entropy(s.out.mT[..., None], s.labels[..., None]),
    "nll": lambda s: F.nll_loss(s.out.log_softmax(-1).flatten(0, 1), s.labels.flatten()),
    "padding class": lambda s: nn.CrossEntropyLoss(ignore_index=0)(s.out.mT, s.classes * s.mask),
    "selected tokens": lambda s: F.cross_entropy(s.out[s.mask], s.classes[s.mask]),
    "selected elements": lambda s: s.errors[s.mask].mean(),
    "masked_select": lambda s: s.errors.masked_select(s.mask).mean(),
    "selected mse": lambda s: F.mse_loss(s.out[s.mask], s.target[s.mask]),
    "selected samples": lambda s: s.losses[s.flag].mean(),
    "selected inputs": lambda s: F.mse_loss(s.run(s.x[s.flag]), s.target[s.flag]),
    "masked mean": lambda s: s.total / s.mask.sum(),
    "masked mean, float mask": lambda s: (
        (s.errors * s.floats(s.mask)).sum() / s.floats(s.mask).sum()
    ),
    "masked mean of channels": lambda s: (
        ((s.out - s.target).abs() * s.mask[..., None]).sum() / (s.mask.sum() * CLASSES)
    ),
    "masked log-likelihood": lambda s: -(s.log_probs(s.out) * s.mask).sum() / s.mask.sum(),
}

GUARDED: dict[str, Term] = {
    "cross-entropy": lambda s: F.cross_entropy(s.logits, s.label),
    "cross-entropy module": lambda s: nn.CrossEntropyLoss(s.floats(CLASS_WEIGHTS))(
        s.logits, s.label
    ),
    "soft targets": lambda s: F.cross_entropy(s.logits, s.target[:, 0].softmax(-1)),
    "outside temperature": lambda s: F.cross_entropy(s.logits / s.outside.temperature, s.label),
    "cosine classifier": _cosine_classifier,
    "start and end": _start_and_end,
    "mean": lambda s: s.errors.mean(),
    "mean of means": lambda s: s.errors.mean(1).mean(),
    "mean of sums": lambda s: (s.errors * s.mask).sum(1).mean(),
    "mean of masked means": lambda s: (
        (s.errors * s.mask).sum(1) / s.mask.sum(1).clamp(min=1)
    ).mean(),
    "mean with sample weights": lambda s: (s.losses * s.weight).mean(),
    "policy gradient": lambda s: -(s.log_probs(s.out).sum(1) * s.reward).mean(),
    "mean focal": lambda s: focal(s).mean(),
    "dice per sample": _dice_per_sample,
    "cosine of two views": lambda s: 1 - (s.embed(s.x) * s.embed(s.view)).sum(-1).mean(),
    "mse": lambda s: F.mse_loss(s.out, s.target),
    "half mse": lambda s: 0.5 * ((s.out - s.target) ** 2).mean(),
    "l1": lambda s: F.l1_loss(s.out, s.target),
    "huber": lambda s: F.huber_loss(s.out, s.target, delta=0.5),
    "smooth l1": lambda s: F.smooth_l1_loss(s.out, s.target),
    "bce": lambda s: F.binary_cross_entropy_with_logits(s.out, s.target),
    "bce with pos_weight": lambda s: F.binary_cross_entropy_with_logits(
        s.logits[:, 0], s.floats(s.flag), pos_weight=s.floats([4.0])
    ),
    "kl batchmean": lambda s: F.kl_div(
        s.out.log_softmax(-1), s.target.softmax(-1), reduction="batchmean"
    ),
    "distillation": _distillation,
    "masked mean, clamp": lambda s: s.total / s.mask.sum().clamp(min=1),
    "masked mean, clamp_min": lambda s: s.total / s.floats(s.mask).sum().clamp_min(1.0),
    "masked mean, tiny clamp": lambda s: s.total / s.floats(s.mask).sum().clamp(min=1e-9),
    "masked mean, clamp, halved": lambda s: s.total / s.mask.sum().clamp(min=1) / 2,
    "masked mean, half first": lambda s: 0.5 * s.total / s.mask.sum().clamp(min=1),
    "masked mean, 1e-8": lambda s: s.total / (s.mask.sum() + 1e-8),
    "masked mean, 1e-5": lambda s: s.total / (s.floats(s.mask).sum() + 1e-5),
    "masked mean, int": lambda s: s.total / max(int(s.mask.sum()), 1),
    "masked mean, item": lambda s: s.total / max(s.mask.sum().item(), 1),
    "masked mean, where": lambda s: (
        torch.where(s.mask, s.errors, 0).sum() / s.mask.sum().clamp(min=1)
    ),
    "masked mean, masked_fill": lambda s: (
        s.errors.masked_fill(~s.mask, 0).sum() / s.mask.sum().clamp(min=1)
    ),
    "flagged mean": lambda s: (s.losses * s.flag).sum() / s.flag.sum().clamp(min=1),
    "weighted mean": lambda s: (s.losses * s.weight).sum() / s.weight.sum(),
    "summed entropy over count": lambda s: (
        entropy(s, reduction="sum") / (s.labels != -100).sum().clamp(min=1)
    ),
    "unreduced entropy over count": lambda s: (
        (entropy(s, reduction="none") * s.mask.flatten()).sum() / s.mask.sum().clamp(min=1)
    ),
    "sum": lambda s: s.total,
    "summed entropy": lambda s: entropy(s, reduction="sum"),
    "summed mse": lambda s: F.mse_loss(s.out, s.target, reduction="sum"),
    "sum over len": lambda s: s.total / s.n,
    "sum over numel": lambda s: s.errors.sum() / s.errors.numel(),
    "sum times 1 / len": lambda s: s.errors.sum() * (1 / s.n),
    "1 / len times sum": lambda s: (1 / s.n) * s.total,
    "sum over len, halved": lambda s: s.errors.sum() / s.n / 2,
    "sum over twice len": lambda s: s.errors.sum() / (2 * s.n),
    "two sums over len": lambda s: (s.total + s.losses.sum()) / s.n,
    "sum over 128": lambda s: s.total / 128,
    "sum over 4": lambda s: s.losses.sum() / 4,
    "sum over the batch size setting": lambda s: s.losses.sum() / s.batch_size,
}


def _orthogonality(s: Scope) -> Tensor:
    weight = s.network.body[0].weight
    return (weight.T @ weight - torch.eye(weight.shape[1]).to(weight)).pow(2).mean()


PENALTIES: dict[str, Term] = {
    "l2 penalty": lambda s: 0.05 * sum(p.pow(2).sum() for p in s.network.parameters()),
    "l1 penalty": lambda s: 0.05 * s.network.body[0].weight.abs().sum(),
    "norm penalty": lambda s: 0.1 * s.network.body[0].weight.norm(),
    "orthogonality penalty": _orthogonality,
}
