"""Segments discs in noise, with a Dice loss over the whole batch and a batch that does not fit.

Plain accumulation would give BatchNorm and Dice only one micro-batch at a time.

    python examples/segmentation.py --memory-limit 48MiB
"""

import argparse

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from autoaccum import History, Trainer


def discs(count: int, side: int = 48) -> TensorDataset:
    pixels = torch.cartesian_prod(torch.arange(side), torch.arange(side)).view(side, side, 2)
    centres, radii = side * torch.rand(count, 1, 1, 2), 3 + side / 4 * torch.rand(count, 1, 1)
    masks = ((pixels - centres).norm(dim=-1) < radii).float()[:, None]
    return TensorDataset(masks + torch.randn_like(masks), masks)


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.down = block(1, width)
        self.middle = nn.Sequential(nn.MaxPool2d(2), block(width, width), nn.Upsample(None, 2))
        self.up = nn.Sequential(block(2 * width, width), nn.Conv2d(width, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        features = self.down(images)
        return self.up(torch.cat([features, self.middle(features)], 1))


def dice_loss(logits: Tensor, masks: Tensor) -> Tensor:
    shares = logits.sigmoid()
    return 1 - 2 * (shares * masks).sum() / (shares.sum() + masks.sum())


def train(
    model: nn.Module, data: TensorDataset, memory_limit: int | str | None, device: str = "cpu"
) -> History:
    return Trainer(
        model,
        DataLoader(data, batch_size=128),
        optimizers=torch.optim.Adam(model.parameters(), lr=0.03),
        criterion=dice_loss,
        max_duration="4ep",
        memory_limit=memory_limit,
        device=device,
    ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory-limit", help="default: 48MiB on the CPU, and none on a GPU")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    limit = args.memory_limit or ("48MiB" if args.device == "cpu" else None)
    torch.manual_seed(0)
    train(UNet(), discs(1024), limit, args.device)


if __name__ == "__main__":
    main()
