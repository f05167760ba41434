"""What goes around the dispatcher, changes after a recipe has read it, or outlives the step."""

import copy
import ctypes
import gc
import logging
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from autoaccum import _torch
from autoaccum.facts import Restart
from autoaccum.lazy import graph, operators
from tests.distributed.processes import on_ranks
from tests.lazy.support import Largest, assert_close, assert_same_step, lazily
from tests.support import cpu_only, each_device, mlp, on_device, oom

device = each_device()


def rows():
    return torch.randn(12, 4, dtype=torch.float64)


def square(outputs):
    return outputs.square().mean()


def constant_changed_later(model, x):
    shift = x.new_ones(3)
    outputs = model(x) + shift
    shift.mul_(2)
    return square(outputs + shift)


def weight_changed_through_data(model, x):
    outputs = model(x)
    model[0].bias.data.add_(1)
    model[-1].bias.data = model[-1].bias.data * 3
    return square(outputs)


def weight_set_from_the_batch(model, x):
    model[-1].bias.data = model(x).mean(0).detach()
    return square(model(x))


def data_replaced(model, x):
    outputs = model(x)
    outputs.data = outputs.data.clamp(-0.1, 0.1)
    return square(outputs)


def metadata_changed(model, x):
    outputs = model(x).clone()
    return square(outputs.unsqueeze_(0).transpose_(0, 1).squeeze_(1).t_()[0])


def written_by_out(model, x):
    with torch.no_grad():
        filled, resized = torch.empty_like(x), x[:1] * 2
        torch.mul(x, 2, out=filled)
        resized.resize_(0)
        torch.add(filled, 1, out=resized)
    return square(model(filled * resized))


def taken_into_python(model, x):
    outputs = model(x)
    numbers = [outputs.sum().item(), float(outputs.detach()[3, 1]), outputs.sum(0).tolist()[0]]
    numbers += outputs.detach().cpu().numpy()[0, 0], len(f"{outputs.max():.2f}"), int(x.argmax())
    again = torch.tensor([outputs.detach().mean(), outputs.detach().std()], dtype=x.dtype)
    return square(outputs if outputs.max() > 0 else -outputs) * float(sum(numbers) + again.sum())


def copied(model, x):
    hidden = model(x).detach()
    assert repr(hidden).startswith("tensor(")
    return square(model(x) * copy.deepcopy(hidden) * pickle.loads(pickle.dumps(hidden)))


def sums_changed_in_place(model, x):
    outputs = model(x)
    total, before = outputs.sum(0), outputs.sum(0)
    doubled = total * 2
    total += before
    total[0] = outputs.mean()
    return square(total + doubled)


def gradient_hooks(model, x):
    outputs = model(x)
    outputs.register_hook(lambda grad: grad / grad.norm())
    model[0].weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return square(outputs)


def own_backward(model, x):
    square(model(x)).backward()
    return square(model(2 * x)) * model[0].weight.grad.norm().item()


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (slopes,) = torch.autograd.grad(square(model(x)), x, create_graph=True)
    return slopes.norm(dim=1).sub(1).square().mean()


def teacher_in_inference_mode(model, x):
    with torch.inference_mode():
        target = model(x.flip(1)).flatten()[:36].view(12, 3).softmax(0)
        scale = target.max().item()
    return square(model(x) - target.clone() * scale)


def complex_numbers(model, x):
    pairs = torch.view_as_complex(model[0](x).view(-1, 4, 2))
    return square(torch.view_as_real(pairs * pairs.conj().roll(1, 1)))


def vectorised(model, x):
    return square(torch.vmap(model)(x)) + square(torch.func.jvp(model, (x,), (x.cos(),))[1])


def other_thread(model, x):
    outputs, found = model(x), []
    (thread := threading.Thread(target=lambda: found.append(outputs.detach().sum()))).start()
    thread.join()
    return square(outputs) * found[0]


def rows_set_by_a_mask(model, x):
    outputs = model(x).clone()
    outputs[outputs > 0.2] = 0.5
    outputs[x[:, 0] > 0] = outputs[0] * 2
    return square(outputs)


def rows_picked_by_a_mask_that_is_cut_otherwise(model, x):
    return square((model(x) @ model(x).T)[(x @ x.T).T > 0])


def sparse_buffer(model, x):
    return square(model.mixing @ model(x).T)


