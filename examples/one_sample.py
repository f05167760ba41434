"""Fine-tunes a language model on a data set of one sample, which is neither copied nor dropped.

One sample cannot be split, so under this limit its logits and activations are computed in chunks of
positions instead. The gradient is the same.

    python examples/one_sample.py --memory-limit 1.25GiB
"""

import argparse
import logging
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from autoaccum import History, Trainer

TEXT = " ".join(f"{a} times {b} is {a * b}." for a in range(2, 14) for b in range(2, 12))


def train(
    model: nn.Module,
    sample: dict[str, Any],
    memory_limit: int | str,
    steps: int = 3,
    device: str = "cpu",
) -> History:
    return Trainer(
        model,
        [sample],  # A loader with one batch of one sample.
        optimizers=torch.optim.SGD(model.parameters(), lr=2e-3),
        max_duration=f"{steps}ba",
        memory_limit=memory_limit,
        device=device,
    ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--memory-limit", default="1.25GiB")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("autoaccum").setLevel(logging.INFO)
    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(args.model)(TEXT, return_tensors="pt")["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(args.model)
    train(model, {"input_ids": tokens, "labels": tokens}, args.memory_limit, device=args.device)


if __name__ == "__main__":
    main()
