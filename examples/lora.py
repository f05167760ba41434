"""Fine-tunes distilgpt2 with LoRA on rows of very different lengths, under a memory limit.

Each batch of 32 is padded to its longest row, as usual. The Trainer groups its rows by length and
trims the padding. The texts are generated, so only the model is downloaded.

    python examples/lora.py --memory-limit 900MiB
"""

import argparse
import logging
import random
from collections.abc import Iterable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from autoaccum import History, Trainer

FRUITS = ["apple", "pear", "plum", "lemon", "cherry", "melon", "peach", "grape"]


def make_text() -> str:
    """A list of any length, and its last item."""
    basket = random.choices(FRUITS, k=min(40, 1 + int(random.lognormvariate(1.2, 0.8))))
    return f"Basket: {', '.join(basket)}. On top: {basket[-1]}."


def baskets(tokenizer: Any, count: int, batch_size: int = 32) -> DataLoader[Any]:
    def collate(texts: list[str]) -> Any:
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    dataset: Any = [make_text() for _ in range(count)]
    return DataLoader(dataset, batch_size, collate_fn=collate)


def with_lora(model: Any) -> Any:
    return get_peft_model(model, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))


def train(
    model: Any, batches: Iterable[Any], memory_limit: int | str, device: str = "cpu"
) -> History:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-3)
    return Trainer(
        model, batches, optimizers=optimizer, memory_limit=memory_limit, device=device
    ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory-limit", default="900MiB")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-to", help="a folder for the adapter")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("autoaccum").setLevel(logging.INFO)
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    model = with_lora(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train())
    train(model, baskets(tokenizer, 32 * args.steps), args.memory_limit, args.device)
    prompt = tokenizer("Basket: plum, melon, lemon. On top:", return_tensors="pt").to(args.device)
    answer = model.eval().generate(**prompt, max_new_tokens=2, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(answer[0]))
    if args.save_to:
        model.save_pretrained(args.save_to)


if __name__ == "__main__":
    main()
