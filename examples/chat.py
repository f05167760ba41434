"""Fine-tunes a small chat model with TRL's SFTTrainer and LoRA, under a memory limit.

It teaches SmolLM2 to turn an order into JSON, and scores it by generating, before and after. The
orders are made up here, so only the model is downloaded.

    python examples/chat.py --memory-limit 1GiB
"""

import argparse
import json
import random
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from autoaccum import Accumulator, Auto
from autoaccum.integrations.transformers import AutoAccumTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FRUITS = ["apples", "pears", "plums", "lemons", "cherries", "melons", "peaches", "grapes"]


class SplitSFTTrainer(AutoAccumTrainer, SFTTrainer):
    """This is all that training needs. It takes SFTTrainer's arguments."""


def make_order() -> dict[str, Any]:
    order = {fruit: random.randint(2, 9) for fruit in random.sample(FRUITS, random.randint(1, 3))}
    wishes = " and ".join(f"{count} {fruit}" for fruit, count in order.items())
    return {
        "prompt": [{"role": "user", "content": f"I would like {wishes}."}],
        "completion": [{"role": "assistant", "content": json.dumps(order)}],
    }


def train(
    model: Any, tokenizer: Any, orders: list[Any], memory_limit: int | str, folder: str
) -> Any:
    args = SFTConfig(
        folder,
        per_device_train_batch_size=16,  # The batch that you want, whether or not it fits.
        learning_rate=2e-3,
        num_train_epochs=1,
        logging_steps=1,
        use_cpu=model.device.type == "cpu",
        bf16=False,
        activation_checkpointing=False,
    )
    trainer = SplitSFTTrainer(
        model,
        args,
        train_dataset=Dataset.from_list(orders),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]),
        accumulator_kwargs={"memory_limit": memory_limit},
    )
    trainer.train()
    return trainer.model


def answers(model: Any, tokenizer: Any, orders: list[Any], memory_limit: int | str) -> list[str]:
    """Generates for all the orders, in as many parts as the memory needs."""

    def answer(model: Any, prompts: Any) -> list[str]:
        tokens = model.generate(**prompts, max_new_tokens=24, do_sample=False, use_cache=True)
        new = tokens[:, prompts["input_ids"].shape[1] :]
        return tokenizer.batch_decode(new, skip_special_tokens=True)

    prompts = tokenizer.apply_chat_template(
        [order["prompt"] for order in orders],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    )
    # A probe would generate several times over.
    accumulator = Accumulator(model, grad_accum=Auto(probe=False), memory_limit=memory_limit)
    return accumulator.predict(prompts, answer)


def report(when: str, orders: list[Any], given: list[str]) -> None:
    wanted = [order["completion"][0]["content"] for order in orders]
    right = sum(own == other for own, other in zip(given, wanted, strict=True))
    print(f"{when}: {right} of {len(orders)} right. For {wanted[0]} it says {given[0]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory-limit", default="1GiB")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-to", default="chat-adapter", help="a folder for the checkpoint")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(args.device)
    tests, orders = ([make_order() for _ in range(count)] for count in (32, 16 * args.steps))
    orders = [order for order in orders if order not in tests]
    report("Before", tests, answers(model, tokenizer, tests, args.memory_limit))
    model = train(model, tokenizer, orders, args.memory_limit, args.save_to)
    report("After", tests, answers(model, tokenizer, tests, args.memory_limit))


if __name__ == "__main__":
    main()
