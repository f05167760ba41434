"""Flow matching with a batch of 128 on a device that cannot hold 128.

The batch size stays 128 and the loop stays the usual one: `zero_grad` before `backward`, then one
optimizer step and one scheduler step. The images are scikit-learn's digits.

    python examples/flow_matching.py --memory-limit 24MiB
"""

import argparse
import logging

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from autoaccum import Accumulator, StepReport


class Flow(nn.Module):
    """Predicts the velocity from noise to an image's latents."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        # In place of a pretrained encoder.
        self.encoder = nn.Conv2d(1, 4, 3, padding=1).requires_grad_(False)
        self.time = nn.Linear(1, width)
        self.stem = nn.Conv2d(4, width, 3, padding=1)
        self.body = nn.Sequential(
            nn.SiLU(),
            nn.Conv2d(width, 4 * width, 1),
            nn.GroupNorm(4, 4 * width),
            nn.SiLU(),
            nn.Conv2d(4 * width, 4, 3, padding=1),
        )

    def forward(self, latents: Tensor, t: Tensor) -> Tensor:
        return self.body(self.stem(latents) + self.time(t[:, None])[:, :, None, None])


def flow_loss(model: Flow, images: Tensor) -> Tensor:
    latents = model.encoder(images)
    noise = torch.randn_like(latents)
    t = torch.rand(len(images), 1, 1, 1, device=images.device)
    # `t.squeeze()` would fail on a micro-batch of one sample. The loss then runs whole.
    velocity = model((1 - t) * noise + t * latents, t.squeeze())
    return nn.functional.mse_loss(velocity, latents - noise)


def train(
    model: Flow, images: Tensor, memory_limit: int | str | None, epochs: int = 5
) -> tuple[list[StepReport], torch.optim.lr_scheduler.LRScheduler]:
    loader = DataLoader(TensorDataset(images), batch_size=128, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    accumulator = Accumulator(model, flow_loss, memory_limit=memory_limit, optimizers=optimizer)
    reports = []
    for epoch in range(1, epochs + 1):
        for (batch,) in loader:
            optimizer.zero_grad()
            reports.append(accumulator.backward(batch))
            optimizer.step()
            scheduler.step()
        latest = reports[-len(loader) :]
        loss = sum(r.loss * r.samples for r in latest) / len(images)
        print(f"epoch {epoch}: loss {loss:.3f}, grad_accum {max(r.grad_accum for r in latest)}")
    return reports, scheduler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory-limit", help="default: 24MiB on the CPU, and none on a GPU")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    limit = args.memory_limit or ("24MiB" if args.device == "cpu" else None)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("autoaccum").setLevel(logging.INFO)
    torch.manual_seed(0)
    images = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 4 - 1
    train(Flow().to(args.device), images, limit)


if __name__ == "__main__":
    main()
