"""A training script that knows nothing of ranks. Its argument is a folder for its results."""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from autoaccum import Checkpoints, Trainer
from tests.support import classification, mlp


def set_up():
    torch.manual_seed(0)
    model = mlp(hidden=64)
    return model, DataLoader(TensorDataset(*classification(257)), 128, shuffle=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    model, loader = set_up()
    trainer = Trainer(
        model,
        loader,
        eval_dataloader=loader,
        optimizers=torch.optim.AdamW(model.parameters(), 0.02, eps=1e-4),
        max_duration="3ep",
        device="cpu",
        memory_limit="64KiB",
        checkpoints=Checkpoints(folder / "run"),
    )
    history = trainer.fit()
    results = {
        "weights": model.state_dict(),
        "split": history.steps[0].grad_accum,
        "loss": history.evaluations[9]["loss"],
    }
    torch.save(results, folder / f"rank-{trainer.rank}.pt")
