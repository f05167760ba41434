"""Transformers' batches: the padding of text, documents packed into a row, and a row's images
or audio clips.

Each is found by reading values, so for a batch on a GPU the host waits.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoaccum.batch.containers import children, is_sequence, rebuilt
from autoaccum.batch.layout import AmbiguousBatch, Layout, Rows, Samples, rows_of

IGNORED = -100  # A label that torch's losses pass over.

_MASK = "attention_mask"
_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8)
_NARROWEST = 2  # A shifted loss needs a position to predict from, and one to predict.
# What trimmed widths are rounded up to: 16, 32, 48, 64, 96, 128, 192 and so on.
_WIDTHS = np.union1d(16 << np.arange(32), 48 << np.arange(32))
_BOUNDS, _LONGEST = ("cu_seq_lens_q", "cu_seq_lens_k"), ("max_length_q", "max_length_k")
_CLIP_MASKS = ("feature_attention_mask", "input_features_mask")
# By kind: the pixels or features, the grid of patches, and other fields with a row for each.
_MEDIA = {
    "image": ("pixel_values", "image_grid_thw", ("image_sizes",)),
    "video": ("pixel_values_videos", "video_grid_thw", ("second_per_grid_ts",)),
    "audio": ("input_features", "", _CLIP_MASKS),
}
# A mapping with none of these has neither packed documents nor media laid end to end.
END_TO_END_KEYS = frozenset(["position_ids", _BOUNDS[0], *(own[0] for own in _MEDIA.values())])

Path = tuple[Any, ...]


class Sequences(NamedTuple):
    """The fields of one width, such as an encoder's, and the columns that each row needs."""

    # What each field's padding is filled with, or None where it holds anything.
    fillers: dict[Path, float | None]
    width: int
    widest: int  # That a micro-batch may be. It is more than `width` where padding may be added.
    elements: int  # In one column of one row.
    starts: np.ndarray
    stops: np.ndarray
    reads_padding: np.ndarray  # Whether a row's first label is predicted from its left padding.
    has_masked_row: bool  # One that is all masked attends to all of its padding.
    is_rounded: bool = True  # Whether a micro-batch's width is.

    @property
    def sides(self) -> tuple[bool, bool]:
        return bool(self.starts.any()), bool((self.stops < self.width).any())

    def rounded(self, widths: Any) -> Any:
        if not self.is_rounded:
            return widths
        return np.minimum(_WIDTHS[_WIDTHS.searchsorted(widths)], self.widest)


class Columns(NamedTuple):
    fillers: dict[Path, float | None]
    left: int  # How many are taken off on each side.
    right: int  # Negative if some are added.


class Trim(tuple[Columns, ...]):
    """What one micro-batch loses, for each width in its batch."""

    @property
    def columns(self) -> int:
        return sum(own.left + own.right for own in self)

    def applied_to(self, data: Any) -> Any:
        def trimmed(path: Path, value: Any) -> Any:
            for fillers, left, right in self:
                if path in fillers and right < 0:
                    return _widened(value[:, left:], -right, fillers[path])
                if path in fillers:
                    return value[:, left : value.shape[1] - right].contiguous()
            return value

        return _map_fields(trimmed, data)


class Padding(NamedTuple):
    groups: list[Sequences]
    kind: int  # The same where the same fields are padded on the same sides with the same values.

    @classmethod
    def of(cls, data: Any, samples: int) -> "Padding | None":
        """None if there is none. For a batch on a GPU, the host waits."""
        by_width: dict[int, dict[Path, Tensor]] = {}
        for path, tensor in _tensors(data, ()):
            if (
                tensor.ndim > 1
                and tensor.numel()
                and len(tensor) == samples
                and tensor.layout is torch.strided
                and _CLIP_MASKS[0] not in path  # Its encoder takes clips of one length.
            ):
                by_width.setdefault(tensor.shape[1], {})[path] = tensor
        groups = [group for fields in by_width.values() if (group := _sequences(fields))]
        if not any(any(group.sides) for group in groups):
            return None
        kind = [(group.fillers, group.sides, bool(group.reads_padding.any())) for group in groups]
        return cls(groups, zlib.crc32(repr(kind).encode()))

    def up_to(self, widths: Sequence[int]) -> "Padding":
        """Lets the longest rows be rounded up beyond the batch, as far as `widths` that have run.

        Further on, a table of positions may end. Nothing is added on the left, where it would give
        the first label a position to be predicted from.
        """
        groups = [
            g._replace(widest=max(g.width, width)) if g.sides[1] and not g.has_masked_row else g
            for g, width in zip(self.groups, widths, strict=True)
        ]
        return self._replace(groups=groups)

    def trim(self, rows: Rows) -> Trim:
        """For a micro-batch: to the next of a few widths."""
        return self.trim_to(rows, Sequences.rounded)

    def tightest(self, rows: Rows) -> Trim:
        return self.trim_to(rows, lambda _, needed: needed)

    def trim_to(self, rows: Rows, width_for: Callable[[Sequences, int], int]) -> Trim:
        """`width_for(group, columns that the rows need)` says how many are left."""
        columns = []
        for group in self.groups:
            start, stop = int(group.starts[rows].min()), int(group.stops[rows].max())
            width = min(int(width_for(group, stop - start)), group.widest)
            start = max(min(start, group.width - width), 0)
            columns.append(Columns(group.fillers, start, group.width - start - width))
        return Trim(columns)

    def lengths(self) -> np.ndarray:
        return np.sum([group.stops - group.starts for group in self.groups], 0)


