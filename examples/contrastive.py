"""Trains sentence embeddings with in-batch negatives, on a batch that does not fit.

Plain accumulation would leave each query only its micro-batch's negatives. Here the loss is
written as if memory were endless: it runs once, on the whole batch, while its large tensors are
computed in micro-batches.

    python examples/contrastive.py --memory-limit 540MiB
"""

import argparse
import logging
import random
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from autoaccum import History, Trainer

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def number_pairs(tokenizer: Any, count: int, batch_size: int = 128) -> DataLoader[Any]:
    """Pairs such as "room 407" and "the door marked four zero seven"."""

    def collate(numbers: list[int]) -> dict[str, Any]:
        spelled = [" ".join(DIGITS[int(digit)] for digit in str(number)) for number in numbers]
        queries = [f"room {number}" for number in numbers]
        passages = [f"the door marked {words}" for words in spelled]
        return {
            "queries": tokenizer(queries, padding=True, return_tensors="pt"),
            "passages": tokenizer(passages, padding=True, return_tensors="pt"),
        }

    dataset: Any = random.sample(range(10_000), count)
    return DataLoader(dataset, batch_size, collate_fn=collate)


def embed(model: nn.Module, tokens: Any) -> Tensor:
    hidden = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
    return nn.functional.normalize(hidden.sum(1))


def in_batch_negatives(model: nn.Module, batch: dict[str, Any]) -> Tensor:
    queries, passages = embed(model, batch["queries"]), embed(model, batch["passages"])
    matches = torch.arange(len(queries), device=queries.device)
    return nn.functional.cross_entropy(20 * queries @ passages.T, matches)


def train(
    model: nn.Module, loader: Iterable[Any], memory_limit: int | str, device: str = "cpu"
) -> History:
    return Trainer(
        model,
        loader,
        optimizers=torch.optim.AdamW(model.parameters(), lr=1e-4),
        compute_loss=in_batch_negatives,
        memory_limit=memory_limit,
        device=device,
    ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--memory-limit", default="540MiB")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("autoaccum").setLevel(logging.INFO)
    random.seed(0)
    torch.manual_seed(0)
    loader = number_pairs(AutoTokenizer.from_pretrained(args.model), 1024)
    train(AutoModel.from_pretrained(args.model), loader, args.memory_limit, args.device)


if __name__ == "__main__":
    main()
