"""A case as a user's program: its model, its `compute_loss`, and plain PyTorch's answer."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.exactness.batches import Batch
from benchmarks.exactness.cases import JOINS, TERMS, Case
from benchmarks.exactness.documented import UNGUARDED
from benchmarks.exactness.joins import SCHEDULES, Weighted
from benchmarks.exactness.networks import Network, Outside, WithLoss
from benchmarks.exactness.scope import Scope

_DTYPES = {"float64": torch.float64, "bf16 weights": torch.bfloat16}


class Answer(NamedTuple):
    """In float64, on the host."""

    loss: Tensor
    gradient: Tensor


class Learner:
    """With `plain`, a term that has nothing to count is 0. With `in_float64`, the case's own
    precision is ignored."""

    def __init__(
        self, case: Case, device: torch.device, plain: bool = False, in_float64: bool = False
    ) -> None:
        self.case, self.device, self.plain, self.step = case, device, plain, 0
        precision = "float64" if in_float64 else case.precision
        self.dtype = _DTYPES.get(precision, torch.float32)
        self.autocast = precision == "bf16 autocast"
        self.upcast = case.upcast and not in_float64

        self.network = Network(case.norm, case.noise)
        if case.start == "zero head":
            nn.init.zeros_(self.network.head.weight)
            nn.init.zeros_(self.network.head.bias)
        reference = Network(case.norm)
        if case.start != "random":
            reference.load_state_dict(copy.deepcopy(self.network.state_dict()))
        self.outside = Outside(reference).to(device, self.dtype)
        self.network.to(device, self.dtype)
        inside = case.call == "loss inside"
        self.model = WithLoss(self.network, self._loss) if inside else self.network
        self.trained = [*self.network.parameters(), self.outside.temperature]
        self.weights = [*self.network.parameters(), *self.outside.parameters()]

    def begin(self, step: int) -> None:
        self.step = step
        self.outside.temperature.requires_grad_(step >= self.case.change)

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if self.case.call == "loss inside":
            return model(**batch).loss
        return self._loss(self.network, batch)

    def _loss(self, network: Network, batch: Batch) -> Tensor:
        case = self.case

        def new_scope() -> Scope:
            by_submodules = case.call == "submodules"
            return Scope(
                network, self.outside, batch, self.step, case.samples[0], by_submodules, self.upcast
            )

        scope, terms = new_scope(), []
        for place, summand in enumerate(case.summands):
            factor = SCHEDULES[summand.schedule](self.step, case.change)
            if factor is None:
                continue
            value = TERMS[summand.term](scope if case.shared_forward else new_scope())
            if self.plain and summand.term in UNGUARDED and not batch["mask"].any():
                value = scope.out.sum() * 0
            if value is None and place == 0:  # A loss needs a graph, even with nothing to learn.
                value = scope.out.sum() * 0
            if value is not None:
                terms.append(Weighted(place, summand.weight * factor, value))
        return JOINS[case.join](scope, terms)

    @torch.no_grad()
    def follow(self, other: "Learner", jitter: float = 0.0) -> None:
        """Takes the step and the weights of `other`, each moved by about `jitter` of itself."""
        self.begin(other.step)
        for own, theirs in zip(self.weights, other.weights, strict=True):
            own.copy_(theirs * (1 + jitter * torch.randn_like(theirs)) if jitter else theirs)

    def unsplit(self, batch: Batch) -> Answer:
        for parameter in self.trained:
            parameter.grad = None
        batch = {
            name: values.to(self.device, self.dtype if values.is_floating_point() else None)
            for name, values in batch.items()
        }
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            loss = self.compute_loss(self.model, batch)
        loss.backward()
        return self.answer(loss)

    def answer(self, loss: Tensor) -> Answer:
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.trained]
        gradient = torch.cat([grad.flatten() for grad in grads])
        return Answer(loss.detach().cpu().double(), gradient.detach().cpu().double())
