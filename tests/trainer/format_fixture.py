"""The run behind `fixtures/format-N`.

For a new format version: `python -m tests.trainer.format_fixture tests/trainer/fixtures/format-N`
"""

import sys

import torch
from torch.optim.lr_scheduler import StepLR

from autoaccum import Checkpoints, EarlyStopping
from tests.support import mlp
from tests.trainer.runs import sgd, trainer_of


def model_and_batches():
    """Without random numbers, which may differ between releases of torch."""
    model = mlp()
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).double().cos().view_as(parameter) / 2
    inputs, targets = torch.arange(96).double().sin().view(24, 4), torch.arange(24) % 3
    return model, list(zip(inputs.split(8), targets.split(8), strict=True))


def trainer(folder, model, duration, *callbacks):
    data, optimizer = model_and_batches()[1], sgd(model)
    return trainer_of(
        model,
        data,
        optimizers=optimizer,
        schedulers=StepLR(optimizer, 100),
        eval_dataloader=data,
        max_duration=duration,
        grad_accum="auto",
        memory_limit="1MiB",
        callbacks=[*callbacks, EarlyStopping()],
        checkpoints=Checkpoints(folder, best="loss"),
    )


if __name__ == "__main__":
    trainer(sys.argv[1], model_and_batches()[0], "2ba").fit()
