"""Decides whether one step's gradient and loss are those of the unsplit batch.

The allowed error is 1e-9 in float64, 1e-2 with noise, and in lower precision five times the
unsplit run's own error against float64. Three things keep luck out of it:

- Errors are relative to the true size, or to `SMALLEST` if that is larger. A step whose allowance
  is over `DECISIVE` of its true gradient can fail, but is no evidence of exactness.
- The unsplit run's error is taken to be at least that of rounding the result once. Before a step
  fails, it is also measured at `REDRAWS` sets of weights one rounding away, and their root mean
  square is used if it is larger.
- With noise, a step fails only if it is far from each of `REDRAWS` more draws, and these agree.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.exactness.batches import Batch
from benchmarks.exactness.learner import Answer, Learner

# A loss near 0 is a difference of values near 1, and is rounded as they are.
SMALLEST = torch.tensor([1.0, 1e-5], dtype=torch.float64)  # Of the loss and of the gradient.
ONE_ROUNDING = torch.tensor([0.5, 0.25], dtype=torch.float64)  # In eps: its most, and its usual.
DECISIVE = 0.2
REDRAWS = 8


@dataclass(frozen=True)
class Verdict:
    """Errors and allowances are relative."""

    loss_error: float
    gradient_error: float
    loss_allowed: float
    gradient_allowed: float
    decisive: bool

    @property
    def exact(self) -> bool:
        return self.loss_error <= self.loss_allowed and self.gradient_error <= self.gradient_allowed

    def __str__(self) -> str:
        return (
            f"gradient off by {self.gradient_error:.1e} (allowed {self.gradient_allowed:.1e}), "
            f"loss by {self.loss_error:.1e} ({self.loss_allowed:.1e})"
            f"{'' if self.decisive else ', not decisive'}"
        )


class Judge:
    def __init__(self, learner: Learner) -> None:
        case, device = learner.case, learner.device
        self._learner = learner
        self.plain = Learner(case, device, plain=True)
        rounded = case.precision != "float64" and not case.noise
        self._precise = Learner(case, device, plain=True, in_float64=True) if rounded else None
        self._eps = torch.finfo(torch.bfloat16 if "bf16" in case.precision else torch.float32).eps

    def verdict(self, batch: Batch, answer: Answer) -> Verdict:
        """Leaves the unsplit run's gradients in `plain`."""
        truth, rounding = self._unsplit(batch)
        if not all(value.isfinite().all() for value in truth):
            raise RuntimeError(f"Case {self._learner.case.number} has no finite answer.")
        size = torch.maximum(_norms(truth), SMALLEST)
        error = _distance(answer, truth)
        if self._precise is not None:
            allowed = 5 * torch.maximum(rounding, self._eps * ONE_ROUNDING * size)
            if not (error <= allowed).all():
                nearby = torch.stack([self._unsplit(batch, self._eps)[1] for _ in range(REDRAWS)])
                allowed = torch.maximum(allowed, 5 * nearby.square().mean(0).sqrt())
        elif self._learner.case.noise:
            allowed = 1e-2 * size
            if not (error <= allowed).all():
                draws = [self._unsplit(batch)[0] for _ in range(REDRAWS)]
                errors = torch.stack([error, *(_distance(answer, draw) for draw in draws)])
                spread = torch.stack([_distance(draw, truth) for draw in draws]).median(0).values
                error, allowed = errors.amin(0), torch.maximum(allowed, 5 * spread)
        else:
            allowed = 1e-9 * size
        decisive = bool(allowed[1] <= DECISIVE * truth.gradient.norm())
        return Verdict(*(error / size).tolist(), *(allowed / size).tolist(), decisive)

    def _unsplit(self, batch: Batch, jitter: float = 0.0) -> tuple[Answer, Tensor]:
        """The true answer, and how far plain PyTorch is from it in the case's precision."""
        self.plain.follow(self._learner, jitter)
        truth = answer = self.plain.unsplit(batch)
        if self._precise is not None:
            self._precise.follow(self.plain)
            truth = self._precise.unsplit(batch)
        return truth, _distance(answer, truth)


def _norms(answer: Answer) -> Tensor:
    return torch.stack([answer.loss.norm(), answer.gradient.norm()])


def _distance(a: Answer, b: Answer) -> Tensor:
    return _norms(Answer(a.loss - b.loss, a.gradient - b.gradient))
