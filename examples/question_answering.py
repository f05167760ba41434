"""Fine-tunes a Transformers model for question answering, and keeps its best weights.

It validates ten times an epoch. The logged loss is the whole batch's, whatever the split. The
questions are generated, so only the model is downloaded.

    python examples/question_answering.py --memory-limit 1.4GiB
"""

import argparse
import logging
import random
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, BatchEncoding

from autoaccum import Checkpoints, History, Trainer

THINGS = ["key", "map", "lamp", "coin", "book", "rope", "bell", "cup"]
PLACES = ["attic", "cellar", "garden", "kitchen", "garage", "library", "barn", "hall"]


def make_question() -> tuple[str, str, int]:
    """A question, its context, and the character at which the answer starts."""
    things = random.sample(THINGS, random.randint(3, len(THINGS)))
    context = " ".join(f"The {thing} is in the {random.choice(PLACES)}." for thing in things)
    asked = random.choice(things)
    lead = f"The {asked} is in the "
    return f"Where is the {asked}?", context, context.index(lead) + len(lead)


def questions(tokenizer: Any, count: int, batch_size: int = 32) -> DataLoader[Any]:
    def collate(samples: list[tuple[str, str, int]]) -> BatchEncoding:
        asked, contexts, starts = map(list, zip(*samples, strict=True))
        batch = tokenizer(asked, contexts, padding=True, return_tensors="pt")
        answers = torch.tensor([batch.char_to_token(i, at, 1) for i, at in enumerate(starts)])
        batch["start_positions"] = batch["end_positions"] = answers
        return batch

    dataset: Any = [make_question() for _ in range(count)]
    return DataLoader(dataset, batch_size, collate_fn=collate)


def train(
    model: nn.Module,
    training: Iterable[Any],
    validation: Iterable[Any],
    folder: Path | str,
    memory_limit: int | str,
    device: str = "cpu",
) -> History:
    checkpoints = Checkpoints(folder, keep=1, best="loss")
    history = Trainer(
        model,
        training,
        eval_dataloader=validation,
        optimizers=torch.optim.AdamW(model.parameters(), lr=3e-5),
        clip_grad_norm=1.0,
        eval_interval="0.1ep",
        checkpoints=checkpoints,
        memory_limit=memory_limit,
        device=device,
    ).fit()
    checkpoints.load_best(model)
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilbert-base-cased-distilled-squad")
    parser.add_argument("--memory-limit", default="1.4GiB")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--save-to", help="a folder for the best model")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("autoaccum").setLevel(logging.INFO)
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForQuestionAnswering.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as folder:
        loaders = questions(tokenizer, 320), questions(tokenizer, 32)
        train(model, *loaders, folder, args.memory_limit, args.device)
    if args.save_to:
        model.save_pretrained(args.save_to)


if __name__ == "__main__":
    main()
