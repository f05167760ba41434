"""The pass that gives the loss of some batches, without a gradient."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from autoaccum._torch import NOTHING
from autoaccum.accumulate import Sums, run_once
from autoaccum.attempt import Attempt, Mode, Result
from autoaccum.batch.containers import detached, on_host
from autoaccum.batch.merge import Outputs
from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.facts import Doubt, Facts, Lesson
from autoaccum.loss.objective import Objective, Recording
from autoaccum.memory.tracker import uncounted

OnOutputs = Callable[[Any, Any], None]


class Evaluate:
    """Batches count as one wherever their sums add up. Any other value is the mean of each
    batch's own, weighted by its samples."""

    def __init__(self, objective: Objective, wants_outputs: bool, is_stream: bool) -> None:
        self._objective, self.wants_outputs, self._is_stream = objective, wants_outputs, is_stream
        self.sums: Sums | None = None  # Of the batches that are done, while they add up.
        self._samples = 0
        self._weighted: dict[str, tuple[Tensor, int]] = {}  # Each value's sum, and its samples.

    def probe(self, micro_batch: MicroBatch, facts: Facts) -> None:
        with self._objective.forward_only(facts.differentiates):
            self._objective.call(micro_batch)

    def run(self, attempt: Attempt) -> Result | Lesson:
        with self._objective.forward_only(attempt.facts.differentiates):
            result = self._run(attempt)
        attempt.strategy.reset()
        if isinstance(result, Lesson):
            return result
        # Nothing may allocate once the attempt has succeeded, so the batch is added in here.
        sums, weighted = result.carried, dict(self._weighted)
        for name, value in result.values.items():
            total, samples = weighted.get(name, (0, 0))
            wide = torch.promote_types(value.dtype, torch.float32)
            weighted[name] = total + value.to(wide) * result.samples, samples + result.samples
        if self._samples and sums:
            sums = self._added(sums)
        return result._replace(carried=(sums, weighted))

    def take_in(self, result: Result) -> None:
        """A batch has succeeded on every rank."""
        self._samples += result.samples
        self.sums, self._weighted = result.carried

    def outputs_of(self, call: Callable[[], Any]) -> tuple[Any, Any]:
        """Makes a call of the loss. Its outputs are its extra ones, or else the model's own."""
        model, splitter = self._objective.model.module, self._objective.model.splitter
        heard: list[Any] = []

        def listen(module: Any, inputs: Any, output: Any) -> None:
            if module is model and not (splitter and splitter.is_in_chunk):
                heard.append(_predictions(output))

        if splitter and self.wants_outputs:
            splitter.on_outputs = listen
        with model.register_forward_hook(listen) if self.wants_outputs else NOTHING:
            made = call()
        outputs = (made.returned if isinstance(made, Recording) else made).outputs
        if self.wants_outputs and outputs is None:
            if len(heard) != 1:
                raise ValueError(
                    f"Metrics need the model's outputs, but `compute_loss` called it {len(heard)} "
                    "times. Return `loss, (outputs, targets)` from it."
                )
            # In a tuple of its own, or the model's pair could be taken for (outputs, targets).
            outputs = _ModelOutputs(heard.pop())
        return made, on_host(detached(outputs)) if self.wants_outputs else None

    def _run(self, attempt: Attempt) -> Result | Lesson:
        mode = attempt.plan.mode
        if mode is Mode.UNSPLIT:
            return run_once(attempt, self._run_whole, None)
        sums = Sums(attempt, self._objective)
        if mode is Mode.WHOLE_BATCH:
            # A named loss that needs its whole batch must not cost the others their sums.
            added = self._add_up(sums, None) if attempt.facts.unsummed and self._is_stream else None
            if isinstance(added, Lesson):
                return added
            attempt.start.restore()
            result = run_once(attempt, self._run_whole, None)
            return result if isinstance(result, Lesson) else result._replace(carried=added and sums)
        return self._add_up(sums, self.outputs_of)

    def _add_up(self, sums: Sums, outputs_of: Any) -> Result | Lesson:
        solution = sums.accumulate(None, outputs_of) or sums.solve(slopes=False)
        if isinstance(solution, Lesson):
            return solution
        assert solution and sums.totals
        return Result(sums.totals.samples, solution.values, carried=sums)

    def _run_whole(self, batch: MicroBatch) -> Result:
        returned, outputs = self.outputs_of(lambda: self._objective.call(batch))
        return Result(batch.samples, returned.values(returned.loss()), outputs=outputs)

    def _added(self, sums: Sums) -> Sums | None:
        if not (self.sums and self.sums.totals and sums.totals):
            return None
        totals = self.sums.totals.plus(sums.totals)
        if isinstance(totals, Doubt):
            return None
        if sums.record is None:
            sums.continue_from(self.sums)
        sums.totals = totals
        return sums

    def close(self, attempt: Attempt) -> Result | Lesson:
        values = {name: total / samples for name, (total, samples) in self._weighted.items()}
        if self.sums and self.sums.totals and self.sums.totals.samples == self._samples:
            sums = Sums(attempt, self._objective)
            sums.continue_from(self.sums)
            solution = sums.solve(slopes=False, have_added_up=True)
            if solution and not isinstance(solution, Lesson):
                values |= solution.values
        return Result(self._samples, values)


class _ModelOutputs(dict[str, Any]):
    """Marks what the model itself returned, to which the batch's targets have yet to be added."""

    def __init__(self, outputs: Any) -> None:
        super().__init__(outputs=outputs)


def hand_over(outputs: Outputs, batch: Batch | None, on_outputs: OnOutputs) -> None:
    """Gives a finished batch's outputs and targets to the user."""
    if outputs:
        with uncounted(), torch.no_grad():
            joined = outputs.joined()
            if isinstance(joined, tuple) and len(joined) == 2:
                on_outputs(*joined)
            else:
                own = joined["outputs"] if isinstance(joined, _ModelOutputs) else joined
                on_outputs(own, batch and _targets(batch.data))
    outputs.clear()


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
