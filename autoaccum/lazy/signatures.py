"""Along which dimensions each operator may be cut, written as `einsum` would write it.

Letters name the leading dimensions of a tensor, and equal letters are cut together. A dimension
with a "." or with no letter has to stay whole. A result that lacks the letter that is cut is the
sum of the chunks' results, so `mm` is "ik,kj->ij". An operator without a signature runs whole.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

_LETTERS = "abcdefghijklmnopqrstuvwxyz"
UNUSED = "-"  # For a result whose values nothing reads.

Arguments = Mapping[str, Any]  # By their names in the operator's schema.


class Signature(NamedTuple):
    inputs: Mapping[str, str | list[str]]  # By argument. One that is not named stays whole.
    outputs: Sequence[str]
    combine: Callable[..., Tensor] | None = None  # In place of the sum of the chunks' results.
    # If a letter in here is cut, the operator has divided by the chunk's size and not the batch's.
    averages: str = ""


Rule = Callable[[Arguments, Sequence[Any]], Signature | None]
_R = TypeVar("_R", bound=Rule)
_RULES: dict[str, Rule] = {}

# These have a sample, or an image's channel, in each row of every tensor.
_BY_IMAGE = re.compile(
    r"_?((adaptive_)?(max|avg)_pool[23]d|upsample_|(reflection|replication)_pad|max_unpool"
    r"|(cudnn_)?grid_sampler|channel_shuffle)"
)


def signature_of(func: Any, arguments: Arguments, results: Sequence[Any]) -> Signature | None:
    """The tensors have only shapes. A result that is no tensor is None."""
    name = func.overloadpacket.__name__
    name = name if name.endswith("__") else name.removesuffix("_")
    if arguments.get("generator") is not None or any(a.is_out for a in func._schema.arguments):
        return None
    if torch.Tag.pointwise in func.tags:
        return _elementwise(arguments, results)
    rule = _RULES.get(name, _by_row if _BY_IMAGE.match(name) else None)
    return rule(arguments, results) if rule else None


def _rule(names: str) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _each(arguments: Arguments, letters: Callable[[Tensor], str]) -> dict[str, Any]:
    """The `letters` of each tensor among the arguments."""
    return {
        name: letters(value) if isinstance(value, Tensor) else list(map(letters, _tensors(value)))
        for name, value in arguments.items()
    }


def _tensors(value: Any) -> list[Tensor]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def _broadcast(tensor: Tensor, shape: Sequence[int], letters: str = _LETTERS) -> str:
    if (missing := len(shape) - tensor.ndim) < 0:
        return ""
    sizes = enumerate(tensor.shape, missing)
    return "".join(letters[dim] if size == shape[dim] else "." for dim, size in sizes)


def _all_but(dims: Any, rank: int) -> str:
    """No `dims` at all means every one, as in `sum()`."""
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return "".join("." if d in dims or d - rank in dims else _LETTERS[d] for d in range(rank))


# torch tags most elementwise operators as `pointwise`. These are the others, and the factories.
@_rule("""
    _to_copy copy fill zero masked_fill where floor_divide rsub __and__ __or__ __xor__ __iand__
    __ior__ bernoulli uniform normal exponential random native_dropout native_dropout_backward
    hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid hardsigmoid_backward
    leaky_relu leaky_relu_backward elu elu_backward gelu gelu_backward silu_backward mish_backward
    softplus_backward log_sigmoid_forward log_sigmoid_backward _prelu_kernel _prelu_kernel_backward
    empty zeros ones full rand randn randint new_empty new_zeros new_ones new_full
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like
""")
def _elementwise(arguments: Arguments, results: Sequence[Any]) -> Signature:
    shape = results[0].shape
    return Signature(_each(arguments, lambda t: _broadcast(t, shape)), [_LETTERS] * len(results))


@_rule("""
    mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward binary_cross_entropy_backward
