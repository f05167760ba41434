"""Other libraries' trainers on tiny models, run as they are and under AutoAccumTrainer."""

import copy
import os
import random

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl

from autoaccum import memory_limit
from autoaccum.integrations.transformers import AutoAccumTrainer
from tests.integrations.loops import SETTINGS
from tests.integrations.support import VOCABULARY, build
from tests.support import relative_error, weights

WORDS = ["<pad>", "<eos>", *(f"w{index}" for index in range(2, VOCABULARY))]
# Of the clock, or of how the batches are padded.
UNCOMPARED = ("runtime", "per_second", "time", "flos")

datasets.disable_progress_bars()


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "w2")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )


def table(rows, **longest):
    """Random text, with a column for each keyword."""
    rng = random.Random(0)

    def sentence(most):
        return "".join(f" {word}" for word in rng.choices(WORDS[2:], k=rng.randint(2, most)))

    columns = {name: [sentence(most) for _ in range(rows)] for name, most in longest.items()}
    return datasets.Dataset.from_dict(columns)


def llama(name="LlamaForCausalLM"):
    torch.manual_seed(0)
    return build(name, num_labels=1, initializer_range=0.2).float()


def config(kind, folder, batch_size, **settings):
    sizes = {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": batch_size}
    plain = {"bf16": False, "activation_checkpointing": False, "report_to": "none"}
    return kind(str(folder), **SETTINGS | sizes | plain | settings)


def combined(other, options):
    """`other` as it is, or under AutoAccumTrainer if there are options for that."""
    if options is None:
        return other

    class Mine(AutoAccumTrainer, other):
        pass

    return lambda *args, **kwargs: Mine(*args, accumulator_kwargs=options, **kwargs)


def _trl(name, options, model, data, folder, batch_size, settings, **keywords):
    args = config(getattr(trl, f"{name}Config"), folder, batch_size, **settings)
    keywords |= {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer()}
    return combined(getattr(trl, f"{name}Trainer"), options)(model, args=args, **keywords)


def sft(folder, options=None, batch_size=12, rows=24, model=None, **settings):
    data = table(rows, prompt=8, completion=24)
    return _trl("SFT", options, model or llama(), data, folder, batch_size, settings)


def dpo(folder, options=None, batch_size=12, rows=24, **settings):
    model, data = llama(), table(rows, prompt=8, chosen=16, rejected=16)
    reference = copy.deepcopy(model)
    with torch.no_grad():  # Or rounding would decide which of two equal rewards is the higher.
        reference.lm_head.weight.mul_(0.9)
    return _trl("DPO", options, model, data, folder, batch_size, settings, ref_model=reference)


def reward(folder, options=None, batch_size=12, rows=24, **settings):
    model, data = llama("LlamaForSequenceClassification"), table(rows, chosen=24, rejected=24)
    return _trl("Reward", options, model, data, folder, batch_size, settings)


def kto(folder, options=None, batch_size=12, rows=12, **settings):
    model, data = llama(), table(rows, prompt=8, completion=16)
    data = data.add_column("label", [row % 2 == 0 for row in range(rows)])
    return _trl("KTO", options, model, data, folder, batch_size, settings, ref_model=llama())


def grpo(folder, options=None, batch_size=12, rows=6, **settings):
    def variety(completions, **_):
        return [float(len(set(completion))) for completion in completions]

    settings = {"num_generations": 4, "max_completion_length": 24} | settings
    model, data = llama(), table(rows, prompt=8)
    return _trl("GRPO", options, model, data, folder, batch_size, settings, reward_funcs=variety)


def embedder(folder, options=None, batch_size=12, rows=24, loss=None, width=None, **settings):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import losses

    torch.manual_seed(0)
    saved = f"{folder}/bert"
    if not os.path.exists(saved) and not int(os.environ.get("RANK", 0)):
        build("BertModel", initializer_range=0.2).float().save_pretrained(saved)
        tokenizer().save_pretrained(saved)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    model = library.SentenceTransformer(saved, device="cpu", local_files_only=True)
    if width:
        model[0].processing_kwargs = {"text": {"padding": "max_length", "max_length": width}}
    args = config(library.SentenceTransformerTrainingArguments, folder, batch_size, **settings)
    data = table(rows, anchor=16, positive=32)
    return combined(library.SentenceTransformerTrainer, options)(
        model, args, data, data, (loss or losses.MultipleNegativesRankingLoss)(model)
    )


def outcome(trainer):
    """The change in the weights, and all that training and an evaluation have logged."""
    before = weights(trainer.model).cpu()
    trainer.train()
    trainer.evaluate()
    return weights(trainer.model).cpu() - before, logs_of(trainer)


def logs_of(trainer):
    return [
        {name: value for name, value in entry.items() if not name.endswith(UNCOMPARED)}
        for entry in trainer.state.log_history
    ]


def measured(trainer):
    """Its outcome, and the most memory that a training step takes."""
    step, peaks = trainer.training_step, []

    def measuring(*args):
        with memory_limit("4GiB", trainer.model) as memory:
            loss = step(*args)
        peaks.append(memory.peak)
        return loss

    trainer.training_step = measuring
    return outcome(trainer), max(peaks)


def assert_same(got, expected, tolerance=1e-4):
    assert relative_error(got[0], expected[0]) <= tolerance
    for entry, own in zip(got[1], expected[1], strict=True):
        assert entry == pytest.approx(own, rel=10 * tolerance, abs=tolerance)


def assert_matches_its_own_run(make, folder, share=0.5, grad_accum="auto", **settings):
    """Under a limit that its own run exceeds."""
    expected, peak = measured(make(folder, **settings))
    trainer = make(
        folder, {"memory_limit": int(share * peak), "grad_accum": grad_accum}, **settings
    )
    assert_same(outcome(trainer), expected)
