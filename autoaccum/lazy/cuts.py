"""Decides along which dimension a call is cut. A wrong guess costs memory, but is never wrong."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum import _torch
from autoaccum.lazy.layout import Cut, Spec
from autoaccum.lazy.operators import Call, Shapes
from autoaccum.lazy.signatures import UNUSED
from autoaccum.lazy.tensor import Lazy, cut_of, has_rows, spec_of

# The cut that leads, that of each tensor argument, and that of each result. None is for a tensor
# that every chunk gets whole, and for a sum.
Found = tuple[Cut, list[Cut | None], list[Any]]


class Cuts:
    """`edges` cut the batch's samples. Tensors made from `weights` alone hold none, and stay whole.

    A result of at most `small` bytes is lazy only if one of its inputs is.
    """

    def __init__(self, edges: tuple[int, ...], small: int, weights: Iterable[Tensor]) -> None:
        self.edges, self._small = edges, small
        self._weights = set(map(_torch.storage_id, weights))
        self._by_shape: dict[tuple[int, ...], Cut] = {}
        self._by_size = {edges[-1]: edges} if edges[-1] > 1 else {}

    def of(self, call: Call, shapes: Shapes) -> Found | None:
        """The largest lazy argument decides, or the one that is written to."""
        tensors, written = call.tensors, call.written()
        if written and not (len(written) == 1 and written[0] is tensors[0] and cut_of(written[0])):
            return None
        lazies = [place for place, tensor in enumerate(tensors) if has_rows(tensor)]
        lazies = [0] if written else sorted(lazies, key=lambda place: -tensors[place].numel())
        for place in lazies:
            if (cut := cut_of(tensors[place])) is None:
                continue
            if cut.home is not None:
                if found := _at_home(call, shapes, cut):
                    return found
            elif shapes.signature and (found := _along(call, shapes, shapes.letters[place], cut)):
                return found
        for cut in () if lazies else self._guesses(call, shapes):
            if found := with_result_cut(call, shapes, cut):
                return found
        return None

    def note(self, spec: Spec, cut: Cut | None) -> None:
        """Backward makes tensors from real ones, and they should be cut as forward's were."""
        if cut is not None and cut.home is None:
            self._by_shape[spec.shape] = cut
            self._by_size.setdefault(cut.edges[-1], cut.edges)

    def are_weights(self, tensors: Sequence[Tensor]) -> bool:
        self._weights.update(_torch.storage_id(t) for t in tensors if isinstance(t, nn.Parameter))
        return bool(tensors) and all(map(self._is_weight, tensors))

    def note_results(self, tensors: Sequence[Tensor], are_weights: bool) -> None:
        """Other results are struck off, since one may reuse the address of a weight's copy."""
        storages = map(_torch.storage_id, tensors)
        self._weights.update(storages) if are_weights else self._weights.difference_update(storages)

    def _is_weight(self, tensor: Tensor) -> bool:
        """An expanded weight, such as a class token for each sample, does not count as one."""
        is_known = type(tensor) is not Lazy and _torch.storage_id(tensor) in self._weights
        return is_known and tensor.layout is torch.strided and 0 not in tensor.stride()

    def _guesses(self, call: Call, shapes: Shapes) -> Iterator[Cut]:
        """For a large result of whole tensors, the likeliest cuts first."""
        spec = shapes.specs[0]
        if spec is None or spec.nbytes <= self._small or shapes.signature is None:
            return
        # A result that is smaller than an operand, such as a weight's gradient, stays whole. One
        # that is made from a sum has to be over twice as large, to be worth the sweep for that sum.
        for tensor in call.tensors:
            size = spec_of(tensor).span * tensor.element_size()
            is_sum = type(tensor) is Lazy and tensor.cell.waits
            is_smaller = spec.nbytes <= 2 * size if is_sum else spec.nbytes < size
            if is_smaller and not self._is_weight(tensor):
                return
        shape, samples = spec.shape, self.edges[-1]
        known = [Cut(dim, self._by_size[n]) for dim, n in enumerate(shape) if n in self._by_size]
        guesses = [self._by_shape[shape]] if shape in self._by_shape else []
        guesses += [cut for cut in known if cut.dim < len(shape) - 1]
        if samples > 1 and shape and shape[0] % samples == 0:  # Tokens, or several views of each.
            guesses.append(Cut(0, tuple(edge * (shape[0] // samples) for edge in self.edges)))
        long = [dim for dim, size in enumerate(shape[:-1]) if size >= len(self.edges) - 1]
        by_position = [Cut(dim, self._even(shape[dim])) for dim in long]  # As in one long sample.
        yield from (cut for cut in itertools.chain(guesses, by_position, known) if cut.home is None)

    def _even(self, size: int) -> tuple[int, ...]:
        chunks = len(self.edges) - 1
        return tuple(chunk * size // chunks for chunk in range(chunks + 1))


def with_result_cut(call: Call, shapes: Shapes, cut: Cut) -> Found | None:
    """The cuts that give the first result this `cut`, if the signature allows it."""
    return shapes.signature and _along(call, shapes, shapes.signature.outputs[0], cut)


def _along(call: Call, shapes: Shapes, letters: str, cut: Cut) -> Found | None:
    """If the signature allows `cut` for the tensor that has these `letters`."""
    letter = letters[cut.dim : cut.dim + 1]
    if not letter.isalpha() or shapes.signature is None:
        return None
    found: list[Any] = []
    specs = [*map(spec_of, call.tensors), *shapes.specs]
    for spec, own in zip(specs, [*shapes.letters, *shapes.signature.outputs], strict=False):
        is_extra_result = len(found) > len(call.tensors)
        if own == UNUSED or spec is None or not spec.nbytes or letter not in own:
            found.append(UNUSED if own == UNUSED else None)
            # An empty tensor that would have to be cut prevents the cut, unless it is only a
            # placeholder: a vector, or an extra result, such as attention's under `no_grad`.
            is_placeholder = is_extra_result or (spec and len(spec.shape) <= 1)
            if spec and not is_placeholder and letter in own[: len(spec.shape)]:
                return None
        elif spec.shape[dim := own.index(letter)] == cut.edges[-1]:
            found.append(Cut(dim, cut.edges))
        else:
            return None
    return cut, found[: len(call.tensors)], found[len(call.tensors) :]


def _at_home(call: Call, shapes: Shapes, cut: Cut) -> Found | None:
    """Inside one chunk nothing is cut, so any operator will do."""
    if call.draws and not shapes.signature:
        return None
    own = [cut_of(tensor) for tensor in call.tensors]
    if any(
        has_rows(t) and not (o and o.home == cut.home)
        for t, o in zip(call.tensors, own, strict=True)
    ):
        return None
    outputs = [cut.at_home(spec.shape) if spec and spec.shape else None for spec in shapes.specs]
    return cut, own, outputs