LOSSES = [
    *(rows_set_by_a_mask, rows_picked_by_a_mask_that_is_cut_otherwise),
    *(constant_changed_later, weight_changed_through_data, weight_set_from_the_batch),
    *(data_replaced, metadata_changed, written_by_out, taken_into_python, copied),
    *(sums_changed_in_place, gradient_hooks, own_backward, gradient_penalty),
    *(teacher_in_inference_mode, complex_numbers, vectorised, other_thread),
    lambda model, x: square(checkpoint(model, x, use_reentrant=False)),
    lambda model, x: square(checkpoint(model, x.clone().requires_grad_(), use_reentrant=True)),
]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("free", [0, 10**6], ids=["nothing kept", "all kept"])
@pytest.mark.parametrize("loss", LOSSES)
def test_unusual_code_gives_plain_pytorchs_step(loss, free):
    assert_same_step(
        mlp(between=[nn.BatchNorm1d(8)] * (loss is not vectorised)), loss, rows(), free=free
    )


@cpu_only
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_write_through_numpy_does_not_reach_an_earlier_recipe(when):
    def loss(model, x):
        shift = torch.ones(3, dtype=x.dtype)
        alias = shift.numpy() if when == "before" else None
        outputs = model(x) + shift
        (shift.numpy() if alias is None else alias)[:] = 5
        doubled, own = outputs * 2, x * 2
        earlier = own.sum()
        np.asarray(own)[0] = 7
        return square(doubled + shift) * (earlier + own.sum())

    assert_same_step(mlp(), loss, rows())


