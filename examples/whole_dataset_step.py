"""One optimizer step over a whole data set: a BERT-to-BERT model with a summed loss.

Adding up the batches' losses for one `backward()` keeps every batch's graph. With
`batches_per_step="all"` the memory does not depend on how many batches there are.

    python examples/whole_dataset_step.py --memory-limit 3.5GiB
"""

import argparse
import logging
import random
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, BatchEncoding, EncoderDecoderModel

from autoaccum import History, Trainer

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def spelled_numbers(tokenizer: Any, count: int, batch_size: int = 32) -> DataLoader[Any]:
    """Pairs such as "4 0 7" and "four zero seven"."""

    def collate(rows: list[list[int]]) -> BatchEncoding:
        batch = tokenizer(
            [" ".join(map(str, row)) for row in rows],
            text_target=[" ".join(DIGITS[digit] for digit in row) for row in rows],
            padding=True,
            return_token_type_ids=False,
            return_tensors="pt",
        )
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        return batch

    dataset: Any = [random.choices(range(10), k=random.randint(8, 32)) for _ in range(count)]
    return DataLoader(dataset, batch_size, collate_fn=collate)


def summed_loss(model: Any, batch: Any) -> Tensor:
    logits = model(
        input_ids=batch["input_ids"],
        attention_mask=batch["attention_mask"],
        decoder_input_ids=model.prepare_decoder_input_ids_from_labels(batch["labels"]),
        use_cache=False,
    ).logits
    labels = batch["labels"].flatten()
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels, reduction="sum")


def train(
    model: nn.Module,
    loader: Iterable[Any],
    memory_limit: int | str,
    steps: int = 2,
    device: str = "cpu",
) -> History:
    return Trainer(
        model,
        loader,
        optimizers=torch.optim.SGD(model.parameters(), lr=1e-6),
        compute_loss=summed_loss,
        batches_per_step="all",
        max_duration=steps,  # An epoch is one step.
        memory_limit=memory_limit,
        device=device,
    ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--memory-limit", default="3.5GiB")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("autoaccum").setLevel(logging.INFO)
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = EncoderDecoderModel.from_encoder_decoder_pretrained(args.model, args.model)
    model.config.decoder_start_token_id = tokenizer.cls_token_id
    model.config.pad_token_id = tokenizer.pad_token_id
    train(model.train(), spelled_numbers(tokenizer, 64), args.memory_limit, device=args.device)


if __name__ == "__main__":
    main()