""")
def _elementwise_loss(arguments: Arguments, results: Sequence[Any]) -> Signature:
    shape = torch.broadcast_shapes(arguments["self"].shape, arguments["target"].shape)
    inputs = _each(arguments, lambda t: _broadcast(t, shape))
    is_mean = arguments["reduction"] == 1
    return Signature(inputs, [_LETTERS[: results[0].ndim]], averages=_LETTERS * is_mean)


@_rule("""
    _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data glu
    glu_backward cumsum cumprod logcumsumexp sort topk kthvalue gather scatter scatter_add
    scatter_reduce cat flip roll argmax argmin var std var_mean std_mean prod linalg_vector_norm
    slice_backward
""")
def _along(arguments: Arguments, results: Sequence[Any]) -> Signature:
    """Independent across all dimensions but those that it is told to work along."""
    rank = max(t.ndim for value in arguments.values() for t in _tensors(value))
    letters = _all_but(arguments.get("dim", arguments.get("dims")), rank)
    outputs = [letters if r.ndim == rank else letters.replace(".", "") for r in results]
    return Signature(_each(arguments, lambda t: letters * (t.ndim == rank)), outputs)


def _reduction(combine: Callable[..., Tensor] | None, is_mean: bool = False) -> Rule:
    def rule(arguments: Arguments, results: Sequence[Any]) -> Signature:
        along, rank = _along(arguments, results), arguments["self"].ndim
        if len(results) > 1:  # Such as `max(dim)`, whose indices would count from each chunk.
            return along
        reduced = "".join(letter for letter in _LETTERS[:rank] if letter not in along.outputs[0])
        return Signature({"self": _LETTERS[:rank]}, along.outputs, combine, reduced * is_mean)

    return rule


_rule("sum nansum count_nonzero")(_reduction(None))
_rule("mean")(_reduction(None, is_mean=True))
_rule("amax max")(_reduction(torch.maximum))
_rule("amin min")(_reduction(torch.minimum))
_rule("logsumexp")(_reduction(torch.logaddexp))
_rule("any")(_reduction(torch.logical_or))
_rule("all")(_reduction(torch.logical_and))


def _fixed(outputs: str, **inputs: str) -> Rule:
    return lambda arguments, results: Signature(inputs, outputs.split(","))


_rule("mm")(_fixed("ij", self="ik", mat2="kj"))
_rule("bmm")(_fixed("bij", self="bik", mat2="bkj"))
_rule("mv")(_fixed("i", self="ik", vec="k"))
_rule("dot")(_fixed("", self="k", tensor="k"))
_rule("convolution native_group_norm")(_fixed("b,b,b", input="b"))
_rule("convolution_backward")(_fixed("b,,", grad_output="b", input="b"))
_rule("native_group_norm_backward")(_fixed("b,,", grad_out="b", input="b", mean="b", rstd="b"))


def _by_row(arguments: Arguments, results: Sequence[Any]) -> Signature:
    return Signature(_each(arguments, lambda t: "b"), ["b"] * len(results))


@_rule("pixel_shuffle pixel_unshuffle im2col col2im")
def _by_row_if_batched(arguments: Arguments, results: Sequence[Any]) -> Signature | None:
    is_batched = max(arguments["self"].ndim, results[0].ndim) > 3
    return _by_row(arguments, results) if is_batched else None


@_rule("addmm baddbmm")
def _product_with_bias(arguments: Arguments, results: Sequence[Any]) -> Signature:
    """Not along the inner dimension, where every chunk would add the bias."""
    batch, shape = "b" * (results[0].ndim == 3), results[0].shape
    inputs = {"self": _broadcast(arguments["self"], shape, batch + "ij")}
    inputs |= {"mat1": "i.", "mat2": ".j", "batch1": "bi.", "batch2": "b.j"}
    return Signature(inputs, [batch + "ij"])


@_rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def _nll_loss(arguments: Arguments, results: Sequence[Any]) -> Signature | None:
    """Only unreduced in forward. A rewrite does the rest, and the cut of the classes."""
    rows = _LETTERS[: arguments["target"].ndim]
    scores, each = f"{rows[:1]}.{rows[1:]}", rows * (arguments["reduction"] == 0)
    inputs = {"self": scores, "target": rows, "grad_output": each}
    if "grad_output" in arguments:
        return Signature(inputs, [scores])
    return Signature(inputs, [each, UNUSED]) if each else None


@_rule("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def _layer_norm(arguments: Arguments, results: Sequence[Any]) -> Signature:
    rank = arguments["input"].ndim
    rows = _LETTERS[: rank - len(arguments["normalized_shape"])]
    outputs = [rows * (result is not None and result.ndim == rank) for result in results]
    return Signature(_each(arguments, lambda t: rows * (t.ndim == rank)), outputs)


@_rule("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
""")
def _attention(arguments: Arguments, results: Sequence[Any]) -> Signature | None:
    if arguments["dropout_p"]:  # Each call hands a random state of its own to its backward.
        return None

    def letters(tensor: Tensor | None) -> str:
        is_batched = tensor is not None and tensor.ndim > 2 + (tensor is arguments.get("attn_mask"))
        return "b" * (is_batched and len(tensor) == len(arguments["query"]))  # type: ignore[arg-type]

    is_forward = "grad_out" not in arguments and "grad_out_" not in arguments
    return Signature(
        _each(arguments, letters), [letters(r) or UNUSED * is_forward for r in results]
    )


