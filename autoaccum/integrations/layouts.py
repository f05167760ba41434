"""Gives TRL's batches a row per sample before they are cut, and their own layout afterwards."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.containers import children, map_tensors, rebuilt, tensors_in

_PAIRED = "paired "
_OF_ALL_ROWS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_LEFT_OUT = "fields left out"


def stacks_pairs(trainer: Any) -> bool:
    """Whether a batch holds all chosen answers, and then all rejected ones."""
    return any(
        kind.__module__.startswith("trl.") and kind.__name__ in ("DPOTrainer", "RewardTrainer")
        for kind in type(trainer).__mro__
    )


def for_cutting(batch: Any, has_pairs: bool) -> Any:
    if has_pairs:
        rows = len(batch["input_ids"])
        stacks = [k for k, v in batch.items() if any(t.shape[:1] == (rows,) for t in tensors_in(v))]
        others = {name: value for name, value in batch.items() if name not in stacks}
        return others | {_PAIRED + name: paired(batch[name], rows) for name in stacks}
    is_packed = isinstance(batch, Mapping) and batch.keys() >= {"cu_seq_lens_q", "position_ids"}
    if not is_packed or batch["position_ids"].ndim != 2 or len(batch["position_ids"]) == 1:
        return batch
    # These count through all packed rows, so they are made anew for each micro-batch.
    kept = {name: value for name, value in batch.items() if name not in _OF_ALL_ROWS}
    return kept | {_LEFT_OUT: " ".join(name for name in batch if name not in kept)}


def for_the_loss(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return batch
    for name in [name for name in batch if str(name).startswith(_PAIRED)]:
        batch = dict(batch)
        batch[name.removeprefix(_PAIRED)] = stacked(batch.pop(name))
    if _LEFT_OUT in batch:
        batch, is_first = dict(batch), batch["position_ids"] == 0
        starts = is_first.flatten().nonzero().flatten()
        bounds = torch.cat([starts, starts.new_tensor([is_first.numel()])]).int()
        longest, owners = int(bounds.diff().max()), is_first.flatten().cumsum(0).int() - 1
        values = bounds, bounds, longest, longest, owners.view_as(is_first)
        made = dict(zip(_OF_ALL_ROWS, values, strict=True))
        batch.update({name: made[name] for name in batch.pop(_LEFT_OUT).split()})
    return batch


def paired(value: Any, rows: int) -> Any:
    def pair(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (2, -1)).movedim(0, 1) if tensor.shape[:1] == (rows,) else tensor

    return map_tensors(pair, value)


def stacked(value: Any) -> Any:
    return map_tensors(
        lambda t: t.movedim(1, 0).flatten(0, 1) if t.shape[1:2] == (2,) else t, value
    )


def is_padding_free(batch: Any, samples: int) -> bool:
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return isinstance(tokens, Tensor) and tokens.ndim == 2 and len(tokens) == 1 < samples


def in_one_row(parts: Sequence[Any]) -> Any:
    """Joins the outputs for the documents of a padding-free row."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat([*parts], 1) if first.ndim > 1 else first
    if children(first) is None:
        return first
    fields = zip(*([value for _, value in children(part) or ()] for part in parts), strict=True)
    return rebuilt(first, [in_one_row(field) for field in fields])
