"""Rearranges TRL's batches so that they can be cut, joined and trimmed, and puts them back."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.containers import children, map_tensors, rebuilt, tensors_in
from autoaccum.batch.merge import joined, own_rows

_CHOSEN, _REJECTED = "chosen ", "rejected "  # They prefix the fields that hold half of each pair.
# The names by which the Accumulator knows GRPO's tokens, and so pads and trims them.
_KNOWN_AS = {
    "prompt_mask": "GRPO's prompt attention_mask",
    "completion_mask": "GRPO's completion attention_mask",
    "completion_ids": "GRPO's completion input_ids",
}
_OWN_NAMES = {known: own for own, known in _KNOWN_AS.items()}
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
        for prefix, half in (_CHOSEN, slice(0, rows // 2)), (_REJECTED, slice(rows // 2, rows)):
            others |= {prefix + name: own_rows(batch[name], half, rows) for name in stacks}
        return others
    is_packed = isinstance(batch, Mapping) and batch.keys() >= {"cu_seq_lens_q", "position_ids"}
    if not is_packed or batch["position_ids"].ndim != 2 or len(batch["position_ids"]) == 1:
        return batch
    # Fields such as `cu_seq_lens_q` count through all packed rows, so they cannot be cut.
    kept = {name: value for name, value in batch.items() if name not in _ACROSS_ROWS}
    return kept | {_LEFT_OUT: " ".join(name for name in batch if name not in kept)}


def with_known_masks(batches: list[Any]) -> list[Any]:
    """GRPO's batches, with fields that show which of their tokens are padding.

    Prompts of other widths come from other generations. Padding them would move their tokens.
    """
    if not all(isinstance(batch, Mapping) and batch.keys() >= {*_KNOWN_AS} for batch in batches):
        return batches
    if len({batch["prompt_mask"].shape[1] for batch in batches}) > 1:
        return batches
    return [{_KNOWN_AS.get(name, name): value for name, value in b.items()} for b in batches]


def in_own_layout(batch: Any) -> Any:
    """Undoes `with_sample_rows` and `with_known_masks` for a micro-batch."""
    if not isinstance(batch, Mapping):
        return batch
    if not _OWN_NAMES.keys().isdisjoint(batch):
        batch = {_OWN_NAMES.get(name, name): value for name, value in batch.items()}
    for chosen in [name for name in batch if str(name).startswith(_CHOSEN)]:
        batch, name = dict(batch), chosen.removeprefix(_CHOSEN)
        batch[name] = joined([batch.pop(chosen), batch.pop(_REJECTED + name)], None)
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
