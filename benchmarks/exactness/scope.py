"""The local variables of a `compute_loss`, made on demand, so that a term fits on a line."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.exactness.batches import Batch
from benchmarks.exactness.networks import Network, Outside


@dataclass
class Scope:
    network: Network
    outside: Outside
    batch: Batch
    step: int
    batch_size: int  # The setting, which is a constant. `n` is the length of what the loss gets.
    by_submodules: bool
    upcast: bool

    def __post_init__(self) -> None:
        batch = self.batch
        self.x, self.view, self.n = batch["x"], batch["view"], len(batch["x"])
        self.classes, self.labels, self.label = batch["classes"], batch["labels"], batch["label"]
        self.mask, self.flag = batch["mask"], batch["flag"]
        self.target, self.weight, self.reward = (
            self._cast(batch[name]) for name in ("target", "weight", "reward")
        )

    def _cast(self, values: Tensor) -> Tensor:
        return values.float() if self.upcast else values

    def run(self, x: Tensor) -> Tensor:
        network = self.network
        return self._cast(network.head(network.body(x)) if self.by_submodules else network(x))

    def embed(self, x: Tensor) -> Tensor:
        return F.normalize(self._cast(self.network.body(x)).mean(1), dim=-1)

    def frozen(self, name: str) -> Tensor:
        with torch.no_grad():
            return self._cast(getattr(self.outside, name)(self.x))

    def floats(self, values: Tensor | list[float]) -> Tensor:
        return torch.as_tensor(values, dtype=self.target.dtype, device=self.target.device)

    def log_probs(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1).gather(-1, self.classes[..., None])[..., 0]

    @cached_property
    def out(self) -> Tensor:
        """(sample, token, class)"""
        return self.run(self.x)

    @cached_property
    def logits(self) -> Tensor:
        """(sample, class)"""
        return self.out.mean(1)

    @cached_property
    def errors(self) -> Tensor:
        """(sample, token)"""
        return (self.out - self.target).pow(2).sum(-1)

    @cached_property
    def losses(self) -> Tensor:
        """(sample,)"""
        return F.cross_entropy(self.logits, self.label, reduction="none")

    @property
    def total(self) -> Tensor:
        return (self.errors * self.mask).sum()


Term = Callable[[Scope], Tensor | None]  # None: an `if` has left it out.
