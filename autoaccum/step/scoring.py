"""The base of the jobs that compute a loss, and evaluation, which does no more than that."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from autoaccum.errors import SplitWarning
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.planner import Planner
from autoaccum.memory.policy import Plan
from autoaccum.memory.tracker import uncounted
from autoaccum.step.batches import Batch
from autoaccum.step.batchnorm import uses_batch_statistics
from autoaccum.step.containers import on_host
from autoaccum.step.job import Job
from autoaccum.step.ledger import Ledger
from autoaccum.step.numbers import Number
from autoaccum.step.objective import Objective
from autoaccum.step.outputs import Outputs
from autoaccum.step.snapshot import Snapshot
from autoaccum.step.trial import settle
from autoaccum.step.workspace import Piece

OnOutputs = Callable[[Any, Any], None]

_NOTHING = contextlib.nullcontext()
_NO_BATCHES = Ledger({})  # Never written to.


class Scoring(Job):
    loss: Tensor  # Of all batches, once finished.

    def __init__(self, objective: Objective, planner: Planner, stream: bool) -> None:
        super().__init__(objective.space, planner)
        self.objective = objective
        self.joins = stream or self.space.peers.size > 1  # Whether a whole batch is still a part.
        self.ledger = _NO_BATCHES  # The finished batches, on all ranks.
        self.pending = _NO_BATCHES  # The latest attempt.

    def prepare(self, batch: Batch | None, plan: Plan, before: Snapshot) -> None:
        if (plan.parts > 1 or self.joins) and not self.objective.rule.settled:
            settle(self.objective, batch, before)

    def over_ranks(self, ledger: Ledger) -> Ledger:
        """Closes a pass over a batch: what all ranks have added up."""
        total = ledger
        if self.space.peers.size > 1:
            ledger.read_from_device()
            total = self.objective.ledger()
            for share in self.space.peers.gather(ledger):
                total.absorb(share)
        if self.joins or total.pieces > 1:
            self.objective.require_tried(total)
        return total

    def conclude(self, batch: Batch | None, plan: Plan) -> None:
        self.pending.rows.clear()  # They would grow with a stream.
        if self.ledger.pieces:
            self._total = self.objective.ledger()
            self._total.absorb(self.pending)
            self._total.absorb(self.ledger)
        else:
            self._total = self.pending

    def keep(self) -> None:
        if self.pending.pieces:
            self.objective.note(self.pending)
        self.ledger = self._total

    def final_loss(self) -> Number:
        return self.ledger.loss()

    def finish(self) -> Any:
        self.loss = outlasting_oom(self._loss_to_report)
        doubts = outlasting_oom(lambda: list(self._doubts())) if self.ledger.pieces > 1 else ()
        for topic, text in doubts:
            if topic not in self.space.warned:
                warnings.warn(text, SplitWarning, stacklevel=_depth_of_user_code())
                self.space.warned.add(topic)

    def _loss_to_report(self) -> Tensor:
        loss = self.final_loss()
        # Not bf16, which would hide slow progress.
        dtype = torch.float64 if self.objective.dtype is torch.float64 else torch.float32
        if isinstance(loss, Tensor):
            return loss if loss.dtype is dtype else loss.to(dtype)
        return torch.full((), loss, dtype=dtype, device=self.space.device)

    def _doubts(self) -> Iterator[tuple[str, str]]:
        """Each way in which the result may differ from the unsplit one: its topic and its text."""
        if doubt := self.objective.find_doubt(self.ledger):
            yield (
                "loss",
                f"This loss cannot be split exactly: {doubt}. If it is a mean or sum over samples, "
                "say so: return `Loss(total, count)` or pass `reduction=`. If it couples them, use "
                "`TwoStage`. If they do not lie along the first dimension, pass `split_batch=`.",
            )
        if not self.space.batchnorm and any(map(uses_batch_statistics, self.space.modules)):
            yield (
                "batchnorm",
                "BatchNorm now takes its statistics from each micro-batch, so the update depends "
                "on the split. Pass `batchnorm_group=32` (or another size) to make it the same for "
                "every split, or put those layers in eval mode.",
            )


class Evaluation(Scoring):
    """The loss of all batches as one. `on_outputs` gets each finished batch, once."""

    def __init__(
        self, objective: Objective, planner: Planner, stream: bool, on_outputs: OnOutputs | None
    ) -> None:
        super().__init__(objective, planner, stream)
        self._on_outputs = on_outputs
        self._outputs = Outputs()
        self._targets: Any = None

    def run(self, batch: Batch | None, plan: Plan) -> None:
        ledger = self.objective.ledger()
        for piece in self.space.pieces(batch, plan, ahead=self.ahead):
            self._score(piece, batch, ledger)
        self.space.ranks.reset()
        self.pending = self.over_ranks(ledger)

    def rehearse(self, piece: Piece) -> None:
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

    def _score(self, piece: Piece, batch: Batch | None, ledger: Ledger) -> None:
        with self._reading(), self._listening() as heard:
            _, found, outputs = self.objective.valued_terms(piece)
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
            self.collect(batch, [(outputs, piece.samples)])

    def _reading(self) -> contextlib.AbstractContextManager[Any]:
        # The counts are in the graph, so one is built, but it keeps no activations.
        return (
            torch.no_grad()
            if self.objective.rule.reduction
            else self.objective.without_activations()
        )

    @contextlib.contextmanager
    def _listening(self) -> Iterator[list[Any]]:
        """Yields a list that will hold the predictions of each call of the model."""
        heard: list[Any] = []

        def listen(module: Any, inputs: Any, output: Any) -> None:
            heard.append(_predictions(output))

        with self.space.model.register_forward_hook(listen) if self._on_outputs else _NOTHING:
            yield heard


def _depth_of_user_code() -> int:
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("autoaccum."):
        depth, frame = depth + 1, frame.f_back
    return depth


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
