"""The job that computes the loss of some batches, and no gradient."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.batch import Batch
from autoaccum.batch.containers import detached, on_host
from autoaccum.batch.outputs import Outputs
from autoaccum.checks.way import Scoring
from autoaccum.loss.objective import Objective
from autoaccum.loss.totals import Totals
from autoaccum.memory.tracker import uncounted
from autoaccum.model.tracked import MicroBatch
from autoaccum.planning.planner import Planner
from autoaccum.planning.policy import Split

OnOutputs = Callable[[Any, Any], None]

_NOTHING = contextlib.nullcontext()


class Evaluation(Scoring):
    """The loss of all batches as one. `on_outputs` gets each finished batch, once."""

    def __init__(
        self, objective: Objective, planner: Planner, stream: bool, on_outputs: OnOutputs | None
    ) -> None:
        super().__init__(objective, planner, stream)
        self._on_outputs = on_outputs
        self._outputs = Outputs()
        self._targets: Any = None

    def run(self, batch: Batch | None, plan: Split) -> None:
        ledger = self.objective.ledger()
        if self.runs_whole:
            with self.whole.running(batch, plan) as whole:
                if whole:
                    self._score(whole, batch, ledger)
            self.close_whole(ledger.loss() if whole else None, plan, False)
            return
        with self.unless_it_breaks(plan):
            for piece in self.space.pieces(batch, plan, ahead=self.ahead):
                self._score(piece, batch, ledger)
        self.space.ranks.reset()
        self.pending = self.over_ranks(ledger)

    def rehearse(self, piece: MicroBatch) -> None:
        with self._reading():
            self.objective.call(piece)

    def collect(self, batch: Batch | None, results: list[tuple[Any, int]]) -> None:
        """Holds micro-batches' outputs, or (outputs, targets), until their batch has succeeded."""
        if self._on_outputs:
            self._targets = batch and _targets(batch.data)
            for outputs, samples in results:
                self._outputs.add(on_host(outputs), samples)

    def discard(self) -> None:
        self._outputs.clear()

    def keep(self) -> None:
        super().keep()
        if self._on_outputs and self._outputs:
            with uncounted(), torch.no_grad():
                outputs = self._outputs.joined()
                is_pair = isinstance(outputs, tuple) and len(outputs) == 2
                self._on_outputs(*(outputs if is_pair else (outputs, self._targets)))
        self.discard()

    def _score(self, piece: MicroBatch, batch: Batch | None, ledger: Totals) -> None:
        with self._reading(), self._listening() as heard:
            loss, found, outputs = self.objective.valued_terms(piece)
        if self.runs_whole:
            self.whole.require_no_leaks(loss)
        elif isinstance(loss, Tensor):
            self.objective.explore([loss])
        if self._on_outputs and outputs is None:
            if len(heard) != 1:
                raise ValueError(
                    f"Metrics need the model's outputs, but `compute_loss` called it {len(heard)} "
                    "times. Return `loss, (outputs, targets)` from it."
                )
            # A pair from the model is not (outputs, targets).
            outputs = (heard[0], _targets(piece.data)) if isinstance(heard[0], tuple) else heard[0]
        if piece.real:
            ledger.add(found, piece.samples)
            own = self.whole.samples if self.runs_whole else piece.samples
            if own:
                self.collect(batch, [(self.whole.own(outputs), own)])

    def _reading(self) -> contextlib.AbstractContextManager[Any]:
        # The counts are in the graph, so one is built, but it keeps no activations.
        objective = self.objective
        return (
            objective.without_graph()
            if objective.rule.reduction
            else objective.without_activations()
        )

    @contextlib.contextmanager
    def _listening(self) -> Iterator[list[Any]]:
        """Yields a list that will hold the predictions of each call of the model."""
        heard: list[Any] = []

        splitter = self.whole.splitter if self.runs_whole else None

        def listen(module: Any, inputs: Any, output: Any) -> None:
            if module is self.space.model and not (splitter and splitter.is_in_chunk):
                heard.append(detached(_predictions(output)))  # Its graph holds this hook.

        if splitter and self._on_outputs:
            splitter.on_outputs = listen
        with self.space.model.register_forward_hook(listen) if self._on_outputs else _NOTHING:
            yield heard


def _predictions(output: Any) -> Any:
    if not isinstance(output, Mapping):
        return getattr(output, "logits", output)
    if "logits" in output:
        return output["logits"]
    return {name: value for name, value in output.items() if name != "loss"}


def _targets(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("labels", batch)
    return batch[1] if isinstance(batch, list | tuple) and len(batch) == 2 else batch
