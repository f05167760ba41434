"""Calls the user's loss on a micro-batch, and remembers what has been learned about it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum.step import graph, terms
from autoaccum.step.attempts import Again
from autoaccum.step.containers import detached, map_tensors
from autoaccum.step.ledger import Ledger
from autoaccum.step.numbers import Arriving
from autoaccum.step.recording import Recorder, graph_without_activations
from autoaccum.step.terms import Returned, Rule, Term
from autoaccum.step.unsplit import Scalars
from autoaccum.step.workspace import Piece, Workspace

ComputeLoss = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class DefaultLoss:
    criterion: Callable[..., Any] | None
    evaluating: bool = False

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        is_sequence = isinstance(batch, (list, tuple))
        if not is_sequence and isinstance(batch, Mapping) and self.criterion is None:
            output = model(**batch)
            loss = (
                output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
            )
            if loss is None:
                raise ValueError(
                    "`model(**batch)` gave no `.loss`. Put the labels in the batch, or pass "
                    "`compute_loss=`."
                )
            return loss
        if not is_sequence or len(batch) != 2:
            raise TypeError(
                f"A batch ({type(batch).__name__}) is not an (inputs, targets) pair for the "
                "criterion. Pass `compute_loss=` to say how its loss is computed."
            )
        inputs, targets = batch
        if self.evaluating:
            with torch.no_grad():  # Only the criterion's graph is read.
                outputs = map_tensors(_as_leaf, model(inputs))
        else:
            outputs = model(inputs)
        if self.criterion is None:
            return nn.functional.cross_entropy(outputs, targets)
        return self.criterion(outputs, targets)


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def choose_loss(compute_loss: Any, criterion: Any) -> ComputeLoss:
    if compute_loss is None:
        return DefaultLoss(criterion)
    if criterion is not None:
        raise ValueError("Give `compute_loss` or `criterion`, not both: call one from the other.")
    if not callable(compute_loss) or isinstance(compute_loss, nn.modules.loss._Loss):
        raise TypeError(
            f"`compute_loss` must be a function of (model, batch), not {compute_loss!r}. "
            "Pass a loss of (outputs, targets) as `criterion=`."
        )
    return compute_loss


class Objective:
    def __init__(self, space: Workspace, compute_loss: ComputeLoss, reduction: str | None) -> None:
        if reduction not in (None, "mean", "sum"):
            raise ValueError(
                f'reduction={reduction!r} is unknown. Give "mean" or "sum" (over the samples), or '
                "None to have it read from the loss."
            )
        self.space = space
        self.compute_loss = compute_loss
        self.rule = Rule(reduction=reduction, settled=reduction is not None)
        self.counts_first = False  # Whether the last step's terms needed different weights.
        # The loss's, once it has been seen. A rank without data never sees it.
        doubles = any(parameter.dtype is torch.float64 for parameter in space.parameters)
        self.dtype = torch.float64 if doubles else torch.get_default_dtype()
        self.graph_size = 0  # The autograd nodes that the latest call made.
        self.plain_graph_sizes: set[int] = set()  # Graphs whose leaves were all in the model.
        self._several_terms = True
        self._needs_activations = False
        self.scalars = Scalars(space.model)
        self.offloads_outputs = False  # Whether the extra outputs have crowded the device.
        self.dense_gradients: list[int] = []  # The ids of the parameters that last had one.
        self._unsure: list[Arriving] = []
        self.dtypes_seen: set[torch.dtype | None] = set()

    def ledger(self) -> Ledger:
        return Ledger(self.rule.epsilons)

    def call(self, piece: Piece) -> tuple[Returned, Any]:
        space, nodes = self.space, graph.nodes_made()
        if space.autocast_dtype is None:
            loss = self.compute_loss(space.model, piece.data)
        else:
            with space.autocast():
                loss = self.compute_loss(space.model, piece.data)
        self.graph_size = graph.nodes_made() - nodes
        if type(loss) is Tensor and not loss.ndim:
            self.dtype = loss.dtype
            return loss, None
        loss, outputs = terms.unpack(loss)
        self.dtype = (loss if isinstance(loss, Tensor) else loss[0].total).dtype
        return loss, None if outputs is None else detached(outputs)

    def valued_terms(self, piece: Piece) -> tuple[Returned, list[Term], Any]:
        """Like `call` and `terms.read`, with each term's own value. That costs time if needed."""
        recorder = Recorder()
        recording = self._several_terms
        with recorder if recording else contextlib.nullcontext():
            loss, outputs = self.call(piece)
        found = terms.read(loss, piece.samples, self.rule, recorder.values)
        several = isinstance(loss, Tensor) and len(found) > 1
        if several and not recording:
            self._several_terms = True
            raise Again
        return loss, found, outputs

    def expect_several_terms(self) -> None:
        self._several_terms = True

    def note(self, ledger: Ledger) -> None:
        """Stops recording values once a whole batch has had a single term."""
        self._several_terms = any(len(keys) > 1 for keys in ledger.signatures)

    def require_tried(self, ledger: Ledger) -> None:
        """Calls for another trial if a term has joined the loss since the last one."""
        rule = self.rule
        if rule.tried and (new := [key for key in ledger.totals if key not in rule.tried]):
            rule.tried += new
            rule.settled = False
            raise Again

    def find_doubt(self, ledger: Ledger) -> str | None:
        """Why a finished step that had several parts may not be exact."""
        unsure = ledger.unsure
        if isinstance(unsure, Tensor):
            if not unsure.is_meta:
                self._unsure.append(Arriving(unsure))
            unsure = 0.0
        while self._unsure and (arrived := self._unsure[0].read()) is not None:
            unsure += arrived
            del self._unsure[0]
        if unsure:
            return "it divides a sum by a number that may be a clamped count of 0"
        return self.rule.doubt or ledger.find_doubt()

    @contextlib.contextmanager
    def without_activations(self) -> Iterator[None]:
        """For passes whose graph is only read, unless the loss differentiates it itself."""
        if self._needs_activations:
            yield
            return
        try:
            with graph_without_activations():
                yield
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):  # torch.func's words, and ours.
                raise
            self._needs_activations = True
            raise Again from None

    def tolerance(self) -> float:
        """The relative difference that rounding alone can make."""
        space = self.space
        dtypes = self.dtypes_seen | {self.dtype, space.autocast_dtype}
        dtypes |= {parameter.dtype for parameter in space.parameters}
        if dtypes & {torch.float16, torch.bfloat16} or torch.is_autocast_enabled(space.device.type):
            return 3e-2
        if torch.float32 in dtypes:
            return 1e-4 if space.device.type == "cpu" else 3e-3  # GPUs convolve in TF32.
        return 1e-6

    def state_dict(self) -> dict[str, Any]:
        return {"rule": dataclasses.asdict(self.rule), "counts_first": self.counts_first}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts_first = state["counts_first"]
        if not self.rule.settled:
            self.rule = Rule(**state["rule"])
