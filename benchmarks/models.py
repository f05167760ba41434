"""Small models for the benchmarks. Each is called as `model(**batch)["loss"]`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoaccum.demo.resnet import ResNet

Batch = dict[str, Tensor]

IGNORED = -100


def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch)["loss"]


def cross_entropy(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    """Over samples or over tokens."""
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction=reduction)


class Supervised(nn.Module):
    """A network with its loss, in the form that every trainer accepts."""

    def __init__(
        self, network: nn.Module, criterion: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    ) -> None:
        super().__init__()
        self.network, self.criterion = network, criterion

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        outputs = self.network(inputs)
        return {"logits": outputs} if labels is None else {"loss": self.criterion(outputs, labels)}


def group_norm_resnet(depth: int) -> nn.Module:
    """Without BatchNorm, so that a hand-written loop over micro-batches does the same job."""
    model = ResNet(depth)
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(module, name, nn.GroupNorm(4, child.num_features))
    return model


class Block(nn.Module):
    """A transformer block. Attention that is not `fused` takes memory quadratic in the length."""

    def __init__(self, width: int, causal: bool, fused: bool = True, heads: int = 4) -> None:
        super().__init__()
        self.causal, self.fused, self.heads = causal, fused, heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(self._attend(query, key, value).transpose(1, 2).flatten(2))
        return x + self.mlp(x)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.fused:
            return functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        scores = query @ key.mT * query.shape[-1] ** -0.5
        if self.causal:
            scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
        return scores.softmax(-1) @ value


class GPT(nn.Module):
    def __init__(
        self, vocabulary: int, longest: int, width: int, depth: int, fused: bool = True
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.02 * torch.randn(longest, width))
        self.blocks = nn.Sequential(*(Block(width, True, fused) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]]))


class ViT(nn.Module):
    def __init__(self, size: int, patch: int, width: int, depth: int, classes: int = 10) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.positions = nn.Parameter(0.02 * torch.randn((size // patch) ** 2, width))
        self.blocks = nn.Sequential(*(Block(width, causal=False) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(images).flatten(2).mT + self.positions).mean(1))