@_rule("embedding")
def _embedding(arguments: Arguments, results: Sequence[Any]) -> Signature:
    rows = _LETTERS[: arguments["indices"].ndim]
    return Signature({"indices": rows}, [rows])


@_rule("embedding_dense_backward")
def _embedding_backward(arguments: Arguments, results: Sequence[Any]) -> Signature | None:
    rows = _LETTERS[: arguments["indices"].ndim]
    inputs = {"grad_output": rows, "indices": rows}
    return None if arguments["scale_grad_by_freq"] else Signature(inputs, [""])


@_rule("constant_pad_nd")
def _pad(arguments: Arguments, results: Sequence[Any]) -> Signature:
    padded = [-1 - place // 2 for place, width in enumerate(arguments["pad"]) if width]
    letters = _all_but(padded or -1, results[0].ndim)
    return Signature({"self": letters}, [letters])


@_rule("tril triu")
def _triangle(arguments: Arguments, results: Sequence[Any]) -> Signature:
    letters = _LETTERS[: results[0].ndim - 2]
    return Signature({"self": letters}, [letters])


@_rule("repeat")
def _repeat(arguments: Arguments, results: Sequence[Any]) -> Signature:
    """Only along dimensions that are not repeated, since each chunk gets the same `repeats`."""
    letters = _broadcast(arguments["self"], results[0].shape)
    return Signature({"self": letters}, [letters.rjust(results[0].ndim, ".")])


@_rule("index_select index_add")
def _by_one_index(arguments: Arguments, results: Sequence[Any]) -> Signature:
    letters = _all_but(arguments["dim"], results[0].ndim)
    return Signature({"self": letters, "source": letters}, [letters])


@_rule("select_backward")
def _select_backward(arguments: Arguments, results: Sequence[Any]) -> Signature:
    letters = _all_but(arguments["dim"], results[0].ndim)
    return Signature({"grad_output": letters.replace(".", "")}, [letters])


@_rule("index index_put _index_put_impl")
def _index(arguments: Arguments, results: Sequence[Any]) -> Signature | None:
    """Along the leading dimensions that `x[:, ids]` leaves alone."""
    places = [place for place, index in enumerate(arguments["indices"]) if index is not None]
    if places != list(range(places[0], places[-1] + 1)):  # Then the indexed ones move to the front.
        return None
    letters, values = _LETTERS[: places[0]], arguments.get("values")
    inputs = {"self": letters}
    if values is not None:
        picked = arguments["self"].ndim + max(arguments["indices"][p].ndim for p in places)
        if any(arguments["indices"][place].dtype is torch.bool for place in places):
            return None
        leading = results[0].shape[: places[0]]
        if values.ndim != picked - len(places) or values.shape[: places[0]] != leading:
            return None  # They are broadcast.
        inputs["values"] = letters
    return Signature(inputs, [letters])
