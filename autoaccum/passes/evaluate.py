"""Computes the loss of some batches, and no gradient."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.containers import detached, on_host
from autoaccum.batch.merge import Outputs
from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.checks.way import Way
from autoaccum.loss.terms import Term
from autoaccum.loss.totals import Totals
from autoaccum.memory.tracker import uncounted
from autoaccum.model.micro_batches import MicroBatches
from autoaccum.parallel.strategy import Strategy
from autoaccum.step.transaction import Result

OnOutputs = Callable[[Any, Any], None]

_NOTHING = contextlib.nullcontext()


def hand_over(outputs: Outputs, batch: Batch | None, on_outputs: OnOutputs) -> None:
    """Gives a committed batch's outputs, or (outputs, targets), to the user."""
    if outputs:
        with uncounted(), torch.no_grad():
            joined = outputs.joined()
            is_pair = isinstance(joined, tuple) and len(joined) == 2
            on_outputs(*(joined if is_pair else (joined, batch and _targets(batch.data))))
        outputs.clear()


class Evaluate:
    """Without `outputs`, none are collected."""

    def __init__(self, way: Way, outputs: Outputs | None, strategy: Strategy) -> None:
        self._way, self._objective, self._outputs = way, way.objective, outputs
        self._strategy, self.hears_model = strategy, outputs is not None

    def probe(self, micro_batch: MicroBatch) -> None:
        with self._reading():
            self._objective.call(micro_batch)

    def run(self, micro_batches: MicroBatches) -> Result:
        way, totals = self._way, Totals()
        if way.runs_whole:
            with way.whole.running(micro_batches) as whole:
                if whole:
                    self._add(whole, totals)
            loss = totals.loss() if whole else None
            return Result(way.whole.totals(loss, totals, micro_batches.plan))
        with way.unless_it_breaks(micro_batches.plan):
            for micro_batch in micro_batches:
                self._add(micro_batch, totals)
        self._strategy.reset()
        return Result(totals)

    def read(self, micro_batch: MicroBatch) -> tuple[list[Term], Any]:
        with self._reading(), self._listening() as heard:
            loss, found, outputs = self._objective.valued_terms(micro_batch)
        if self._way.runs_whole:
            self._way.whole.require_no_leaks(loss)
        elif isinstance(loss, Tensor):
            self._objective.explore([loss])
        if self._outputs is not None and outputs is None:
            if len(heard) != 1:
                raise ValueError(
                    f"Metrics need the model's outputs, but `compute_loss` called it {len(heard)} "
                    "times. Return `loss, (outputs, targets)` from it."
                )
            is_tuple = isinstance(heard[0], tuple)  # The model's is not (outputs, targets).
            outputs = (heard[0], _targets(micro_batch.data)) if is_tuple else heard[0]
        return found, outputs if self.hears_model else None

    def _add(self, micro_batch: MicroBatch, totals: Totals) -> None:
        whole, samples = self._way.whole if self._way.runs_whole else None, micro_batch.samples
        found, outputs = self.read(micro_batch)
        if micro_batch.real:
            totals.add(found, samples)
            if whole:
                outputs, samples = whole.own(outputs), whole.samples
            if self._outputs is not None and samples:
                self._outputs.add(on_host(outputs), samples)

    def _reading(self) -> contextlib.AbstractContextManager[Any]:
        # The counts are in the graph, so one is built, but it keeps no activations.
        if self._objective.rule.reduction:
            return self._objective.without_graph()
        return self._objective.without_activations()

    @contextlib.contextmanager
    def _listening(self) -> Iterator[list[Any]]:
        """Yields a list that will hold the predictions of each call of the model."""
        heard: list[Any] = []
        model, is_wanted = self._objective.model.module, self._outputs is not None
        splitter = self._way.whole.splitter if self._way.runs_whole else None

        def listen(module: Any, inputs: Any, output: Any) -> None:
            if module is model and not (splitter and splitter.is_in_chunk):
                heard.append(detached(_predictions(output)))  # Its graph holds this hook.

        if splitter and is_wanted:
            splitter.on_outputs = listen
        with model.register_forward_hook(listen) if is_wanted else _NOTHING:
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
