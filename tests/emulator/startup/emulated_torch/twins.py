"""Values for operators that the CPU lacks, or where it saves other tensors for backward."""

import torch
from torch.nn import functional as F

from emulated_torch.registry import twin

aten = torch.ops.aten


@twin("_fused_dropout")
def fused_dropout(x, keep_probability, generator=None):
    return aten.native_dropout(x, 1 - keep_probability, True)


@twin("_masked_scale")
def masked_scale(x, mask, scale):
    return x * mask * scale


@twin("_fused_rms_norm")
def rms_norm(x, shape, weight, eps):
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    inverse_rms = (x.square().mean(_last_axes(shape), keepdim=True) + eps).rsqrt()
    return x * inverse_rms * (1 if weight is None else weight), inverse_rms


@twin("_fused_rms_norm_backward")
def rms_norm_backward(grad, x, shape, inverse_rms, weight, wanted):
    normalized = x * inverse_rms
    for_normalized = grad if weight is None else grad * weight
    along = (for_normalized * normalized).mean(_last_axes(shape), keepdim=True)
    return (for_normalized - normalized * along) * inverse_rms, (grad * normalized).sum_to_size(
        shape
    )


def _last_axes(shape):
    return tuple(range(-len(shape), 0))


@twin("native_batch_norm", "_native_batch_norm_legit")
def batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps):
    results = aten.native_batch_norm(
        x, weight, bias, running_mean, running_var, training, momentum, eps
    )
    # In eval mode the CPU saves nothing, and CUDA saves the running statistics.
    return results if training else (results[0], running_mean, (running_var + eps).rsqrt())


@twin("log_sigmoid_backward")
def log_sigmoid_backward(grad, x, buffer):
    return grad * F.sigmoid(-x)  # The CPU's kernel reads a buffer that CUDA leaves empty.


@twin("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(weight, indices, offsets, scale=False, mode=0, *settings):
    # The CPU leaves out, or sizes differently, the tables that its own backward can rebuild.
    output, _, _, max_indices = aten._embedding_bag(
        weight, indices, offsets, scale, mode, *settings
    )
    positions = torch.arange(len(indices), dtype=offsets.dtype)
    bag_of_index = torch.searchsorted(offsets[: len(output)], positions, right=True) - 1
    padding_index = settings[3] if len(settings) > 3 else -1
    bag_sizes = torch.bincount(bag_of_index[indices != padding_index], minlength=len(offsets))
    return output, bag_of_index, bag_sizes, max_indices


@twin("mm.dtype", "bmm.dtype")
def product_in_float32(left, right, out_dtype):
    return left @ right
