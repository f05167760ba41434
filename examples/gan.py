"""Trains a GAN on handwritten digits, with a batch that does not fit.

Each network has an Accumulator of its own, and the loop is otherwise the usual one.

    python examples/gan.py --memory-limit 12MiB
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import softplus

from autoaccum import Accumulator, StepReport

NOISE = 16


def network(inputs: int, outputs: int, width: int = 256) -> nn.Module:
    hidden = [nn.Linear(width, width), nn.BatchNorm1d(width), nn.LeakyReLU(0.2)]
    return nn.Sequential(
        nn.Linear(inputs, width), nn.LeakyReLU(0.2), *hidden, nn.Linear(width, outputs)
    )


def train(
    generator: nn.Module,
    critic: nn.Module,
    images: Tensor,
    memory_limit: int | str | None,
    steps: int = 60,
) -> list[StepReport]:
    def critic_loss(critic: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        real, noise = batch
        with torch.no_grad():
            fake = generator(noise)
        return softplus(-critic(real)).mean() + softplus(critic(fake)).mean()

    def generator_loss(generator: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return softplus(-critic(generator(batch[1]))).mean()

    players, reports = [], []
    for model, loss in ((critic, critic_loss), (generator, generator_loss)):
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, betas=(0.5, 0.999))
        accumulator = Accumulator(model, loss, memory_limit=memory_limit, optimizers=optimizer)
        players.append((accumulator, optimizer))
    for step in range(1, steps + 1):
        batch = images, torch.randn(len(images), NOISE, dtype=images.dtype)
        for accumulator, optimizer in players:
            optimizer.zero_grad()
            reports.append(accumulator.backward(batch))
            optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: critic {reports[-2].loss:.3f}, generator {reports[-1].loss:.3f}")
    return reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory-limit", help="default: 12MiB on the CPU, and none on a GPU")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    limit = args.memory_limit or ("12MiB" if args.device == "cpu" else None)
    torch.manual_seed(0)
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1
    generator, critic = network(NOISE, 64).to(args.device), network(64, 1).to(args.device)
    train(generator, critic, images, limit)


if __name__ == "__main__":
    main()
