"""Small runs for the Trainer's tests, and the plain PyTorch loop that they are compared with."""

import copy
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from autoaccum import Callback, Trainer
from tests.support import NO_PROBE, classification, cross_entropy, mlp


def trainer_of(model, batches, **options):
    options.setdefault("optimizers", sgd(model))
    defaults = {"grad_accum": NO_PROBE, "device": "cpu", "progress": False}
    return Trainer(model, batches, **defaults | options)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def batches_of(*sizes):
    return [classification(size) for size in sizes]


def joined(batches):
    return tuple(map(torch.cat, zip(*batches, strict=True)))


def plain_loop(model, batches, optimizer=sgd, before_step=lambda model: None):
    """A trained copy of `model`, and the loss of each step."""
    model, losses = copy.deepcopy(model), []
    optimizer = optimizer(model)
    for batch in batches:
        optimizer.zero_grad()
        loss = cross_entropy(model, batch)
        loss.backward()
        before_step(model)
        optimizer.step()
        losses.append(loss.item())
    return model, losses


def losses_of(history):
    return [float(step.loss) for step in history.steps]


class Stream:
    """A loader without a length."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Augmented(TensorDataset):
    """Draws from each of the global generators."""

    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + 0.1 * (torch.rand(()) + random.random() + np.random.normal()), target


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, trainer, report):
        if trainer.step == self.step:
            self.action()


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def noisy_run(loader=None, optimizer=None, scheduler=None, seed=0, **options):
    """Two epochs of three steps, with shuffling and dropout. The data does not depend on `seed`."""
    seed_all(0)
    train, test = classification(22), batches_of(5, 3)
    seed_all(seed)
    model = mlp(between=[nn.Dropout(0.3)])
    optimizer = (optimizer or torch.optim.AdamW)(model.parameters(), lr=0.05)
    loader = loader or (lambda data: DataLoader(Augmented(*data), 8, shuffle=True))
    defaults = {
        "optimizers": optimizer,
        "schedulers": scheduler and scheduler(optimizer),
        "eval_dataloader": test,
        "max_duration": "2ep",
    }
    return trainer_of(model, loader(train), **defaults | options)


def outcome(trainer):
    """All that a run ends with, in values that compare exactly."""
    return {
        "model": {name: value.tolist() for name, value in trainer.model.state_dict().items()},
        "losses": losses_of(trainer.history),
        "splits": [step.grad_accum for step in trainer.history.steps],
        "evaluations": trainer.history.evaluations,
        "rate": float(trainer.optimizers[0].param_groups[0]["lr"]),
        "position": (trainer.step, trainer.epoch),
    }
