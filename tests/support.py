"""Small models, injected failures and the reference: plain PyTorch on the unsplit batch.

A module that says `device = each_device()` runs each of its tests on the CPU and, marked `gpu`, on
CUDA. Models are then built on that device. Batches stay on the host, as a loader gives them.
"""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from autoaccum import Auto

NO_PROBE = Auto(probe=False)
KIB, MIB = 2**10, 2**20

# CUDA reserves memory in segments of up to 20 MiB, so a limit has to be several of those.
_CUDA_SCALE = 128
_device = torch.device("cpu")

cpu_only = pytest.mark.parametrize("device", ["cpu"], indirect=True)
not_emulated = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.real_card)], indirect=True
)


def each_device():
    """The fixture `device`, which applies to every test of the module that holds it."""

    @pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
    def device(request, monkeypatch):
        monkeypatch.setitem(globals(), "_device", torch.device(request.param))
        if _on_cuda():
            torch.cuda.empty_cache()  # Or a weight could pin a large segment of an earlier test.
            monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        return request.param

    return device


def _on_cuda():
    return _device.type == "cuda"


def current_device():
    return _device


def on_device(value):
    """A module, a tensor or a plain container of them, on the test's device."""
    if not _on_cuda():
        return value
    if hasattr(value, "to"):
        return value.to(_device)
    if isinstance(value, dict):
        return {key: on_device(item) for key, item in value.items()}
    return type(value)(map(on_device, value)) if isinstance(value, list | tuple) else value


def scaled(width):
    """A width that takes the same share of `scaled_limit` on every device."""
    return width * _CUDA_SCALE if _on_cuda() else width


def scaled_limit(size):
    """A `memory_limit` of `size` bytes on the CPU. On CUDA it is `scaled`, and comes on top of what
    is reserved now, with cuBLAS's workspaces, whose size depends on the card."""
    if not _on_cuda():
        return size
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # They may lie in large segments, and pin them.
    torch.cuda.empty_cache()
    weight = torch.ones(8, 8, device=_device, requires_grad=True)
    nn.functional.linear(weight, weight, weight[0]).mm(weight).sum().backward()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved() + scaled(size)


def oom():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


class Toy(nn.Module):
    """One weight w = 1, so the loss `(w * x).mean()` and its gradient are the mean of x."""

    def __init__(self, cap=None):
        super().__init__()
        self.w = nn.Parameter(torch.ones((), dtype=torch.float64, device=_device))
        self.cap = cap

    def forward(self, x):
        if self.cap is not None and len(x) > self.cap:
            raise oom()
        return self.w * x


def toy_loss(model, x):
    return model(x).mean()


def numbers(first, last):
    return torch.arange(first, last + 1, dtype=torch.float64)


def mlp(inputs=4, hidden=8, outputs=3, between=()):
    layers = nn.Linear(inputs, hidden), *between, nn.Tanh(), nn.Linear(hidden, outputs)
    return on_device(nn.Sequential(*layers).double())


def classification(samples, inputs=4, classes=3):
    return torch.randn(samples, inputs, dtype=torch.float64), torch.randint(classes, (samples,))


def cross_entropy(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def fail_in(module, when, phase="forward"):
    """Makes `module` run out of memory whenever `when(rows of its output)` is true."""

    def check(rows):
        if when(rows):
            raise oom()

    def hook(_, inputs, output):
        if phase == "forward":
            check(len(output))
        elif output.requires_grad:
            output.register_hook(lambda grad: check(len(grad)))

    return module.register_forward_hook(hook)


def cap(module, most, phase="forward"):
    return fail_in(module, lambda rows: rows > most, phase)


class RowsCapped(TorchDispatchMode):
    """Runs out of memory where a real matrix product has more rows. A hook would not do under lazy
    rows, where it sees the whole batch."""

    def __init__(self, most):
        super().__init__()
        self.most = most

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.addmm.default and len(args[1]) > self.most:
            raise oom()
        return func(*args, **(kwargs or {}))


def gradient(model):
    grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    return torch.cat([grad.to_dense().flatten() for grad in grads])


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def unsplit(model, compute_loss, batch):
    """The loss and gradient of plain PyTorch, on a copy of `model`."""
    model = copy.deepcopy(model)
    model.zero_grad()
    loss = compute_loss(model, on_device(batch))
    loss.backward()
    if _on_cuda():  # Left there, they would pin the unsplit batch's segments, and lift any limit.
        return loss.detach().cpu(), gradient(model).cpu()
    return loss.detach(), gradient(model)


def relative_error(value, reference):
    value, reference = (
        torch.as_tensor(v, dtype=torch.float64).detach().cpu() for v in (value, reference)
    )
    return float((value - reference).norm() / reference.norm().clamp(min=1e-300))


def assert_matches(report, model, expected, tolerance=1e-9):
    loss, grad = expected
    assert relative_error(gradient(model), grad) <= tolerance
    assert relative_error(report.loss, loss) <= tolerance
