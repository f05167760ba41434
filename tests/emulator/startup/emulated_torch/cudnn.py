"""Convolution and batch norm. cuDNN cannot start, so stand-ins allocate what it would return.

They take no workspace, so a real card needs more memory for these than the emulator does.
"""

import torch

from emulated_torch.registry import count_launch, stand_in, twin

aten = torch.ops.aten


def _layout(*tensors):
    """cuDNN's results are channels-last if any operand is."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensors[0].ndim)
    if last and any(t.is_contiguous(memory_format=last) and not t.is_contiguous() for t in tensors):
        return last
    return torch.contiguous_format


def _launch_into(shape, like, layout=torch.contiguous_format):
    count_launch()
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _check_operands(x, weight):
    # The CPU would not notice, since it gets every tensor as its own and half types as float32.
    if x.type() != weight.type() or x.device != weight.device:
        raise RuntimeError(
            f"Input type ({x.type()} on {x.device}) and weight type "
            f"({weight.type()} on {weight.device}) should be the same"
        )


@stand_in("cudnn_convolution")
def allocate_convolution(x, weight, padding, stride, dilation, *_):
    _check_operands(x, weight)
    axes = zip(x.shape[2:], weight.shape[2:], padding, stride, dilation, strict=True)
    sides = [
        (side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, pad, step, gap in axes
    ]
    return _launch_into((len(x), len(weight), *sides), x, _layout(x, weight))


@twin("cudnn_convolution")
def convolution(x, weight, padding, stride, dilation, groups, *_):
    return aten.convolution(x, weight, None, stride, padding, dilation, False, [0], groups)


@stand_in("cudnn_convolution_transpose")
def allocate_transposed(x, weight, padding, output_padding, stride, dilation, groups, *_):
    _check_operands(x, weight)
    axes = zip(
        x.shape[2:], weight.shape[2:], padding, output_padding, stride, dilation, strict=True
    )
    sides = [
        (side - 1) * step - 2 * pad + gap * (taps - 1) + extra + 1
        for side, taps, pad, extra, step, gap in axes
    ]
    return _launch_into((len(x), weight.shape[1] * groups, *sides), x, _layout(x, weight))


@twin("cudnn_convolution_transpose")
def transposed(x, weight, padding, output_padding, stride, dilation, groups, *_):
    return aten.convolution(
        x, weight, None, stride, padding, dilation, True, output_padding, groups
    )


@twin("_conv_depthwise2d", "conv_depthwise3d")
def depthwise(x, weight, kernel_size, bias, stride, padding, dilation):
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0], x.shape[1])


@stand_in("convolution_backward")
def allocate_convolution_gradients(grad, x, weight, *settings):
    for_input, for_weight, for_bias = settings[-1]
    layout = _layout(x, weight)
    return (
        _launch_into(x.shape, x, layout) if for_input else None,
        _launch_into(weight.shape, weight, layout) if for_weight else None,
        _launch_into(grad.shape[1:2], grad) if for_bias else None,
    )


@stand_in("cudnn_batch_norm")
def allocate_batch_norm(x, weight, bias, running_mean, running_var, training, *_):
    saved = len(weight) if training else 0
    output, reserve = _launch_into(x.shape, x, _layout(x)), x.new_empty(0, dtype=torch.uint8)
    return output, weight.new_empty(saved), weight.new_empty(saved), reserve


@twin("cudnn_batch_norm")
def batch_norm(*arguments):
    return *aten.native_batch_norm(*arguments), None


@stand_in("cudnn_batch_norm_backward")
def allocate_batch_norm_gradients(x, grad, weight, *_):
    return _launch_into(x.shape, x, _layout(x)), torch.empty_like(weight), torch.empty_like(weight)


@twin("cudnn_batch_norm_backward")
def batch_norm_backward(x, grad, weight, running_mean, running_var, mean, invstd, eps, reserve):
    return aten.native_batch_norm_backward(
        grad, x, weight, running_mean, running_var, mean, invstd, True, eps, [True] * 3
    )
