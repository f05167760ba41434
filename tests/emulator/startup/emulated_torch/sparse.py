"""Enough of sparse COO tensors for an embedding's gradient.

Most of their operators only call dense ones. These launch kernels, so they are rebuilt from such.
"""

import torch

from emulated_torch.registry import stand_in

_real_add = torch.library.get_kernel("aten::add.out", "SparseCUDA")


@stand_in("_coalesce", "SparseCUDA")
def coalesce(tensor):
    return tensor.cpu().coalesce().to(tensor.device)  # The real kernel also syncs.


@stand_in("add.out", "SparseCUDA")
def add(left, right, *, alpha=1, out):
    if left.is_sparse:
        return _real_add.call_boxed(
            torch._C._dispatch_keys(left), left, right, alpha=alpha, out=out
        )
    out.resize_as_(left).copy_(left)
    values = (right._values() * alpha).to(out.dtype)
    return out.index_put_(tuple(right._indices()), values, accumulate=True)
