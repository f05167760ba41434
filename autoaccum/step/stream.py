"""Training on several batches as if they were one."""

from typing import Any

import torch

from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.planner import Planner
from autoaccum.memory.policy import Plan
from autoaccum.memory.tracker import bytes_of
from autoaccum.step.backward import Training
from autoaccum.step.batches import Batch
from autoaccum.step.ledger import Ledger
from autoaccum.step.numbers import Number, ratio, times
from autoaccum.step.objective import Objective
from autoaccum.step.terms import Key
from autoaccum.step.workspace import Piece


class Stream(Training):
    """Batches that are read once: each term gets a backward pass and gradients of its own."""

    def __init__(self, objective: Objective, planner: Planner, scaler: Any, stream: bool) -> None:
        super().__init__(objective, planner, scaler, stream)
        self._guesses: dict[Key, Number] = {}

    def run(self, batch: Batch | None, plan: Plan) -> None:
        ledger = self.objective.ledger()
        self._new_guesses = dict(self._guesses)
        for piece in self.space.pieces(batch, plan, ahead=self.ahead):
            assert batch is not None
            self._push_each(piece, batch, ledger)
        self.pending = self.over_ranks(ledger)

    def _push_each(self, piece: Piece, batch: Batch, ledger: Ledger) -> None:
        loss, found, outputs = self.objective.valued_terms(piece)
        self.explore(loss)
        if piece.real:
            ledger.add(found, piece.samples)
            self.deliver(outputs, piece)
        guesses = self._new_guesses
        for term in found:
            if term.key not in guesses:
                guesses[term.key] = self.guess_divisor(term, piece, batch)
            self.gradients.select(term.key)
            last = term is found[-1]
            self.push_terms([term], lambda key: piece.real / guesses[key], retain_graph=not last)

    def keep(self) -> None:
        super().keep()
        self._guesses = self._new_guesses
        self.gradients.keep_batch()

    def reserve(self, device: torch.device) -> int:
        leaves = (leaf for leaf in self.gradients.leaves.values() if leaf.device == device)
        return super().reserve(device) + (0 if self.gradients.held else bytes_of(leaves))

    def finish(self) -> Any:
        size, divisor = self.space.peers.size, self.ledger.divisor
        guesses = self._guesses.items()
        self.gradients.merge(
            outlasting_oom(lambda: {k: ratio(times(g, size), divisor(k)) for k, g in guesses})
        )
        return super().finish()
