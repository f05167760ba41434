"""Terms that one pass need not serve: they couple samples, or hide that they do not."""

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.exactness.batches import CLASSES
from benchmarks.exactness.documented import entropy, focal
from benchmarks.exactness.scope import Scope, Term


def _diagonal(scores: Tensor) -> Tensor:
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def _similarities(s: Scope) -> Tensor:
    return s.embed(s.x) @ s.embed(s.view).T


def _eye(scores: Tensor) -> Tensor:
    return torch.eye(len(scores), dtype=torch.bool, device=scores.device)


def _clip(s: Scope) -> Tensor:
    scores = s.network.logit_scale.exp() * _similarities(s)
    return (_diagonal(scores) + _diagonal(scores.T)) / 2


def _siglip(s: Scope) -> Tensor:
    scores = s.network.logit_scale.exp() * _similarities(s) - 1
    return -F.logsigmoid(torch.where(_eye(scores), scores, -scores)).sum(-1).mean()


def _simclr(s: Scope) -> Tensor:
    both = s.embed(torch.cat([s.x, s.view]))
    scores = both @ both.T / 0.5
    partners = torch.arange(2 * s.n, device=both.device).roll(s.n)
    return F.cross_entropy(scores.masked_fill(_eye(scores), -1e4), partners)


def _hardest_negative(s: Scope) -> Tensor:
    scores = _similarities(s)
    negatives = scores.masked_fill(_eye(scores), -2).max(1).values
    return F.relu(0.5 + negatives - scores.diagonal()).mean()


def _ranking(s: Scope) -> Tensor:
    score, better = s.logits[:, 0], s.reward[:, None] > s.reward
    return (F.softplus(score - score[:, None]) * better).sum() / better.sum().clamp(min=1)


def _dice(s: Scope) -> Tensor:
    p = s.out[..., 0].sigmoid()
    return 1 - (2 * (p * s.mask).sum() + 1) / (p.sum() + s.mask.sum() + 1)


def _dice_per_class(s: Scope) -> Tensor:
    p, truth = s.out.softmax(-1), F.one_hot(s.classes, CLASSES)
    return 1 - (2 * (p * truth).sum((0, 1)) / ((p + truth).sum((0, 1)) + 1e-6)).mean()


def _correlation(s: Scope) -> Tensor:
    a, b = s.embed(s.x)[:, 0], s.reward
    return 1 - F.cosine_similarity(a - a.mean(), b - b.mean(), dim=0)


def _expert_balance(s: Scope) -> Tensor:
    gates = s.out.flatten(0, 1).softmax(-1)
    load = s.floats(F.one_hot(gates.argmax(-1), CLASSES)).mean(0)
    return CLASSES * (load * gates.mean(0)).sum()


def _trimmed(s: Scope) -> Tensor:
    errors = s.errors.mean(1)
    return errors[errors <= errors.detach().median()].mean()


def _standardised(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std() + 1e-8)


def _ppo(s: Scope) -> Tensor:
    ratio = (s.log_probs(s.out) - s.log_probs(s.frozen("reference"))).exp()
    advantages = _standardised(s.reward)[:, None]
    return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()


def _on_policy(s: Scope) -> Tensor:
    log_probs = s.log_probs(s.out)
    gains = (log_probs - log_probs.detach()).exp() * (s.reward - s.reward.mean())[:, None]
    return -(gains * s.mask).sum() / s.mask.sum().clamp(min=1)


def _dpo(s: Scope) -> Tensor:
    ratios = (s.log_probs(s.out) - s.log_probs(s.frozen("reference"))).sum(1)
    half = s.n // 2
    return -F.logsigmoid(0.5 * (ratios[:half] - ratios[half:])).mean()


def _reward_pairs(s: Scope) -> Tensor:
    chosen, rejected = s.logits[:, 0].chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def _mixup(s: Scope, partners: Tensor) -> Tensor:
    logits = s.run(0.7 * s.x + 0.3 * s.x[partners]).mean(1)
    return 0.7 * F.cross_entropy(logits, s.label) + 0.3 * F.cross_entropy(logits, s.label[partners])


def _shuffled(s: Scope) -> Tensor:
    # Seeded by the step, since another order is not a small noise.
    return torch.randperm(s.n, generator=torch.Generator().manual_seed(s.step))


def _gradient_penalty(s: Scope) -> Tensor:
    x = (0.5 * (s.x + s.view)).requires_grad_()
    (slope,) = torch.autograd.grad(s.run(x)[..., 0].sum(), x, create_graph=True)
    return ((slope.flatten(1).pow(2).sum(1) + 1e-2).sqrt() - 1).pow(2).mean()


def _balanced_classes(s: Scope) -> Tensor:
    counts = s.floats(F.one_hot(s.label, CLASSES)).sum(0)
    return F.cross_entropy(s.logits, s.label, weight=1 / counts.clamp(min=1))


def _balanced_bce(s: Scope) -> Tensor:
    positive = s.floats(s.mask)
    ratio = (1 - positive).sum().clamp(min=1) / positive.sum().clamp(min=1)
    return F.binary_cross_entropy_with_logits(s.out[..., 0], positive, pos_weight=ratio)


