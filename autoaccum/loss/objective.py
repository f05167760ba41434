"""Calls the user's loss on a micro-batch, and remembers what has been learned about it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum.batch.containers import detached, map_tensors
from autoaccum.internals import engine
from autoaccum.internals.recording import Recorder, graph_without_activations, lacks_activations
from autoaccum.loss import terms
from autoaccum.loss.terms import Key, Returned, Role, Rule, Term
from autoaccum.loss.totals import Totals
from autoaccum.loss.trust import Trust
from autoaccum.loss.unsplit import Scalars
from autoaccum.model.tracked import MicroBatch, TrackedModel
from autoaccum.step.search import Replan
from autoaccum.whole_loss.rowwise import Recipes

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


@dataclasses.dataclass
class CheckMemory:
    """Measuring is slow, so checks remember it. Sizes are in elements of the batch."""

    per_element: float = 0.0  # The bytes of a forward pass.
    fitted: float = 0.0  # The most that has been compared whole within a step's memory.


class Objective:
    how_to_declare = (
        "If it is only a mean or sum over samples, return `Loss(total, count)` or pass "
        "`reduction=`. If they do not lie along the first dimension, pass `split_batch=`."
    )

    def __init__(
        self, space: TrackedModel, compute_loss: ComputeLoss, reduction: str | None, trains: bool
    ) -> None:
        if reduction not in (None, "mean", "sum", "whole"):
            raise ValueError(
                f'reduction={reduction!r} is unknown. Give "mean" or "sum" (over the samples), '
                '"whole" to run the loss once on the whole batch, or None to have it found out.'
            )
        self.space, self.compute_loss, self.trains = space, compute_loss, trains
        self.is_declared, self.is_whole = reduction is not None, reduction == "whole"
        self.rule, self.trust = Rule(None if self.is_whole else reduction), Trust()
        self.errors: dict[Key, float] = {}  # Of each term, at the latest check.
        self.steps = 0  # That were split.
        self.check_memory = CheckMemory()
        self.recipes = Recipes(space, gradients=trains)
        self.too_large = math.inf  # The least batch, in elements, whose loss did not fit whole.
        self.replays_all = False  # Whether the whole loss has lacked room for a chunk's graph.
        self.sideways_rows: set[int] = set()  # Of extra outputs with their samples on another axis.
        self.differs_by_rank = self.breaks_in_parts = self.is_announced = False
        self.counts_first = False  # Whether the last step's terms needed different weights.
        # The loss's, once it has been seen. A rank without data never sees it.
        doubles = any(parameter.dtype is torch.float64 for parameter in space.parameters)
        self.dtype = torch.float64 if doubles else torch.get_default_dtype()
        self.graphs: dict[int, int] = {}  # The fingerprints of the current attempt's, by size.
        self.graph_size = 0  # The autograd nodes that the latest call made.
        self._several_terms = True
        self._needs_activations = self._needs_graph = False
        self.scalars = Scalars(space.model)
        self.offloads_outputs = False  # Whether the extra outputs have crowded the device.
        self.dense_gradients: list[int] = []  # The ids of the parameters that last had one.
        self.dtypes_seen: set[torch.dtype | None] = set()

    @property
    def wants_whole(self) -> bool:
        return self.is_whole or self.trust.reason is not None

    @property
    def must_run_whole(self) -> bool:
        return self.is_whole or self.trust.doubt is not None

    def ledger(self) -> Totals:
        return Totals()

    def call(self, piece: MicroBatch) -> tuple[Returned, Any]:
        space, nodes = self.space, engine.nodes_made()
        if space.autocast_dtype is None:
            loss = self.compute_loss(space.model, piece.data)
        else:
            with space.autocast():
                loss = self.compute_loss(space.model, piece.data)
        self.graph_size = engine.nodes_made() - nodes
        if type(loss) is Tensor and not loss.ndim:
            self.dtype = loss.dtype
            return loss, None
        loss, outputs = terms.unpack(loss)
        self.dtype = (loss if isinstance(loss, Tensor) else loss[0].total).dtype
        return loss, None if outputs is None else detached(outputs)

    def explore(self, roots: list[Tensor]) -> list[Tensor]:
        """Notes the latest call's graph and gives its leaves. Walking it takes time, so within one
        attempt a graph's size stands for the graph."""
        if self.graph_size in self.graphs:
            return []
        nodes = engine.nodes_of(roots)
        self.graphs[self.graph_size] = engine.fingerprint(nodes)
        return engine.leaves_in(nodes)

    def valued_terms(self, piece: MicroBatch) -> tuple[Returned, list[Term], Any]:
        """Like `call` and `terms.read`, with each term's own value. That costs time if needed."""
        recorder = Recorder()
        recording = self._several_terms
        with recorder if recording else contextlib.nullcontext():
            loss, outputs = self.call(piece)
        found = terms.read(loss, piece.samples, self.rule, recorder.values)
        several = isinstance(loss, Tensor) and len(found) > 1
        if several and not recording:
            self._several_terms = True
            raise Replan
        return loss, found, outputs

    def expect_several_terms(self) -> None:
        self._several_terms = True

    def note(self, ledger: Totals) -> None:
        """Stops recording values once a whole batch has had a single term."""
        self._several_terms = any(len(keys) > 1 for keys in ledger.signatures)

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
            if not lacks_activations(error):
                raise
            self._needs_activations = True
            raise Replan from None

    @contextlib.contextmanager
    def without_graph(self) -> Iterator[None]:
        """For passes whose value is all that counts, unless the loss differentiates something."""
        try:
            with self.without_activations() if self._needs_graph else torch.no_grad():
                yield
        except RuntimeError as error:
            if self._needs_graph or "require grad" not in str(error):
                raise
            self._needs_graph = True
            raise Replan from None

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
        rule, trust = self.rule, vars(self.trust)
        checked = {
            "steps": self.steps,
            "obstacles": (self.too_large, self.breaks_in_parts, self.differs_by_rank),
            "reading": (rule.reduction, rule.opened, rule.constant),
            "roles": {key: role._asdict() for key, role in rule.roles.items()},
            "trust": {k: sorted(v) if isinstance(v, frozenset) else v for k, v in trust.items()},
        }
        checks = {} if self.is_declared else {"checked": checked}
        ways = {"counts_first": self.counts_first, "replays_all": self.replays_all}
        return {"rule": {}, **ways, **checks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """No gradient confirmed the "rule" of a state without "checked", so checks start anew."""
        self.counts_first, self.replays_all = state["counts_first"], state.get("replays_all", False)
        if (checked := state.get("checked")) and not self.is_declared:
            self.steps = checked["steps"]
            self.too_large, self.breaks_in_parts, self.differs_by_rank = checked["obstacles"]
            reduction, opened, constant = checked["reading"]
            roles = {key: Role(**role) for key, role in checked["roles"].items()}
            self.rule = Rule(reduction, opened, roles, constant)
            trust: Any = {
                k: frozenset(v) if isinstance(v, list) else v for k, v in checked["trust"].items()
            }
            # The loss may have been mended since, so a doubt has to be proved again.
            self.trust = Trust(suspicion=trust["doubt"]) if trust["doubt"] else Trust(**trust)
