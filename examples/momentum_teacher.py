"""Learns features of handwritten digits without labels, as BYOL does, on a batch that does not fit.

The teacher follows the student inside the loss, where BYOL's code usually has it. It still moves
once in a step, however the batch is split.

    python examples/momentum_teacher.py --memory-limit 10MiB
"""

import argparse
import copy

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from autoaccum import History, Trainer


def mlp(inputs: int, width: int = 256) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 32)
    )


class BYOL(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.student, self.predictor = mlp(64), mlp(32)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        with torch.no_grad():
            for own, student in zip(
                self.teacher.parameters(), self.student.parameters(), strict=True
            ):
                own.lerp_(student, 0.01)
            target = self.teacher(second)
        return 1 - torch.cosine_similarity(self.predictor(self.student(first)), target).mean()


def two_views(images: Tensor) -> tuple[Tensor, Tensor]:
    return images + 0.3 * torch.randn_like(images), images + 0.3 * torch.randn_like(images)


def train(
    model: BYOL,
    batches: list[tuple[Tensor, Tensor]],
    memory_limit: int | str | None,
    device: str = "cpu",
) -> History:
    return Trainer(
        model,
        batches,
        optimizers=torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9),
        compute_loss=lambda model, views: model(*views),
        memory_limit=memory_limit,
        device=device,
    ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory-limit", help="default: 10MiB on the CPU, and none on a GPU")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    limit = args.memory_limit or ("10MiB" if args.device == "cpu" else None)
    torch.manual_seed(0)
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1
    train(BYOL(), [two_views(images) for _ in range(50)], limit, args.device)


if __name__ == "__main__":
    main()