class RawTanh(torch.autograd.Function):
    """It reads and writes through pointers, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x):
        x, result = x.contiguous(), torch.empty_like(x)
        values = np.tanh(np.frombuffer(ctypes.string_at(x.data_ptr(), x.nbytes)))
        ctypes.memmove(result.data_ptr(), values.ctypes.data, values.nbytes)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0].square())


@cpu_only
def test_a_kernel_that_takes_pointers_gets_real_memory():
    whole = assert_same_step(mlp(), lambda m, x: square(m[2](RawTanh.apply(m[0](x)))), rows())
    assert "`data_ptr`" in whole


@cpu_only
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_model_may_have_a_sparse_buffer():
    model, x = mlp(), rows()
    plain = copy.deepcopy(model)
    for own in (model, plain):
        own.register_buffer("mixing", torch.eye(3).double().to_sparse_csr())
    with lazily(12, model=model) as field:
        sparse_buffer(model, field(x)).backward()
    sparse_buffer(plain, x).backward()
    assert_close(model[0].weight.grad, plain[0].weight.grad)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("drop", [F.dropout, lambda x: torch.native_dropout(x, 0.5, True)[0]])
@pytest.mark.parametrize("small", [16, 10**6])
def test_a_checkpoint_repeats_its_dropout_after_its_input_has_become_real(small, drop, reentrant):
    weight = on_device(torch.ones(12, dtype=torch.float64)).requires_grad_()
    with lazily(12, small=small) as field:
        hidden = field(torch.ones(12, 12, dtype=torch.float64)) * weight
        dropped = checkpoint(lambda x: drop(x).square(), hidden, use_reentrant=reentrant)
        hidden.detach().tolist()
        other = field(torch.ones(12, 12)).T.sin()  # The same shape, cut along the other dimension.
        dropped.sum().backward()
        del other
    assert_close(weight.grad, 2 * dropped.detach().sum(0))


def test_attention_without_dropout_draws_nothing():
    x, generator = torch.randn(12, 2, 4, 8), _torch.default_generator(on_device(rows()).device)
    before = generator.get_state()
    with lazily(12) as field:
        F.scaled_dot_product_attention(*[field(x)] * 3).sum().item()
    assert torch.equal(generator.get_state(), before) and not field.whole


@pytest.mark.parametrize("small", [16, 10**6])
def test_a_tensor_that_is_made_like_another_has_its_strides(small):
    """A kernel that takes pointers counts on that."""
    with lazily(12, small=small) as field:
        x = field(torch.ones(12, 3, 4)).transpose(1, 2)
        assert torch.empty_like(x).stride() == x.stride()


@cpu_only
@on_ranks(2)
def test_a_collective_writes_to_its_tensors_and_not_to_earlier_recipes(rank, size):
    x = torch.arange(12.0)[:, None]
    with lazily(12) as field:
        shift, gathered = torch.ones(1), field(x).repeat(1, 8)
        shifted = field(x) + shift
        torch.distributed.all_reduce(shift)
        torch.distributed.all_gather([gathered[0], gathered[1]], torch.full((8,), 5.0 + rank))
    assert_close([shifted, gathered[:3, 0]], [x + 1, torch.tensor([5.0, 6.0, 2.0])])


def test_a_failed_guess_at_shapes_is_not_logged(caplog):
    log = logging.getLogger("torch._subclasses.fake_tensor")
    log.addHandler(caplog.handler)
    try:
        with pytest.raises(RuntimeError), lazily(12) as field:
            field(rows()) @ field(rows())
    finally:
        log.removeHandler(caplog.handler)
    assert not caplog.records


def test_spectral_norm_iterates_once():
    model = mlp()
    parametrizations.spectral_norm(model[0])
    assert_same_step(model, lambda m, x: square(m(x) - m(-x)), rows())


def test_gradients_are_added_to_those_that_are_there_without_a_second_set():
    model, x = mlp(hidden=64), rows()
    square(model(on_device(x))).backward()
    pointers = [p.grad.data_ptr() for p in model.parameters()]
    expected = [3 * p.grad for p in model.parameters()]
    with lazily(12, model=model) as field:
        (square(model(field(x))) + square(model(field(x)))).backward()
    assert_close([p.grad for p in model.parameters()], expected)
    assert [p.grad.data_ptr() for p in model.parameters()] == pointers


def test_what_outlives_the_step_is_an_ordinary_tensor():
    def run(model, x):
        x = x.clone().requires_grad_()
        hidden = model[0](x)
        hidden.note = "mine"
        square(outputs := model[1:](hidden)).backward(retain_graph=True)
        return x, hidden, outputs.detach()[:, 0], outputs.mean(), outputs.sin()

    model, x = mlp(), rows()
    expected = run(plain := copy.deepcopy(model), on_device(x))
    with lazily(12, model=model) as field:
        found = run(model, field(x))
    assert_close([found, found[0].grad], [expected, expected[0].grad])
    assert [t.requires_grad for t in found] == [t.requires_grad for t in expected]
    assert found[1].note == "mine"
    for own in (found, expected):
        own[-1].sum().backward()
    assert_close(model[0].weight.grad, plain[0].weight.grad)


def test_a_tensor_that_retains_its_gradient_has_it_afterwards():
    model, x = mlp(), rows()
    with lazily(12, model=model) as field:
        (outputs := model(field(x))).retain_grad()
        outputs.square().sum().backward()
    assert_close(outputs.grad.clone(), 2 * model(on_device(x)))


def test_a_small_view_of_a_large_tensor_is_all_that_is_made_real():
    with Largest() as meter, lazily(12, 12) as field:
        hidden = field(torch.ones(12, 1, 5)).expand(12, 50, 5).tanh()
        first = hidden[:, 0]
        scores = first @ first.T
        del hidden
    assert (meter.elements, type(scores)) == (250, torch.Tensor)


def test_a_failed_step_leaves_recipes_that_work_and_sums_that_raise():
    x = rows()
    with pytest.raises(torch.OutOfMemoryError), lazily(12) as field:
        doubled = field(x) * 2
        total = doubled.sum()
        raise oom()
    assert_close(doubled + 0, on_device(2 * x))
    with pytest.raises(RuntimeError, match="rolled back"):
        total + 1


@cpu_only
def test_an_error_in_a_sweep_ends_the_step_even_if_the_loss_catches_it():
    with pytest.raises((IndexError, RuntimeError), match="index"), lazily(12) as field:
        table = torch.ones(3, 4)
        total = torch.embedding(table, field(torch.arange(12))).sum()
        with pytest.raises(IndexError):
            total.item()


def test_an_operator_whose_meta_function_is_wrong_runs_whole_from_then_on(monkeypatch):
    def infer(call, device):
        shapes = honest(call, device)
        if call.func is torch.ops.aten.tanh.default:
            shapes = shapes._replace(specs=[shapes.specs[0]._replace(dtype=torch.float32)])
        return shapes

    honest, x = operators._infer, rows()
    monkeypatch.setattr(operators, "_infer", infer)
    monkeypatch.setattr(operators, "_known", {})
    try:
        with pytest.raises(Restart), lazily(12) as field:
            field(x).tanh().sum().item()
        assert "`tanh`" in assert_same_step(mlp(), lambda m, x: square(m(x)), x)
    finally:
        graph.mispredicted.clear()


def test_nothing_waits_for_the_garbage_collector():
    model, seen = mlp(between=[nn.BatchNorm1d(8)]), []

    class Storages(Largest):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.ops.aten.addmm.default:
                seen.append(weakref.ref(result.untyped_storage()))
            return result

    gc.disable()
    try:
        with Storages(), lazily(12, model=model, free=10**6) as field:
            square(model(field(rows()))).backward()
        assert seen and not any(ref() is not None for ref in seen)
    finally:
        gc.enable()
