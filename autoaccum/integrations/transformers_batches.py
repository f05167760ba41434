"""Rearranges TRL's batches so that they can be cut, joined and trimmed, and puts them back."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.containers import children, map_tensors, rebuilt, tensors_in

_PAIRED = "paired "  # Prefixes the fields that have been given a row for each pair.
_LEFT_OUT = "fields left out"  # A field that names those to make anew for each micro-batch.
_ACROSS_ROWS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def by_generation(trainer: Any, batches: list[Any]) -> list[list[Any]]:
    """A step's batches, in the groups that can count as one batch.

    Some of GRPO's losses divide by all the tokens that were generated together with a batch. With
    `steps_per_generation` below `gradient_accumulation_steps`, that number changes within a step.
    """
    if getattr(trainer, "loss_type", None) not in ("dapo", "cispo", "vespo") or len(batches) == 1:
        return [batches]
    groups = itertools.groupby(batches, lambda batch: float(batch.get("num_items_in_batch", 0)))
    return [list(group) for _, group in groups]


def stacks_pairs(trainer: Any) -> bool:
    """Whether a batch holds all chosen answers, and then all rejected ones."""
    return any(
        kind.__module__.startswith("trl.") and kind.__name__ in ("DPOTrainer", "RewardTrainer")
        for kind in type(trainer).__mro__
    )


def with_sample_rows(batch: Any, has_pairs: bool) -> Any:
    """Rearranges a batch of TRL's so that it can be cut between rows."""
    if has_pairs:
        rows = len(batch["input_ids"])
        stacks = [k for k, v in batch.items() if any(t.shape[:1] == (rows,) for t in tensors_in(v))]
        others = {name: value for name, value in batch.items() if name not in stacks}
        return others | {_PAIRED + name: paired(batch[name], rows) for name in stacks}
    is_packed = isinstance(batch, Mapping) and batch.keys() >= {"cu_seq_lens_q", "position_ids"}
    if not is_packed or batch["position_ids"].ndim != 2 or len(batch["position_ids"]) == 1:
        return batch
    # Fields such as `cu_seq_lens_q` count through all packed rows, so they cannot be cut.
    kept = {name: value for name, value in batch.items() if name not in _ACROSS_ROWS}
    return kept | {_LEFT_OUT: " ".join(name for name in batch if name not in kept)}


def in_own_layout(batch: Any) -> Any:
    """Undoes `with_sample_rows` for a micro-batch."""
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
        made = dict(zip(_ACROSS_ROWS, values, strict=True))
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


def in_one_row(parts: Sequence[Any]) -> Any:
    """Joins the outputs for the documents of a padding-free row."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat([*parts], 1) if first.ndim > 1 else first
    if children(first) is None:
        return first
    fields = zip(*([value for _, value in children(part) or ()] for part in parts), strict=True)
    return rebuilt(first, [in_one_row(field) for field in fields])