def has_mask(data: Any, path: Path = ()) -> bool:
    """Whether a batch may have padding, at a glance."""
    return any(
        (type(key) is str and _MASK in key)
        or (not isinstance(value, Tensor) and has_mask(value, (*path, key)))
        for key, value in _fields(data, path) or ()
    )


def _fields(data: Any, path: Path) -> Any:
    """Those of a mapping, or of a tuple around it. A list further in holds samples."""
    is_outer = not path and is_sequence(data) and len(data) <= 3
    return children(data) if is_outer or isinstance(data, Mapping) else None


def _map_fields(function: Callable[[Path, Any], Any], data: Any, path: Path = ()) -> Any:
    if (items := _fields(data, path)) is None:
        return function(path, data)
    return rebuilt(data, [_map_fields(function, value, (*path, key)) for key, value in items])


def _tensors(data: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(data, Tensor) and not (data.is_meta or data.is_nested):
        yield path, data
    for key, value in _fields(data, path) or ():
        yield from _tensors(value, (*path, key))


def _sequences(fields: dict[Path, Tensor]) -> Sequences | None:
    flat = {path: tensor for path, tensor in fields.items() if tensor.ndim == 2}
    masks = [path for path in flat if _MASK in str(path[-1])]
    labels = [path for path in flat if str(path[-1]).endswith("labels")]
    if not (masks or labels) or any(_MASK in str(path[-1]) for path in fields.keys() - flat):
        return None
    arrays = {path: _as_array(tensor) for path, tensor in flat.items()}
    marks = [arrays[path] != 0 for path in masks] or [arrays[path] != IGNORED for path in labels]
    needed, fillers = np.logical_or.reduce(marks), dict[Path, float | None].fromkeys(fields)
    # Without a mask, a label that is ignored before the first is still a decoder's input.
    outside = ~(np.maximum.accumulate(needed[:, ::-1], 1)[:, ::-1])
    if masks:
        outside |= ~np.maximum.accumulate(needed, 1)
    is_masked = ~needed.any(1) & bool(masks)
    outside[is_masked] = False
    needed, first = ~outside, (np.arange(len(outside)), (~outside).argmax(1))
    reads_padding = np.zeros(len(outside), dtype=bool)
    for path, array in arrays.items() if outside.any() else ():
        padding = array[outside]
        filler = np.partition(padding, len(padding) // 2)[len(padding) // 2].item()
        if path in labels and (array == IGNORED).any():
            filler = IGNORED
        elif 2 * np.count_nonzero(padding == filler) <= len(padding):
            filler = 0 if "mask" in str(path[-1]) or "weight" in str(path[-1]) else None
        fillers[path] = filler
        if filler is not None:  # What stands out in the padding may count, such as a label there.
            needed |= array != filler
        if path in labels:
            reads_padding |= (first[1] > 0) & (array[first] != IGNORED)
    width = needed.shape[1]
    # On the left, the last column of padding predicts the first label.
    starts = np.maximum(needed.argmax(1) - 1, 0)
    stops = np.where(needed.any(1), width - needed[:, ::-1].argmax(1), 0)
    stops = np.minimum(np.maximum(stops, starts + _NARROWEST), width)
    elements = sum(tensor.shape[2:].numel() for tensor in fields.values())
    has_masked_row = bool(is_masked.any())
    return Sequences(fillers, width, width, elements, starts, stops, reads_padding, has_masked_row)


def _widened(tensor: Tensor, columns: int, filler: float | None) -> Tensor:
    """Without a filler the last column is repeated, since 0 may be no valid value."""
    last = tensor[:, -1:] if filler is None else torch.full_like(tensor[:, -1:], filler)
    return torch.cat([tensor, *[last] * columns], 1)


def _as_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()


def padded_alike(batches: Sequence[Any], config: Any) -> list[Any]:
    """The batches, with their text padded to the widest. Fields that cannot be are left alone."""
    tensors = [{path: t for path, t in _tensors(data, ()) if t.ndim > 1} for data in batches]
    groups: dict[tuple[int, ...], dict[Path, list[Tensor]]] = {}  # By their width in each batch.
    for path in tensors[0]:
        column = [own[path] for own in tensors if path in own]
        widths = tuple(tensor.shape[1] for tensor in column)
        if len(column) == len(batches) and len(set(widths)) > 1:
            groups.setdefault(widths, {})[path] = column
    padded: dict[Path, list[Tensor]] = {}
    for widths, fields in groups.items():
        padded |= _padded_group(fields, max(widths), config)

    def replaced(index: int) -> Any:
        return _map_fields(lambda p, v: padded[p][index] if p in padded else v, batches[index])

    return [replaced(index) for index in range(len(batches))]


def _padded_group(
    fields: dict[Path, list[Tensor]], width: int, config: Any
) -> dict[Path, list[Tensor]]:
    """Fields that have one width in each batch. Nothing, unless all of them can be padded."""
    names = {path: str(path[-1]) for path in fields}
    flat = [path for path, column in fields.items() if column[0].ndim == 2]
    masks = [path for path in flat if _MASK in names[path]]
    labels = [path for path in flat if names[path].endswith("labels")]
    if masks:
        is_padding = [_as_array(mask) == 0 for mask in fields[masks[0]]]
        left, right = (any(own[:, end].any() for own in is_padding) for end in (0, -1))
        on_left = left and not right
    elif labels and all(path in labels or names[path].startswith("decoder_") for path in fields):
        is_padding, on_left = [_as_array(own) == IGNORED for own in fields[labels[0]]], False
    else:
        return {}
    padded = {}
    for path, column in fields.items():
        pairs = zip(column, is_padding, strict=True)
        shown = [_as_array(tensor)[where] for tensor, where in pairs] if path in flat else [[]]
        filler = _filler(names[path], np.concatenate(shown), config)
        if filler is None or (filler == IGNORED and column[0].dtype not in _LABEL_DTYPES):
            return {}
        padded[path] = [_padded(tensor, width, filler, on_left) for tensor in column]
    return padded


def _filler(name: str, shown: np.ndarray, config: Any) -> float | None:
    """What to pad a field with, given the values that its padding has so far. None if unknown."""
    if "mask" in name or name.endswith("inputs_embeds"):
        return 0
    if name.endswith("labels"):
        return IGNORED
    values, counts = np.unique(shown, return_counts=True)
    is_token = name.endswith("input_ids")
    if not (is_token or name.endswith(("token_type_ids", "position_ids"))):
        return values.item() if len(values) == 1 else None  # 0 could be a target that counts.
    if len(values):
        return values[counts.argmax()].item()
    token = getattr(config, "pad_token_id", None)
    return token if is_token and isinstance(token, int) and token >= 0 else 0


def _padded(tensor: Tensor, width: int, filler: float, on_left: bool) -> Tensor:
    rows, own, *rest = tensor.shape
    if own == width:
        return tensor
    wide = tensor.new_full((rows, width, *rest), filler, pin_memory=tensor.is_pinned())
    wide.narrow(1, width - own if on_left else 0, own).copy_(tensor)
    return wide


def documents_in(data: Mapping[str, Any]) -> Samples | None:
    """For one row of several documents, which `position_ids` or `cu_seq_lens_q` tell apart."""
    positions: Any = data.get("position_ids")
    labels: Any = data.get("labels")
    bounds = data.get(_BOUNDS[0])
    tokens = data.get("input_ids", data.get("inputs_embeds"))
    if not (isinstance(tokens, Tensor) and tokens.ndim > 1 and len(tokens) == 1) or tokens.is_meta:
        return None
    shape = tokens.shape[:2]
    if isinstance(bounds, Tensor):
        edges = bounds.flatten().cpu().numpy()
    elif _has_shape(positions, shape) and data.get("attention_mask") is None:
        edges = np.append(np.flatnonzero(positions[0].cpu().numpy() == 0), shape[1])
    else:
        return None
    edges = np.union1d(edges, [0, shape[1]])
    cuts = edges[1:-1]
    if _has_shape(labels, shape):  # Or a cut would lose a target.
        cuts = cuts[labels[0].cpu().numpy()[cuts] == IGNORED]
    shared = (value for key, value in data.items() if key not in _BOUNDS)
    if not len(cuts) or not all(_has_shape(v, shape) or _is_shared(v) for v in shared):
        return None
    starts, stops = np.append(0, cuts), np.append(cuts, shape[1])

    def take(rows: Rows) -> Any:
        spans = _spans(starts, stops, rows)
        inner = [np.diff(edges[(start <= edges) & (edges <= stop)]) for start, stop in spans]
        lengths = np.concatenate(inner)
        fields = {key: _of_documents(key, value, spans, lengths) for key, value in data.items()}
        if isinstance(rows, list) and _has_shape(labels, shape):
            # The row's first label has no token before it. Behind another document, it would.
            firsts = np.cumsum([0, *(stop - start for start, stop in spans[:-1])])
            fields["labels"] = fields["labels"].clone()
            for first in firsts[np.equal(rows, 0)].tolist():
                fields["labels"][:, first].fill_(IGNORED)
        return rebuilt(data, list(fields.values()))

    return Samples(len(starts), take, stops - starts, is_end_to_end=True)


def may_be_packed(data: Any) -> bool:
    """Whether it has the fields and the shape of a packed row. No values are read."""
    if not isinstance(data, Mapping):
        return False
    is_one_row = getattr(data.get("position_ids"), "shape", ())[:-1] == (1,)
    return data.get(_BOUNDS[0]) is not None or (is_one_row and data.get(_MASK) is None)


def counts_across_rows(data: Any) -> bool:
    """Such bounds may have as many entries as there are rows, and must not be cut like them."""
    return isinstance(data, Mapping) and getattr(data.get(_BOUNDS[0]), "ndim", 0) == 1


def rows_with_images(data: Mapping[str, Any], config: Any) -> Samples | None:
    """For rows with any number of images or clips each, which their placeholder tokens count."""
    tokens = data.get("input_ids")
    stretches: dict[str, np.ndarray] = {}  # Where each row's share of a field starts.
    if config is None or not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_meta:
        return None
    for kind, (pixels, grid, others) in _MEDIA.items():
        token = getattr(config, f"{kind}_token_id", getattr(config, f"{kind}_token_index", None))
        if token is None or not isinstance(data.get(pixels), Tensor):
            continue
        present = [key for key in (grid, *others) if data.get(key) is not None]
        if grid in present:
            patches = data[grid].cpu().numpy().prod(1)
        elif data[pixels].ndim == 4 or present:
            patches = np.ones(len(data[pixels]), dtype=int)
        else:  # It has a row of images for each sample.
            continue
        if (firsts := _first_images((tokens == token).cpu().numpy(), patches)) is None:
            return None
        stretches |= dict.fromkeys(present, firsts)
        stretches[pixels] = np.append(0, patches.cumsum())[firsts]
    if not stretches or any(len(data[key]) != edges[-1] for key, edges in stretches.items()):
        return None
    try:
        text = Layout().read({k: v for k, v in data.items() if k not in stretches})
    except AmbiguousBatch:
        return None

    def take(rows: Rows) -> Any:
        fields = text.take(rows)
        for key, edges in stretches.items():
            index = np.r_[tuple(slice(*span) for span in _spans(edges[:-1], edges[1:], rows))]
            fields[key] = _items(data[key], index.tolist())
        return rebuilt(data, [fields[key] for key, _ in data.items()])

    return Samples(text.number, take, is_end_to_end=True)


def _has_shape(value: Any, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == shape


def _is_shared(value: Any) -> bool:
    return (
        not value.ndim if isinstance(value, Tensor) else isinstance(value, str | float | int | None)
    )


def _spans(starts: np.ndarray, stops: np.ndarray, rows: Rows) -> list[tuple[int, int]]:
    if isinstance(rows, slice):
        return [(int(starts[rows.start]), int(stops[rows.stop - 1]))]
    return [(int(starts[row]), int(stops[row])) for row in rows]


def _of_documents(key: str, value: Any, spans: list[tuple[int, int]], lengths: np.ndarray) -> Any:
    if value is None:
        return None
    if key in _BOUNDS:
        bounds = torch.from_numpy(np.append(0, lengths.cumsum())).to(value.dtype)
        return bounds.view(*value.shape[:-1], -1).to(value.device, non_blocking=value.is_cuda)
    if key in _LONGEST:
        return int(lengths.max())
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    parts = [value[:, start:stop] for start, stop in spans]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _first_images(is_placeholder: np.ndarray, patches: np.ndarray) -> np.ndarray | None:
    """The index of each row's first image, and then the number of images."""
    tokens, shares = np.append(0, is_placeholder.sum(1).cumsum()), np.append(0, patches.cumsum())
    # Each image has tokens in proportion to its patches, or else one run of them.
    runs = (np.diff(is_placeholder.astype(np.int8), prepend=0) == 1).sum(1)
    if runs.sum() == len(patches):
        return np.append(0, runs.cumsum())
    firsts = np.searchsorted(shares * tokens[-1], tokens * shares[-1])
    fits = tokens[-1] and np.array_equal(shares[firsts] * tokens[-1], tokens * shares[-1])
    return firsts if fits else None


def _items(values: Any, index: list[int]) -> Any:
    """None for no images, which is how a model is told so."""
    if not index:
        return None
    return [values[i] for i in index] if isinstance(values, list) else rows_of(values, index)
