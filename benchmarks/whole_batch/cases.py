"""Jobs that cannot be cut into micro-batches: for BatchNorm, for their loss, or as one sample."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoaccum.demo.resnet import ResNet


class Job(NamedTuple):
    model: nn.Module
    batch: Any
    loss: Callable[[Any, Any], Tensor]


class Case(NamedTuple):
    title: str
    build: Callable[[int], Job]  # From the number of samples, or of one sample's tokens.
    size: int
    shares: tuple[float, ...]  # Of the unsplit step's memory.


def _classifier(model: nn.Module, samples: int, side: int) -> Job:
    batch = torch.randn(samples, 3, side, side), torch.randint(10, (samples,))
    return Job(model, batch, lambda model, b: functional.cross_entropy(model(b[0]), b[1]))


def resnet56(samples: int) -> Job:
    return _classifier(ResNet(56), samples, 32)


def resnet50(samples: int) -> Job:
    from torchvision.models import resnet50

    return _classifier(resnet50(num_classes=10), samples, 160)


def efficientnet(samples: int) -> Job:
    import timm

    return _classifier(timm.create_model("efficientnet_b0", num_classes=10), samples, 128)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128), classes: int = 4) -> None:
        super().__init__()
        narrower = widths[-2::-1]
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, stride=2) for w in narrower)
        self.merge = nn.ModuleList(self._block(2 * width, width) for width in narrower)
        self.classify = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _block(inputs: int, width: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in (inputs, width):
            layers.append(nn.Conv2d(channels, width, 3, padding=1, bias=False))
            layers += nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        return nn.Sequential(*layers)

    def forward(self, images: Tensor) -> Tensor:
        maps = [self.down[0](images)]
        for block in self.down[1:]:
            maps.append(block(functional.max_pool2d(maps[-1], 2)))
        for up, merge in zip(self.up, self.merge, strict=True):
            maps.append(merge(torch.cat([up(maps.pop()), maps.pop()], 1)))
        return self.classify(maps.pop())


def batch_dice(model: nn.Module, batch: Any) -> Tensor:
    shares = model(batch[0]).softmax(1)
    truth = functional.one_hot(batch[1], shares.shape[1]).movedim(-1, 1)
    return 1 - (2 * (shares * truth).sum((0, 2, 3)) / (shares + truth).sum((0, 2, 3))).mean()


def unet(samples: int) -> Job:
    batch = torch.randn(samples, 3, 64, 64), torch.randint(4, (samples, 64, 64))
    return Job(UNet(), batch, batch_dice)


def _text(rows: int, width: int, vocabulary: int) -> tuple[Tensor, Tensor]:
    lengths = torch.randint(width // 2, width + 1, (rows, 1))
    return torch.randint(vocabulary, (rows, width)), (torch.arange(width) < lengths).long()


def _matching(queries: Tensor, keys: Tensor) -> Tensor:
    scores = 20 * functional.normalize(queries) @ functional.normalize(keys).T
    return functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def bert(samples: int) -> Job:
    from transformers import BertConfig, BertModel

    def loss(model: nn.Module, batch: Any) -> Tensor:
        def embed(ids: Tensor, mask: Tensor) -> Tensor:
            hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
            return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

        return _matching(embed(*batch[:2]), embed(*batch[2:]))

    config = BertConfig(
        vocab_size=2048,
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=1024,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    batch = *_text(samples, 64, 2048), *_text(samples, 64, 2048)
    return Job(BertModel(config, add_pooling_layer=False), batch, loss)


_VOCABULARY = 8192


def _llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
    config = LlamaConfig(**sizes, vocab_size=_VOCABULARY, num_hidden_layers=2, use_cache=False)
    return LlamaForCausalLM(config)


def _log_probabilities(logits: Tensor, ids: Tensor) -> Tensor:
    return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]


class _WithReference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy, self.reference = _llama(), _llama().requires_grad_(False)


def dpo(samples: int) -> Job:
    def loss(model: Any, batch: Any) -> Tensor:
        ids, mask = torch.cat(batch[::2]), torch.cat(batch[1::2])
        with torch.no_grad():
            before = _log_probabilities(model.reference(ids, mask).logits, ids)
        logits = model.policy(ids, mask).logits
        chosen, rejected = (
            ((_log_probabilities(logits, ids) - before) * mask[:, 1:]).sum(1).chunk(2)
        )
        labels = batch[0].masked_fill(batch[1] == 0, -100)[:, 1:]
        sft = functional.cross_entropy(logits[: len(labels), :-1].flatten(0, 1), labels.flatten())
        return sft - functional.logsigmoid(0.1 * (chosen - rejected)).mean()

    batch = *_text(samples, 128, _VOCABULARY), *_text(samples, 128, _VOCABULARY)
    return Job(_WithReference(), batch, loss)


def pairs(samples: int) -> Job:
    model = nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 32))
    batch = torch.randn(samples, 32), torch.randn(samples, 32)
    return Job(model, batch, lambda model, batch: _matching(model(batch[0]), model(batch[1])))


def long_sample(tokens: int) -> Job:
    ids = torch.randint(_VOCABULARY, (1, tokens))
    return Job(_llama(), ids, lambda model, ids: -_log_probabilities(model(ids).logits, ids).mean())


CASES = {
    "resnet56": Case("ResNet-56, 128 images of 32x32", resnet56, 128, (0.5, 0.25, 0.12)),
    "resnet50": Case("ResNet-50, 64 images of 160x160", resnet50, 64, (0.5, 0.25)),
    "efficientnet": Case("EfficientNet-B0, 64 images of 128x128", efficientnet, 64, (0.5, 0.25)),
    "unet": Case("U-Net with batch Dice, 64 images of 64x64", unet, 64, (0.5, 0.25)),
    "bert": Case("BERT with in-batch negatives, 64 pairs", bert, 64, (0.5, 0.15)),
    "dpo": Case("DPO + SFT, 24 pairs of 128 tokens", dpo, 24, (0.5, 0.15)),
    "pairs": Case("4,096 contrastive pairs", pairs, 4096, (0.5, 0.15)),
    "long": Case("One sample of 2,048 tokens", long_sample, 2048, (0.5, 0.2)),
}
