"""With `gradient_accumulation_steps` left in, a step is one batch, and needs no more memory."""

import random

import pytest
import torch

from autoaccum import Auto, memory_limit

pytest.importorskip("trl")

import datasets
import transformers
import trl

from tests.integrations.loops import training_arguments
from tests.integrations.support import build, samples_of, text, trained
from tests.integrations.trainers import WORDS, combined, config, tokenizer
from tests.support import relative_error, weights

pytestmark = pytest.mark.usefixtures("small_head")

LENGTHS = [6, 150, 9, 140, 12, 130, 7, 120]  # Each loader batch of two has a long row.


def texts(shorter_by=0):
    rng = random.Random(shorter_by)
    return [" ".join(["", *rng.choices(WORDS[2:], k=n - shorter_by)]) for n in LENGTHS]


def trainer_of(name, folder, options, batch_size, width=64):
    """One step of eight samples, in a full fine-tune."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "max_position_embeddings": 256}
    model, words = build("LlamaForCausalLM", layers=1, **sizes).float(), tokenizer()
    settings, keywords = {"gradient_accumulation_steps": 8 // batch_size}, {}
    if name == "plain":
        args = config(transformers.TrainingArguments, folder, batch_size, **settings)
        collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
        trainer = combined(transformers.Trainer, options)
        return trainer(model, args, collator, list(map(words, texts())))
    columns = {"text": texts()}
    if name == "DPO":
        columns = {"prompt": [" w2 w3"] * 8, "chosen": texts(), "rejected": texts(2)}
        keywords["ref_model"] = build("LlamaForCausalLM", layers=1, **sizes).float()
    if name == "GRPO":
        columns, settings["num_generations"] = {"prompt": [" w2 w3", " w4 w5 w6"]}, 4
        keywords["reward_funcs"] = lambda completions, **_: list(map(len, completions))
        model.generate = completing
    args = config(getattr(trl, f"{name}Config"), folder, batch_size, **settings)
    keywords |= {"train_dataset": datasets.Dataset.from_dict(columns), "processing_class": words}
    return combined(getattr(trl, f"{name}Trainer"), options)(model, args=args, **keywords)


def completing(input_ids, **_):
    """In place of generating, which would take long and depend on the split."""
    tokens = torch.randint(2, 40, (8, 151), generator=torch.Generator().manual_seed(0))
    tokens[range(8), LENGTHS] = 1
    return torch.cat([input_ids, tokens], 1)


def update_of(trainer, limit="1GiB"):
    before = weights(trainer.model)
    with memory_limit(limit, trainer.model) as memory:
        trainer.train()
    return weights(trainer.model) - before, memory.peak


@pytest.mark.parametrize("name", ["plain", "SFT", "DPO", "GRPO"])
def test_a_steps_batches_are_joined_sorted_and_trimmed_as_one(name, tmp_path):
    expected, _ = update_of(trainer_of(name, tmp_path, None, 2))
    trainer = trainer_of(name, tmp_path, {"grad_accum": Auto(max_microbatch_size=4)}, 2)
    shapes = []

    def note(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda grad: shapes.append(grad.shape[:2]))

    trainer.model.get_input_embeddings().register_forward_hook(note)
    assert relative_error(update_of(trainer)[0], expected) <= 1e-4
    rows, width = shapes[-1]  # The short rows run last, and come from all four batches.
    assert rows == (8 if name == "DPO" else 4)
    assert width <= 32


@pytest.mark.parametrize(
    ("name", "width"), [("plain", 384), ("plain", 64), ("SFT", 64), ("DPO", 64), ("GRPO", 64)]
)
def test_it_fits_where_the_stock_trainer_just_fits_a_batch_of_one(name, width, tmp_path):
    """In the wide model the weights take the most, so a second set of gradients would not fit."""
    expected, peak = update_of(trainer_of(name, tmp_path, None, 1, width))
    update, _ = update_of(trainer_of(name, tmp_path, {}, 2, width), peak)
    assert relative_error(update, expected) <= 1e-4


def test_a_batch_in_which_no_row_has_padding_on_both_sides_still_trains(tmp_path):
    """As in GRPO, when the short prompts are those with the long completions."""
    model, data = build("LlamaForCausalLM"), text(4)
    data["attention_mask"] = torch.tensor([[1] * 4 + [0] * 20, [0] * 20 + [1] * 4] * 2)
    data["input_ids"] = torch.randint(2, 40, (4, 24)) * data["attention_mask"]
    data["labels"] = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)
    expected, _ = trained(model, [data])
    trainer = combined(transformers.Trainer, {"grad_accum": Auto(max_microbatch_size=1)})
    trainer = trainer(model, training_arguments(tmp_path, 4), train_dataset=samples_of(data))
    assert relative_error(update_of(trainer)[0], expected) <= 1e-5
