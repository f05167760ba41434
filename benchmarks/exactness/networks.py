"""The tiny models, and the ways in which noise gets into them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from benchmarks.exactness.batches import CLASSES, FEATURES, Batch

WIDTH = 6
MOST_TERMS = 3
NOISE_SCALE = 1e-4
NOISES = ("dropout", "randn", "rsample", "own generator")


class Noise(nn.Module):
    """So small that two draws give nearly the same gradient."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.dropout = nn.Dropout(0.3) if kind == "dropout" else None
        self.generator = torch.Generator().manual_seed(0) if kind == "own generator" else None

    def forward(self, x: Tensor) -> Tensor:
        if self.dropout is not None:
            return x + NOISE_SCALE * self.dropout(x)
        if self.generator is not None:
            return x + NOISE_SCALE * torch.randn(x.shape, generator=self.generator).to(x)
        if self.kind == "rsample":
            return Normal(x, NOISE_SCALE, validate_args=False).rsample()
        return x + NOISE_SCALE * torch.randn_like(x)


class Network(nn.Module):
    def __init__(self, norm: bool = False, noise: str | None = None) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh())
        if norm:
            self.body.append(nn.LayerNorm(WIDTH))
        if noise:
            self.body.append(Noise(noise))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.logit_scale = nn.Parameter(torch.tensor(1.0))
        self.log_variances = nn.Parameter(torch.zeros(MOST_TERMS))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x))


@dataclass
class Output:
    loss: Tensor


class WithLoss(nn.Module):
    """Computes its own loss, as a Transformers model does."""

    def __init__(self, network: Network, loss: Callable[[Network, Batch], Tensor]) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, **batch: Any) -> Output:
        return Output(self.loss(self.network, batch))


class Outside(nn.Module):
    """What a loss uses and the Accumulator is not told about."""

    def __init__(self, reference: Network) -> None:
        super().__init__()
        self.teacher = Network().requires_grad_(False).eval()
        self.reference = reference.requires_grad_(False).eval()
        self.temperature = nn.Parameter(torch.tensor(1.5))
