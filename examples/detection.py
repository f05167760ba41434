"""Trains torchvision's FCOS to find bright boxes, on a batch that does not fit.

A batch is a list of images and a list of targets, as torchvision's detectors take it. The model
returns a dict of losses, whose sum is trained and whose values are each reported.

    python examples/detection.py --memory-limit 64MiB
"""

import argparse
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator

from autoaccum import History, Trainer

SIDE = 96


def boxes(count: int) -> list[tuple[Tensor, dict[str, Tensor]]]:
    samples = []
    for _ in range(count):
        image, corner = torch.rand(3, SIDE, SIDE) / 2, torch.randint(SIDE // 2, (2,))
        left, top, right, bottom = box = torch.cat([corner, corner + torch.randint(16, 48, (2,))])
        image[:, top:bottom, left:right] += 0.5
        samples.append((image, {"boxes": box[None].float(), "labels": torch.tensor([0])}))
    return samples


def detector() -> FCOS:
    layers: list[nn.Module] = []
    for channels in (3, 32, 32):
        layers += nn.Conv2d(channels, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()
    backbone: Any = nn.Sequential(*layers)
    backbone.out_channels = 32
    anchors = AnchorGenerator(sizes=((8,),), aspect_ratios=((1.0,),))
    return FCOS(backbone, num_classes=1, min_size=SIDE, max_size=SIDE, anchor_generator=anchors)


def detection_losses(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    images, targets = batch
    return model(images, targets)


def train(
    model: nn.Module, samples: Any, memory_limit: int | str | None, device: str = "cpu"
) -> History:
    return Trainer(
        model,
        DataLoader(
            samples, batch_size=64, collate_fn=lambda pairs: tuple(zip(*pairs, strict=True))
        ),
        optimizers=torch.optim.AdamW(model.parameters(), lr=3e-3),
        compute_loss=detection_losses,
        memory_limit=memory_limit,
        device=device,
    ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory-limit", help="default: 64MiB on the CPU, and none on a GPU")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    limit = args.memory_limit or ("64MiB" if args.device == "cpu" else None)
    torch.manual_seed(0)
    train(detector(), boxes(1280), limit, args.device)


if __name__ == "__main__":
    main()
