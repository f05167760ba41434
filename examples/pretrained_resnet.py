"""Fine-tunes a pretrained ResNet-18 on handwritten digits, with a batch that does not fit.

BatchNorm gets the statistics of the whole batch, so the run is that of a larger card.

    pip install timm
    python examples/pretrained_resnet.py --memory-limit 300MiB
"""

import argparse

import timm
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from autoaccum import History, Trainer


def digits(side: int) -> TensorDataset:
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = nn.functional.interpolate(images.view(-1, 1, 8, 8).float() / 8 - 1, side)
    return TensorDataset(images.expand(-1, 3, -1, -1), labels)


def train(
    model: nn.Module, data: TensorDataset, memory_limit: int | str, device: str = "cpu"
) -> History:
    train_set, test_set = random_split(data, [0.8, 0.2])
    return Trainer(
        model,
        DataLoader(train_set, batch_size=128, shuffle=True),
        eval_dataloader=DataLoader(test_set, batch_size=128),
        optimizers=torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
        metrics={"accuracy": lambda logits, labels: (logits.argmax(1) == labels).float().mean()},
        max_duration="2ep",
        memory_limit=memory_limit,
        device=device,
    ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory-limit", default="300MiB")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    train(model, digits(64), args.memory_limit, args.device)


if __name__ == "__main__":
    main()
