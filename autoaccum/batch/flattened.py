"""Finds the samples in Transformers' batches that lay them end to end: packed documents, and the
images of vision-language rows. Reading such a batch on a GPU makes the host wait for it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoaccum.batch.batch import Samples
from autoaccum.batch.containers import rebuilt
from autoaccum.batch.layout import AmbiguousBatch, Layout, Rows, rows_of
from autoaccum.batch.padding import IGNORED

_BOUNDS, _LONGEST = ("cu_seq_lens_q", "cu_seq_lens_k"), ("max_length_q", "max_length_k")
# By kind: the pixels, the grid of patches, and other fields with a row for each.
_VISUALS = {
    "image": ("pixel_values", "image_grid_thw", "image_sizes"),
    "video": ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts"),
}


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
        return rebuilt(data, [_of_documents(*item, spans, lengths) for item in data.items()])

    return Samples(len(starts), take, stops - starts)


def counts_across_rows(data: Any) -> bool:
    """Such bounds may have as many entries as there are rows, and must not be cut like them."""
    return isinstance(data, Mapping) and getattr(data.get(_BOUNDS[0]), "ndim", 0) == 1


def rows_with_images(data: Mapping[str, Any], config: Any) -> Samples | None:
    """For rows with any number of images each, which their placeholder tokens count."""
    tokens = data.get("input_ids")
    stretches: dict[str, np.ndarray] = {}  # Where each row's share of a field starts.
    if config is None or not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_meta:
        return None
    for kind, (pixels, grid, other) in _VISUALS.items():
        token = getattr(config, f"{kind}_token_id", getattr(config, f"{kind}_token_index", None))
        if token is None or not isinstance(data.get(pixels), Tensor):
            continue
        if data.get(grid) is not None:
            patches = data[grid].cpu().numpy().prod(1)
        elif data[pixels].ndim == 4 or data.get(other) is not None:
            patches = np.ones(len(data[pixels]), dtype=int)
        else:  # It has a row of images for each sample.
            continue
        if (firsts := _first_images((tokens == token).cpu().numpy(), patches)) is None:
            return None
        stretches |= {key: firsts for key in (grid, other) if data.get(key) is not None}
        stretches[pixels] = np.append(0, patches.cumsum())[firsts]
    if not stretches or any(len(data[key]) != edges[-1] for key, edges in stretches.items()):
        return None
    try:
        samples, take_text = Layout().read({k: v for k, v in data.items() if k not in stretches})
    except AmbiguousBatch:
        return None

    def take(rows: Rows) -> Any:
        fields = take_text(rows)
        for key, edges in stretches.items():
            index = np.r_[tuple(slice(*span) for span in _spans(edges[:-1], edges[1:], rows))]
            fields[key] = _items(data[key], index.tolist())
        return rebuilt(data, [fields[key] for key in data])

    return Samples(samples, take)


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
