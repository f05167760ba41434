"""The base of the jobs that compute a loss, and evaluation, which does no more than that."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from autoaccum.errors import SplitWarning
from autoaccum.memory.oom import outlasting_oom, recognise
from autoaccum.memory.planner import Planner
from autoaccum.memory.policy import Plan
from autoaccum.memory.tracker import uncounted
from autoaccum.step.attempts import Again
from autoaccum.step.batches import Batch
from autoaccum.step.batchnorm import uses_batch_statistics
from autoaccum.step.containers import detached, on_host
from autoaccum.step.job import Job
from autoaccum.step.ledger import Ledger
from autoaccum.step.numbers import Number, as_number
from autoaccum.step.objective import Objective
from autoaccum.step.outputs import Outputs
from autoaccum.step.snapshot import RandomState, Snapshot
from autoaccum.step.spectral import rewinder
from autoaccum.step.terms import WHOLE, Term
from autoaccum.step.vetting import Vetting
from autoaccum.step.whole import Obstacle, WholeLoss
from autoaccum.step.workspace import Piece

OnOutputs = Callable[[Any, Any], None]

_NOTHING = contextlib.nullcontext()
_NO_BATCHES = Ledger()  # Never written to.

logger = logging.getLogger("autoaccum")


class MayBeOneBatch(Exception):
    """A stream's loss has turned out to need the whole batch, and its first may be all there is."""

    def __init__(self, batch: Batch | None, random: RandomState) -> None:
        self.read, self.random = [batch.data] if batch and not batch.borrowed else [], random


class Scoring(Job):
    loss: Tensor  # Of all batches, once finished.

    def __init__(self, objective: Objective, planner: Planner, stream: bool) -> None:
        super().__init__(objective.space, planner)
        self.objective = objective
        self.joins = stream or self.space.peers.size > 1  # Whether a whole batch is still a part.
        self.ledger = _NO_BATCHES  # The finished batches, on all ranks.
        self.pending = _NO_BATCHES  # The latest attempt.
        self.runs_whole = False
        self.vetting, self.whole = Vetting(objective), WholeLoss(objective, planner.retries)
        self._is_stream, self._may_be_one = stream, stream and not objective.wants_whole

    def prepare(self, batch: Batch | None, plan: Plan, before: Snapshot) -> None:
        self.runs_whole = False
        if plan.parts > 1 or self.joins:
            self.vetting.count_step()
            self._choose_way(batch, before)
            if not self.runs_whole and self.vetting.check_if_due(batch, plan, before):
                self._choose_way(batch, before)
        self.objective.graphs = {}

    def start(self, batch: Batch | None, plan: Plan, is_first: bool) -> None:
        super().start(batch, plan, is_first)
        if self.trains and (plan.parts > 1 or self.joins) and not self.ledger.pieces:
            self.space.rewind = rewinder(self.space.modules)

    def _choose_way(self, batch: Batch | None, before: Snapshot) -> None:
        objective = self.objective
        if not objective.wants_whole:
            return
        if not self._is_stream or objective.is_whole:
            self.runs_whole = self.whole.prepare(batch)
        elif self._may_be_one:
            self.vetting = Vetting(objective)  # What it has found is not rolled back.
            raise MayBeOneBatch(batch, before.random)
        elif objective.trust.doubt and self.space.peers.vote(objective.breaks_in_parts)[0]:
            self.runs_whole = self.whole.prepare(batch, joins_ranks=False)

    @contextlib.contextmanager
    def unless_it_breaks(self, plan: Plan) -> Iterator[None]:
        """A stream's coupled loss runs in parts, or if it fails on half a pair, on each batch."""
        objective = self.objective
        try:
            yield
        except Exception as error:
            is_expected = objective.trust.doubt and plan.parts > 1 and self._is_stream
            if (
                not is_expected
                or objective.breaks_in_parts
                or recognise(error)
                or type(error) is Again
            ):
                raise
            objective.breaks_in_parts = True
            raise Again from None

    def over_ranks(self, ledger: Ledger) -> Ledger:
        """Closes a pass over a batch: what all ranks have added up."""
        total, ledger.graphs = ledger, set(self.objective.graphs.values())
        if self.space.peers.size > 1:
            ledger.read_from_device()
            total = Ledger()
            for share in self.space.peers.gather(ledger):
                total.absorb(share)
        if (self.joins or total.pieces > 1) and not self.runs_whole:
            self.vetting.review(total)
        return total

    def close_whole(self, loss: Number | None, plan: Plan, differentiable: bool) -> None:
        """Ends a pass of the whole-loss way, where the loss counts once for each sample."""
        ledger, samples = Ledger(), self.whole.samples
        if loss is not None:
            self.whole.require_same_on_all_ranks(loss)
            ledger.add([Term(WHOLE, as_number(loss) * samples, float(samples), [])], samples)
            ledger.pieces, ledger.differentiable = plan.parts, differentiable
        self.pending = self.over_ranks(ledger)

    def make_room(self, last_resort: bool) -> str | None:
        return self.whole.give_way(last_resort) if self.runs_whole else None

    def roll_back(self) -> None:
        self.vetting.roll_back()

    def conclude(self, batch: Batch | None, plan: Plan) -> None:
        self._batch = batch
        self.pending.rows.clear()  # They would grow with a stream.
        if self.ledger.pieces:
            self._total = self.objective.ledger()
            self._total.absorb(self.pending)
            self._total.absorb(self.ledger)
        else:
            self._total = self.pending

    def keep(self) -> None:
        if self.pending.pieces and not self.runs_whole:
            self.objective.note(self.pending)
        self._may_be_one = False
        self.whole.keep(self.runs_whole)
        if self._is_stream:
            self.vetting.next_batch(self._batch, self.pending.samples)
        self.ledger = self._total

    def final_loss(self) -> Number:
        return self.ledger.loss()

    def finish(self) -> Any:
        self.loss = outlasting_oom(self._loss_to_report)
        objective = self.objective
        if self.runs_whole and not (
            objective.is_whole or objective.is_announced or self._is_stream
        ):
            objective.is_announced = True
            logger.info(
                "The loss now runs once on the whole batch, and only its module calls are split, "
                "because %s. That %s and keeps their inputs and outputs on the device.",
                objective.trust.reason,
                "costs one more forward pass" if objective.trains else "is exact",
            )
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
        objective, obstacle = self.objective, self.whole.obstacle
        if self._is_stream and not objective.is_whole:
            obstacle = Obstacle.STREAM if objective.trains else Obstacle.EVALUATION
            obstacle = Obstacle.SHARDED if self.space.ranks.sharded else obstacle
        doubt = objective.trust.doubt or ("it runs whole" if objective.is_whole else None)
        if obstacle and (doubt := doubt or self.ledger.find_doubt()):
            cause = obstacle.value.format(layer=objective.recipes.coupling_layer)
            declare = "" if self.runs_whole else f" {objective.how_to_declare}"
            # A warning about a reported value must not use up the one about gradients.
            topic = "loss" if objective.trains or "loss" in self.space.warned else "evaluation"
            yield topic, f"This loss cannot be split exactly: {doubt}. {cause}.{declare}"
        rows = self.ledger.samples / self.ledger.pieces
        if rows in objective.sideways_rows and not self.runs_whole:
            yield (
                "outputs",
                f"An output has {rows:.0f} rows whatever the number of samples, which does not "
                "show where they lie. Return it with a row per sample: `output.movedim(1, 0)`.",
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
