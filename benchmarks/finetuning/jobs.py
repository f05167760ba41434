"""The jobs: a trainer of Transformers or TRL on documents of log-normal lengths."""

from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.language import data
from benchmarks.language.llama import llama
from benchmarks.reporting import Run

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHRINKAGE = 10  # Of its layers and its vocabulary alike, so that its head keeps its share.
MEDIAN = 50  # Tokens in a document.
PROMPT, ROLLOUT = 12, 16  # The median tokens in a prompt, and the tokens that GRPO generates.


@dataclass(frozen=True)
class Job:
    """The method "Trainer" trains the small Llama. TRL's train a tenth of SmolLM2 with LoRA."""

    method: str
    batch_size: int = 8
    accumulation: int = 4
    steps: int = 10
    sigma: float = data.SIGMA

    def __str__(self) -> str:
        model = "Llama" if self.method == "Trainer" else "SmolLM2, LoRA"
        lengths = "" if self.sigma else ", equal lengths"
        return f"{self.method}, {model}, {self.batch_size} x {self.accumulation}{lengths}"

    def trainer(self, run: Run, folder: str, options: dict[str, Any] | None) -> Any:
        """The stock trainer, or with `options` the same under `AutoAccumTrainer`."""
        from autoaccum.integrations.transformers import AutoAccumTrainer

        torch.manual_seed(0)
        settings = {
            "output_dir": folder,
            "per_device_train_batch_size": self.batch_size,
            "gradient_accumulation_steps": self.accumulation,
            "max_steps": self.steps,
            "use_cpu": run.device.type == "cpu",
            "bf16": run.device.type == "cuda",
            "save_strategy": "no",
            "logging_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        make = self._of_transformers if self.method == "Trainer" else self._of_trl
        kind, keywords = make(run, settings)
        if options is None:
            return kind(**keywords)
        ours = type("Ours", (AutoAccumTrainer, kind), {})
        return ours(**keywords, accumulator_kwargs=options)

    def _documents(self, run: Run, median: int, vocabulary: int) -> list[torch.Tensor]:
        count = self.steps * self.batch_size * self.accumulation
        return data.documents(count, median // 4 if run.quick else median, vocabulary, self.sigma)

    def _of_transformers(self, run: Run, settings: dict[str, Any]) -> tuple[type, dict[str, Any]]:
        import transformers

        model: Any = llama(run)
        return transformers.Trainer, {
            "model": model,
            "args": transformers.TrainingArguments(**settings, remove_unused_columns=False),
            "data_collator": data.padded,
            "train_dataset": self._documents(run, MEDIAN, model.config.vocab_size),
        }

    def _of_trl(self, run: Run, settings: dict[str, Any]) -> tuple[type, dict[str, Any]]:
        import datasets
        import peft
        import trl

        datasets.disable_progress_bars()
        model = llama(run) if run.quick else _smollm()
        vocabulary, keywords = model.config.vocab_size, dict[str, Any]()
        medians = {"text": MEDIAN} if self.method == "SFT" else {"prompt": PROMPT}
        if self.method == "DPO":
            medians |= dict.fromkeys(("chosen", "rejected"), MEDIAN - PROMPT)
        if self.method == "GRPO":
            settings |= {"num_generations": 4, "max_completion_length": ROLLOUT}
            keywords["reward_funcs"] = _variety
        columns = {
            name: list(map(_as_words, self._documents(run, median, vocabulary)))
            for name, median in medians.items()
        }
        return getattr(trl, f"{self.method}Trainer"), keywords | {
            "model": model,
            "args": getattr(trl, f"{self.method}Config")(**settings),
            "train_dataset": datasets.Dataset.from_dict(columns),
            "processing_class": _tokenizer(vocabulary),
            "peft_config": peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        }


def _smollm() -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    model.config.num_hidden_layers //= SHRINKAGE
    model.model.layers = model.model.layers[: model.config.num_hidden_layers]
    model.resize_token_embeddings(model.config.vocab_size // SHRINKAGE)
    return model


def _tokenizer(vocabulary: int) -> Any:
    """Each word is one token, so that the lengths are those that were drawn."""
    import tokenizers
    import transformers

    words = {f"w{token}": token for token in range(2, vocabulary)} | {"<pad>": 0, "<eos>": 1}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w2"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>"
    )


def _as_words(tokens: torch.Tensor) -> str:
    return "".join(f" w{token}" for token in tokens.tolist())


def _variety(completions: list[str], **_: Any) -> list[float]:
    return [float(len(set(completion))) for completion in completions]
