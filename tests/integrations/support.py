"""Tiny Transformers models with random weights, padded batches, and limits that force a split."""

import copy

import pytest
import torch

from autoaccum import Auto, memory_limit
from tests.support import weights

VOCABULARY = 40
RATE = 0.1
FLOAT32 = 1e-5  # Transformers computes some losses and norms in float32, whatever the model's type.
RETRIED = Auto(probe=False, trim_padding=False)  # Trimmed, a batch of short rows would fit whole.


def build(name, dropout=0.0, layers=2, **settings):
    """The Transformers class `name`, tiny and in float64."""
    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
        "bos_token_id": 1,
        "eos_token_id": 1,
        "pad_token_id": 0,
    }
    if name.startswith("T5"):
        sizes |= {"d_kv": 8, "d_ff": 32, "num_decoder_layers": layers, "decoder_start_token_id": 0}
    config = kind.config_class(**sizes | settings)
    for key, value in config.to_dict().items():
        if ("dropout" in key or key.endswith("pdrop")) and isinstance(value, float):
            setattr(config, key, dropout)
    return kind(config).double().train()


def padded(samples=12, length=24):
    """Tokens whose rows get longer down the batch, so that no two micro-batches count as many."""
    mask = torch.arange(length) < torch.linspace(3, length, samples)[:, None]
    tokens = torch.randint(2, VOCABULARY, (samples, length)) * mask
    return {"input_ids": tokens, "attention_mask": mask.long()}


def text(samples=12, length=24):
    batch = padded(samples, length)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def own_loss(model, batch):
    return model(**batch).loss


def peak_of(model, work):
    """The most memory that `work(model)` takes, the weights included."""
    model = copy.deepcopy(model)
    with torch.random.fork_rng(), memory_limit("4GiB", model) as memory:
        work(model)
    return memory.peak


def tight_limit(model, batch, compute_loss=own_loss, share=0.6):
    """A limit that plain PyTorch exceeds on this batch."""
    return int(share * peak_of(model, lambda model: compute_loss(model, batch).backward()))


def trained(model, batches, compute_loss=own_loss, clip=None, autocast=None):
    """The change in the weights, and the losses, of plain SGD on a copy of `model`."""
    model, before, losses = copy.deepcopy(model), weights(model), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = compute_loss(model, batch)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
    return weights(model) - before, losses


def samples_of(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def batches_of(batch, size):
    return list(torch.utils.data.DataLoader(samples_of(batch), size))


def spy_on_sizes(model):
    """A list of how many samples each finished backward pass through `model` has had."""
    sizes = []

    def note(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda grad: sizes.append(len(grad)))

    model.get_input_embeddings().register_forward_hook(note)
    return sizes
