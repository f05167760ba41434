"""The work that is measured: a model, a batch of random data and an optimizer."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoaccum import Trainer
from benchmarks.models import GPT, Batch, Supervised, ViT, compute_loss, group_norm_resnet
from benchmarks.reporting import Run
from tests import emulator

OPTIMIZERS: dict[str, Callable[[Any], Optimizer]] = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=1e-3, momentum=0.9),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=1e-5),
}


@dataclass(frozen=True)
class Workload:
    """`model` and `batch` stay on the host, untrained, so that every trial starts afresh."""

    name: str
    model: nn.Module
    batch: Batch
    optimizer: str
    device: torch.device

    @property
    def samples(self) -> int:
        return len(self.batch["labels"])

    def first(self, samples: int) -> "Workload":
        return dataclasses.replace(self, batch={k: v[:samples] for k, v in self.batch.items()})

    def build(self) -> tuple[nn.Module, Optimizer]:
        model = copy.deepcopy(self.model).to(self.device)
        return model, OPTIMIZERS[self.optimizer](model.parameters())

    def trainer(
        self, model: nn.Module, optimizer: Optimizer, batches: Iterable[Batch], **options: Any
    ) -> Trainer:
        """A Trainer whose every `fit()` reads `batches` once."""
        if emulator.is_memory_only():  # A check of the loss would compare garbage.
            options.setdefault("reduction", "mean")
        return Trainer(
            model,
            batches,
            optimizers=optimizer,
            compute_loss=compute_loss,
            device=self.device,
            progress=False,
            **options,
        )


def resnet(run: Run, samples: int, optimizer: str = "SGD") -> Workload:
    model = Supervised(group_norm_resnet(8 if run.quick else 20))
    batch = _images(samples, 16 if run.quick else 32)
    return Workload("ResNet-20", model, batch, optimizer, run.device)


def vit(run: Run, samples: int, optimizer: str = "AdamW") -> Workload:
    model = Supervised(ViT(32, 8, *((16, 1) if run.quick else (192, 4))))
    return Workload("ViT", model, _images(samples, 32), optimizer, run.device)


def gpt(run: Run, samples: int, optimizer: str = "AdamW") -> Workload:
    vocabulary, width, depth = (64, 16, 1) if run.quick else (1024, 128, 4)
    tokens = torch.randint(vocabulary, (samples, 33))
    batch = {"inputs": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}
    model = Supervised(GPT(vocabulary, 32, width, depth))
    return Workload("GPT", model, batch, optimizer, run.device)


def gpt2_model(vocabulary: int, length: int, width: int, depth: int, **config: Any) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": vocabulary, "n_positions": length, "n_embd": width, "n_layer": depth}
    model = GPT2LMHeadModel(
        GPT2Config(**sizes, n_head=4, use_cache=False, bos_token_id=0, eos_token_id=0, **config)
    )
    model.loss_type = "ForCausalLM"  # Its default, which it would otherwise announce.
    return model


def resnet_and_gpt2(run: Run) -> list[Workload]:
    """The two workloads that are compared with a hand-written loop."""
    workloads = [resnet(run, 16 if run.quick else 128 * run.scale)]
    if find_spec("transformers") is None:
        print("GPT-2 was not run: it needs `pip install transformers`.")
        return workloads
    vocabulary, length, width, depth = (64, 16, 16, 1) if run.quick else (2048, 128, 128, 4)
    tokens = torch.randint(vocabulary, (16 if run.quick else 16 * run.scale, length))
    model = gpt2_model(vocabulary, length, width, depth)
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    return [*workloads, Workload("GPT-2", model, batch, "AdamW", run.device)]


def _images(samples: int, size: int) -> Batch:
    return {"inputs": torch.randn(samples, 3, size, size), "labels": torch.randint(10, (samples,))}
