"""Small models, injected failures and the reference: plain PyTorch on the unsplit batch."""

import copy

import torch
from torch import nn

from autoaccum import Auto

NO_PROBE = Auto(probe=False)


def oom():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


class Toy(nn.Module):
    """One weight w = 1, so the loss `(w * x).mean()` and its gradient are the mean of x."""

    def __init__(self, cap=None):
        super().__init__()
        self.w = nn.Parameter(torch.ones((), dtype=torch.float64))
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
    return nn.Sequential(*layers).double()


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


def gradient(model):
    grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    return torch.cat([grad.to_dense().flatten() for grad in grads])


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def unsplit(model, compute_loss, batch):
    """The loss and gradient of plain PyTorch, on a copy of `model`."""
    model = copy.deepcopy(model)
    model.zero_grad()
    loss = compute_loss(model, batch)
    loss.backward()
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
