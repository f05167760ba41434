"""Kills and resumes a run at random moments while OOMs strike at random.

The final weights must be those of a plain PyTorch loop that was never split or stopped.
Run it as `python -m benchmarks.soak`.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from autoaccum import Callback, Checkpoints, StepReport, Trainer

TOLERANCE = 1e-9
STEPS_PER_KILL = 20
OOM_CHANCE = 0.1  # For each pass through each of two layers, forward and backward.


def build(steps: int) -> tuple[nn.Sequential, DataLoader, torch.optim.Optimizer, Any]:
    torch.manual_seed(0)
    inputs = torch.randn(200, 16, dtype=torch.float64)
    loader = DataLoader(TensorDataset(inputs, torch.randint(4, (200,))), 32, shuffle=True)
    layers = nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 4)
    model = nn.Sequential(*layers).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return model, loader, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def flat_weights(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def unbroken_run(steps: int) -> Tensor:
    model, loader, optimizer, scheduler = build(steps)
    while True:
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            scheduler.step()
            if scheduler.last_epoch == steps:
                return flat_weights(model)


def strike_at_random(layer: nn.Module, chance: random.Random) -> None:
    def strike(tensor: Tensor) -> None:
        if len(tensor) > 2 and chance.random() < OOM_CHANCE:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def hook(module: nn.Module, inputs: Any, output: Tensor) -> None:
        strike(output)
        if output.requires_grad:
            output.register_hook(strike)

    layer.register_forward_hook(hook)


class Announce(Callback):
    def on_step(self, trainer: Trainer, report: StepReport) -> None:
        print(trainer.step, flush=True)


def train(folder: Path, steps: int, seed: int) -> None:
    """One life of the run, in a process of its own, with a memory limit of its own."""
    model, loader, optimizer, scheduler = build(steps)
    chance = random.Random(seed)  # Not a global generator, which a retry would roll back.
    strike_at_random(model[0], chance)
    strike_at_random(model[2], chance)
    history = Trainer(
        model,
        loader,
        optimizers=optimizer,
        schedulers=scheduler,
        max_duration=f"{steps}ba",
        device="cpu",
        memory_limit=chance.randint(950, 1500) * 1024,
        checkpoints=Checkpoints(folder, every="2ba"),
        callbacks=Announce(),
        progress=False,
    ).fit(resume=True)
    retries = sum(step.retries for step in history.steps)
    result = {"weights": flat_weights(model), "steps": len(history.steps), "retries": retries}
    torch.save(result, folder / "result.pt")


def live(folder: Path, steps: int, chance: random.Random, kill: str | None) -> int:
    """Starts a life, kills it in "training", in "writing" or never, and gives its last step."""
    arguments = [
        "--life",
        str(folder),
        "--steps",
        str(steps),
        "--seed",
        str(chance.getrandbits(32)),
    ]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.soak", *arguments],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as child,
    ):
        assert child.stdout is not None
        # Counted from the first step, so that no kill is spent on the imports.
        seen = [child.stdout.readline() for _ in range(chance.randint(3, STEPS_PER_KILL // 2))]
        if kill == "writing":
            while child.poll() is None and not is_writing(folder):
                pass
        elif kill:
            time.sleep(chance.uniform(0, 0.02))
        if kill:
            child.kill()
        seen += child.stdout.readlines()
        if not all(seen) or (child.wait() != 0) != bool(kill):
            log.seek(0)
            raise SystemExit(f"The run ended in a way that was not planned:\n{log.read()}")
    return int(seen[-1])


def is_writing(folder: Path) -> bool:
    return any(folder.glob("*.partial"))


def soak(kills: int, seed: int) -> dict[str, Any]:
    steps, chance = (kills + 2) * STEPS_PER_KILL, random.Random(seed)
    in_writes = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number in range(1, kills + 1):
            step = live(folder, steps, chance, "writing" if number % 2 else "training")
            in_writes += (writing := is_writing(folder))
            where = "while writing a checkpoint" if writing else "while training"
            print(f"kill {number}: after step {step} of {steps}, {where}", flush=True)
        live(folder, steps, chance, None)
        result = torch.load(folder / "result.pt")
    expected = unbroken_run(steps)
    return {
        "kills": kills,
        "kills_in_checkpoint_writes": in_writes,
        "steps": result["steps"],
        "ooms_in_kept_steps": result["retries"],
        "relative_error": float((result["weights"] - expected).norm() / expected.norm()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--life", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--steps", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.life:
        train(options.life, options.steps, options.seed)
        return
    if options.kills < 1:
        parser.error("--kills must be 1 or more")
    result = soak(options.kills, options.seed)
    print(json.dumps(result))
    if not result["relative_error"] <= TOLERANCE:
        raise SystemExit(f"The weights differ from the unbroken run's by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
