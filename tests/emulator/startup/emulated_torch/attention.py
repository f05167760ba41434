"""Values for flash and memory-efficient attention, whose real host code runs.

Dropout's seed travels from forward to backward in the tensor where the real kernels keep theirs.
"""

import torch
from torch.nn import functional as F

from emulated_torch.registry import twin


class Attention:
    """Operands are (batch, heads, length, width). Keys and values may have fewer heads."""

    def __init__(self, query, key, value, bias, diagonal, scale, dropout, seed):
        self.groups = query.shape[1] // key.shape[1]
        self.query = query
        self.key = key.repeat_interleave(self.groups, 1)
        self.value = value.repeat_interleave(self.groups, 1)
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        self.scores = (query @ self.key.mT).mul_(self.scale)
        if bias is not None:
            self.scores += bias
        if diagonal is not None:
            future = torch.ones(self.scores.shape[-2:], dtype=torch.bool).triu(diagonal + 1)
            self.scores.masked_fill_(future, -torch.inf)
        self.weights = torch.ops.aten._safe_softmax(self.scores, -1)  # Zero for a masked row.
        self.kept = 1.0
        if dropout:
            generator = torch.Generator().manual_seed(seed.flatten()[0].item())
            keep = torch.rand(self.scores.shape, generator=generator) >= dropout
            self.kept = keep / (1 - dropout) if dropout < 1 else 0.0

    def output(self):
        return (self.weights * self.kept) @ self.value

    def gradients(self, grad):
        """For the query, the key, the value and the bias."""
        for_weights = (grad @ self.value.mT) * self.kept
        for_scores = self.weights * (for_weights - (for_weights * self.weights).sum(-1, True))
        return (
            for_scores @ self.key * self.scale,
            self._sum_groups(for_scores.mT @ self.query * self.scale),
            self._sum_groups((self.weights * self.kept).mT @ grad),
            for_scores,
        )

    def _sum_groups(self, grad):
        return grad.unflatten(1, (-1, self.groups)).sum(2)


def _flash_diagonal(query, key, causal):
    # Flash attention aligns its mask with the last query, and the efficient one with the first.
    return key.shape[2] - query.shape[2] if causal else None


@twin("_scaled_dot_product_flash_attention")
def flash(query, key, value, dropout=0.0, causal=False, return_debug_mask=False, *, scale=None):
    if return_debug_mask:
        raise NotImplementedError("The emulated GPU cannot compute flash attention's debug mask.")
    seed, diagonal = torch.randint(2**31, (2,)), _flash_diagonal(query, key, causal)
    attention = Attention(query, key, value, None, diagonal, scale, dropout, seed)
    output, logsumexp = attention.output(), attention.scores.logsumexp(-1)
    return output, logsumexp, None, None, query.shape[2], key.shape[2], seed, None, None


@twin("_scaled_dot_product_flash_attention_backward")
def flash_backward(grad, query, key, value, *saved, scale=None):
    dropout, causal, seed, _ = saved[-4:]
    diagonal = _flash_diagonal(query, key, causal)
    return Attention(query, key, value, None, diagonal, scale, dropout, seed).gradients(grad)[:3]


@twin("_scaled_dot_product_efficient_attention")
def efficient(query, key, value, bias, with_logsumexp, dropout=0.0, causal=False, *, scale=None):
    seed = torch.randint(2**31, ())
    attention = Attention(query, key, value, bias, 0 if causal else None, scale, dropout, seed)
    logsumexp = F.pad(attention.scores.logsumexp(-1), (0, -query.shape[2] % 32), value=torch.inf)
    return attention.output(), logsumexp, seed, None


@twin("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(
    grad, query, key, value, bias, output, logsumexp, seed, offset, dropout, wanted,
    causal=False, *, scale=None,
):  # fmt: skip
    attention = Attention(query, key, value, bias, 0 if causal else None, scale, dropout, seed)
    return attention.gradients(grad)
