"""Calls the user's loss on a micro-batch, and remembers what has been learned about it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoaccum.batch.containers import detached
from autoaccum.batch.split import MicroBatch
from autoaccum.internals import engine
from autoaccum.internals.recording import Recorder, graph_without_activations, lacks_activations
from autoaccum.loss import named, terms
from autoaccum.loss.named import Named
from autoaccum.loss.terms import Key, Returned, Rule, Term
from autoaccum.loss.totals import Totals
from autoaccum.loss.trust import Trust
from autoaccum.loss.unsplit import Scalars
from autoaccum.model.default_loss import ComputeLoss
from autoaccum.model.tracked import TrackedModel
from autoaccum.planning.plan import Replan

_NO_VALUES: Any = contextlib.nullcontext()


class Called(NamedTuple):
    loss: Returned
    outputs: Any
    named: Named


class Objective:
    def __init__(
        self, model: TrackedModel, compute_loss: ComputeLoss, reduction: str | None, trains: bool
    ) -> None:
        if reduction not in (None, "mean", "sum", "whole"):
            raise ValueError(
                f'reduction={reduction!r} is unknown. Give "mean" or "sum" (over the samples), '
                '"whole" to run the loss once on the whole batch, or None to have it found out.'
            )
        self.model, self.compute_loss, self.trains = model, compute_loss, trains
        self.is_declared, self.is_whole = reduction is not None, reduction == "whole"
        self.rule, self.trust = Rule(None if self.is_whole else reduction), Trust()
        self.errors: dict[Key, float] = {}  # Of each term, at the latest check.
        self.steps = 0  # That were split.
        self.sideways_rows: set[int] = set()  # Of extra outputs with their samples on another axis.
        self.unfit_names: set[str] = set()  # Named losses whose parts give no whole.
        self.breaks_in_parts = False  # Whether it has raised on a part of a batch.
        self.counts_first = False  # Whether the last step's terms needed different weights.
        # The loss's, once it has been seen. A rank without data never sees it.
        doubles = any(parameter.dtype is torch.float64 for parameter in model.parameters)
        self.dtype = torch.float64 if doubles else torch.get_default_dtype()
        self.graphs: dict[int, int] = {}  # The fingerprints of the current attempt's, by size.
        self.graph_size = 0  # The autograd nodes that the latest call made.
        self._several_terms = True
        self._needs_activations = self._needs_graph = False
        self.scalars = Scalars(model.module)
        self.dtypes_seen: set[torch.dtype | None] = set()

    @property
    def wants_whole(self) -> bool:
        return self.is_whole or self.trust.reason is not None

    @property
    def must_run_whole(self) -> bool:
        return self.is_whole or self.trust.doubt is not None

    def call(self, micro_batch: MicroBatch) -> Called:
        model, nodes = self.model, engine.nodes_made()
        if model.autocast_dtype is None:
            loss = self.compute_loss(model.module, micro_batch.data)
        else:
            with model.autocast():
                loss = self.compute_loss(model.module, micro_batch.data)
        self.graph_size = engine.nodes_made() - nodes
        if type(loss) is Tensor and not loss.ndim:
            self.dtype = loss.dtype
            return Called(loss, None, {})
        loss, outputs, names = named.unpack(loss)
        self.dtype = (loss if isinstance(loss, Tensor) else loss[0].total).dtype
        return Called(loss, None if outputs is None else detached(outputs), names)

    def explore(self, roots: list[Tensor]) -> list[Tensor]:
        """Notes the latest call's graph and gives its leaves. Walking it takes time, so within one
        attempt a graph's size stands for the graph."""
        if self.graph_size in self.graphs:
            return []
        nodes = engine.nodes_of(roots)
        self.graphs[self.graph_size] = engine.fingerprint(nodes)
        return engine.leaves_in(nodes)

    def valued_terms(self, micro_batch: MicroBatch) -> tuple[Returned, list[Term], Any]:
        """Like `terms`, with each term's own value. That costs time if needed."""
        recording = self._several_terms
        loss, found, outputs = self.terms(micro_batch, recording)
        several = isinstance(loss, Tensor) and len(found) > 1
        if several and not recording:
            self._several_terms = True
            raise Replan("the loss has several terms")
        return loss, found, outputs

    def terms(self, micro_batch: MicroBatch, recording: bool) -> tuple[Returned, list[Term], Any]:
        """Calls the loss and reads it. Its named losses go with the first term."""
        with Recorder() if recording or self._records_names else _NO_VALUES as recorder:
            called = self.call(micro_batch)
        values = recorder.values if recorder else {}
        return called.loss, self._read(called, micro_batch, values), called.outputs

    @property
    def _records_names(self) -> bool:
        return named.RECORDED in self.rule.named.values()

    def _read(self, called: Called, batch: MicroBatch, values: Mapping[Any, Any]) -> list[Term]:
        found = terms.read(called.loss, batch, self.rule, values)
        if called.named:
            if named.TRAINED in called.named and not torch.is_grad_enabled():
                self._needs_graph = True  # What was declared holds for the trained loss alone.
                raise Replan("the named losses need a graph")
            named.attach(called.named, found, batch, self.rule, values)
        return found

    def expect_several_terms(self) -> None:
        self._several_terms = True

    def note(self, totals: Totals) -> None:
        """Stops recording values once a whole batch has had a single term."""
        self._several_terms = any(len(keys) > 1 for keys in totals.signatures)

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
            raise Replan("the loss differentiates something") from None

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
            raise Replan("the loss needs a graph") from None

    def tolerance(self) -> float:
        """The relative difference that rounding alone can make."""
        model = self.model
        dtypes = self.dtypes_seen | {self.dtype, model.autocast_dtype}
        dtypes |= {parameter.dtype for parameter in model.parameters}
        if dtypes & {torch.float16, torch.bfloat16} or torch.is_autocast_enabled(model.device.type):
            return 3e-2
        if torch.float32 in dtypes:
            return 1e-4 if model.device.type == "cpu" else 3e-3  # GPUs convolve in TF32.
        return 1e-6

    def findings(self) -> str:
        if reason := self.trust.reason:
            return f"The loss runs whole, with its module calls split, because {reason}."
        errors = ", ".join(f"{name} {error:.1e}" for (name, _), error in self.errors.items())
        return errors and f"It runs in one pass. Each term's own gradient is off by: {errors}."
