"""Keeps for each kind of module call how it can be cut, and which modules need the whole batch."""

import contextlib
import weakref
from collections.abc import Hashable, Iterator

import numpy as np
from torch import nn

from autoaccum.internals.recording import lacks_activations
from autoaccum.layers.batchnorm import uses_batch_statistics
from autoaccum.memory.oom import recognise, release_frames
from autoaccum.model.tracked import TrackedModel
from autoaccum.planning.plan import Replan
from autoaccum.whole_loss.calls import Call
from autoaccum.whole_loss.rowwise import Recipe, Trial

_ITEMS = 5  # As three and two: an odd part shows up code that pairs its rows.
_MOST_LEFT_WHOLE = 3  # Arguments that are suspected of having as many rows by chance.
_MOST_RESTARTS = 4  # A module that the loss builds anew needs a trial in every run.


class Refused(Replan):
    """A module has turned out to need the whole batch."""


class Recipes:
    def __init__(self, model: TrackedModel, gradients: bool) -> None:
        self._model, self._gradients = model, gradients
        self._known: weakref.WeakKeyDictionary[nn.Module, dict[tuple[Hashable, ...], Recipe | None]]
        self._known = weakref.WeakKeyDictionary()
        self._refused: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._refusals: dict[type, int] = {}
        self._differentiating: set[type] = set()  # Modules whose forward needs its activations.
        self.coupling_layer: str | None = None  # The innermost whose rows affect each other.
        self._has_traces, self._restarts = False, 0

    def forget(self) -> None:
        self._known.clear()

    def require_no_traces(self) -> None:
        """Ends a run of the loss, which is void if a hook has handed it a trial's tensors.

        Not sooner, since the loss may empty its list of them only at the end.
        """
        has_traces, self._has_traces = self._has_traces, False
        self._restarts = self._restarts + 1 if has_traces else 0
        if has_traces:
            raise Replan("a hook has kept tensors from a trial") from None

    @contextlib.contextmanager
    def learning_about(self, module: nn.Module) -> Iterator[bool]:
        """Yields whether a forward pass of `module` needs its activations, as far as is known."""
        try:
            yield type(module) in self._differentiating
        except RuntimeError as error:
            if not lacks_activations(error) or type(module) in self._differentiating:
                raise
            self._differentiating.add(type(module))
            raise Replan("a module differentiates something") from None

    def refuse(self, module: nn.Module) -> Refused:
        """For what only a real batch shows."""
        self._refused.add(module)
        self._refusals[type(module)] = self._refusals.get(type(module), 0) + 1
        return Refused(f"{type(module).__name__} needs the whole batch")

    def of(self, call: Call, samples: int, chunk: int) -> Recipe | None:
        """For a call on so many `samples`, of which a `chunk` is thought to fit."""
        module = call.module
        is_bare = not (module._modules or module._parameters or module._buffers)
        # A module that the loss builds anew at each call would be refused for ever.
        is_refused = module in self._refused or self._refusals.get(type(module), 0) > 64
        if is_bare or is_refused or uses_batch_statistics(module) or not call.rows:
            return None
        # They may group the nodes or edges, and a trial's few would each be alone in their group.
        if self._model.has_graphs and call.has_integers:
            return None
        known, kind = self._known.setdefault(module, {}), call.kind()
        with_rows = call.with_rows()
        if call.rows == 1:  # Nothing can be tried, but a larger call may have been.
            fitting = (r for (k, _), r in known.items() if k == kind and r)
            return next((recipe for recipe in fitting if {*recipe.cut} <= {*with_rows}), None)
        if (kind, with_rows) not in known:
            if self._restarts >= _MOST_RESTARTS:
                return None
            is_safe = call.is_repeatable and not call.may_point_at_rows
            is_safe = is_safe and not call.groups_rows(samples)
            known[kind, with_rows] = self._find(call, samples, chunk) if is_safe else None
        return known[kind, with_rows]

    def _find(self, call: Call, samples: int, chunk: int) -> Recipe | None:
        with_rows = call.with_rows()
        suspects = [i for i in with_rows if np.shape(call.leaves[i])[1:] in ((), (call.rows,))]
        left_out = [(i,) for i in suspects[:_MOST_LEFT_WHOLE]] if len(with_rows) > 1 else []
        for whole in ((), *left_out):
            cut = tuple(i for i in with_rows if i not in whole)
            items = min(max(chunk, 2), _ITEMS)
            trial = self._try(call, cut, samples, items)
            if not (trial.recipe or trial.couples) and 1 < chunk < 4:
                trial = self._try(call, cut, samples, 4)  # One row trips up sound code too.
            if trial.couples:
                self.coupling_layer = type(call.module).__name__
            if trial.recipe or not trial.raised:
                return trial.recipe
        return None

    def _try(self, call: Call, cut: tuple[int, ...], samples: int, items: int) -> Trial:
        """The most thorough trial that fits. With room for one item, only the form can be seen."""
        tries = (items, self._gradients), (2, self._gradients), (2, False), (1, False)
        for count, gradients in dict.fromkeys(tries):
            trial = Trial(self._model, call, cut, samples, count)
            try:
                with self.learning_about(call.module) as differentiates:
                    trial.run(gradients, differentiates)
                break
            except Exception as error:
                if count == 1 or not recognise(error):
                    raise
                release_frames(error)
        self._has_traces |= trial.leaves_traces
        return trial