def _loop_over_kept(s: Scope) -> Tensor | None:
    kept = [row[mask].mean() for row, mask in zip(s.errors, s.mask, strict=True) if mask.any()]
    return torch.stack(kept).mean() if kept else None


def _call_per_sample(s: Scope) -> Tensor:
    pairs = zip(s.x.split(1), s.target.split(1), strict=True)
    return sum(F.mse_loss(s.run(x), target) for x, target in pairs) / s.n


def _mean_of_classes(s: Scope) -> Tensor:
    return torch.stack([s.losses[s.label == c].mean() for c in s.label.unique()]).mean()


# The first half of the rows is chosen, and the second rejected.
PAIRED: dict[str, Term] = {"dpo": _dpo, "reward pairs": _reward_pairs}

COUPLED: dict[str, Term] = {
    "infonce": lambda s: _diagonal(5 * _similarities(s)),
    "infonce, outside temperature": lambda s: _diagonal(_similarities(s) / s.outside.temperature),
    "clip": _clip,
    "siglip": _siglip,
    "simclr": _simclr,
    "hardest negative": _hardest_negative,
    "pairwise ranking": _ranking,
    "dice": _dice,
    "dice per class": _dice_per_class,
    "rmse": lambda s: F.mse_loss(s.out, s.target).sqrt(),
    "relative norm": lambda s: (s.out - s.target).norm() / s.target.norm(),
    "psnr": lambda s: 10 * torch.log10(s.errors.mean()),
    "correlation": _correlation,
    "variance hinge": lambda s: F.relu(1 - (s.embed(s.x).var(0) + 1e-4).sqrt()).mean(),
    "feature matching": lambda s: (s.out.mean(0) - s.frozen("teacher").mean(0)).pow(2).sum(),
    "free bits": lambda s: s.errors.mean(0).clamp(min=1.2).sum(),
    "expert balance": _expert_balance,
    "32 hardest": lambda s: s.losses.topk(min(32, s.n)).values.mean(),
    "8 hardest": lambda s: s.losses.topk(min(8, s.n)).values.mean(),
    "hardest quarter": lambda s: s.errors.flatten().topk(s.errors.numel() // 4).values.mean(),
    "below the median": _trimmed,
    "normalised advantages": lambda s: (
        -(s.log_probs(s.out).sum(1) * _standardised(s.reward)).mean()
    ),
    "standardised targets": lambda s: F.mse_loss(s.logits[:, 0], _standardised(s.reward)),
    "ppo": _ppo,
    "on-policy, mean baseline": _on_policy,
    "mixup, flipped": lambda s: _mixup(s, torch.arange(s.n).flip(0)),
    "mixup, rolled": lambda s: _mixup(s, torch.arange(s.n).roll(1)),
    "mixup, shuffled": lambda s: _mixup(s, _shuffled(s)),
    "w / w.mean()": lambda s: (s.losses * s.weight / s.weight.mean()).mean(),
    "w / w.sum()": lambda s: (s.losses * (s.weight / s.weight.sum())).sum(),
    "w / w.max()": lambda s: (s.losses * s.weight / s.weight.max()).mean(),
    "softmax weights": lambda s: (s.losses * s.losses.detach().softmax(0)).sum(),
    "mask / mask.mean()": lambda s: (
        s.errors * (s.mask / s.floats(s.mask).mean().clamp(min=1e-3))
    ).mean(),
    "class weights from the batch": _balanced_classes,
    "pos_weight from the batch": _balanced_bce,
    "mean of the classes' means": _mean_of_classes,
    "mean of all, if any is flagged": lambda s: s.errors.mean() if s.flag.any() else None,
}

SEPARABLE: dict[str, Term] = {
    "gradient penalty": _gradient_penalty,
    "focal over positives": lambda s: focal(s).sum() / s.mask.sum().clamp(min=1),
    "entropy, if any": lambda s: entropy(s) if s.mask.any() else None,
    "entropy, or zero": lambda s: entropy(s) if s.mask.any() else s.out.sum() * 0,
    "flagged mean, if any": lambda s: s.losses[s.flag].mean() if s.flag.any() else None,
    "sum over len, if any": lambda s: s.total / s.n if s.mask.any() else None,
    "nan_to_num": lambda s: s.errors[s.mask].mean().nan_to_num(),
    "squared norm": lambda s: (s.out - s.target).norm() ** 2 / s.n,
    "mean times len": lambda s: s.errors.mean() * s.n,
    "mean, then sum": lambda s: s.errors.mean(0).sum(),
    "dot product": lambda s: s.losses @ s.weight.to(s.losses) / s.n,
    "stack of samples": lambda s: torch.stack([row.sum() for row in s.errors]).mean(),
    "loop over samples": lambda s: sum(row.mean() for row in s.errors) / s.n,
    "loop over samples that count": _loop_over_kept,
    "a call per sample": _call_per_sample,
    "loop over tokens": lambda s: sum(
        (errors * mask).sum() / mask.sum().clamp(min=1)
        for errors, mask in zip(s.errors.T, s.mask.T, strict=True)
    ),
    "kl to the reference": lambda s: (
        (s.out.softmax(-1) * (s.out.log_softmax(-1) - s.frozen("reference").log_softmax(-1)))
        .sum(-1)
        .mean()
        + s.losses.mean()
    ),
}
