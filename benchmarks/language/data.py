"""Random documents of log-normal lengths, and the ways to collate them."""

import math

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.models import IGNORED, Batch

BATCH_SIZE = 32
LOADER_SIZE = 8  # Of ordinary accumulation.
SIGMA = 0.7
LONGEST = 1024


def documents(count: int, median: int, vocabulary: int, sigma: float = SIGMA) -> list[Tensor]:
    lengths = (math.log(median) + sigma * torch.randn(count)).exp().round().clamp(2, LONGEST)
    return [torch.randint(1, vocabulary, (length,)) for length in lengths.long().tolist()]


def padded(rows: list[Tensor]) -> Batch:
    """To their longest."""
    tokens = pad_sequence(rows, batch_first=True)
    return {
        "input_ids": tokens,
        "attention_mask": (tokens != 0).long(),
        "labels": tokens.masked_fill(tokens == 0, IGNORED),
    }


def flattened(rows: list[Tensor]) -> Batch:
    from transformers import DataCollatorWithFlattening

    return DataCollatorWithFlattening()([{"input_ids": row.tolist()} for row in rows])


def in_groups(rows: list[Tensor], size: int) -> list[list[Tensor]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def grouped_by_length(rows: list[Tensor]) -> list[list[Tensor]]:
    """The steps of Transformers' sampler, shuffled so that any few of them are typical."""
    from transformers.trainer_pt_utils import LengthGroupedSampler

    order = LengthGroupedSampler(BATCH_SIZE, lengths=[len(row) for row in rows])
    steps = in_groups([rows[index] for index in order], BATCH_SIZE)
    return [steps[index] for index in torch.randperm(len(steps))]
