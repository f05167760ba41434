"""LightningModules that know nothing of autoaccum, and runs of them to compare."""

from collections import defaultdict

import lightning
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F

from autoaccum.integrations.lightning import AutoAccumCallback
from tests.support import current_device, relative_error, weights


def tagged(samples=30, seed=0):
    """Sequences of which the first have far more labels than the last."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(samples, 6, 4, dtype=torch.float64, generator=generator)
    y = torch.randint(3, (samples, 6), generator=generator)
    y[torch.arange(6) > (torch.arange(samples) * 5 % 12 // 2)[:, None]] = -100
    return x, y


def loader(data, size=12):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), size)


class Tagger(lightning.LightningModule):
    def __init__(self, hidden=16):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 3)).double()

    def forward(self, x):
        return self.net(x.to(self.net[0].weight.dtype))

    def entropy(self, batch):
        logits = self(batch[0])
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten()), logits

    def training_step(self, batch, batch_idx):
        loss, _ = self.entropy(batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Busy(Tagger):
    """Logs, measures and collects in the ways that real modules do."""

    def __init__(self, hidden=16):
        super().__init__(hidden)
        task = {"task": "multiclass", "num_classes": 3}
        self.meters = nn.ModuleDict()
        for stage in "fit", "val":
            self.meters[stage] = nn.ModuleDict(
                {
                    "accuracy": torchmetrics.Accuracy(**task, ignore_index=-100),
                    "f1": torchmetrics.F1Score(**task, average="macro"),
                    "area": torchmetrics.AUROC(**task),
                    "mean": torchmetrics.MeanMetric(),
                    "running": torchmetrics.SumMetric(),
                    "several": torchmetrics.MetricCollection(
                        [kind(**task, average="macro") for kind in _SEVERAL], f"{stage} "
                    ),
                }
            )
        self.losses, self.labels = [], defaultdict(list)

    def step(self, stage, batch):
        (loss, logits), y, meters = self.entropy(batch), batch[1], self.meters[stage]
        first, both = logits[:, 0], {"on_step": True, "on_epoch": True, "sync_dist": True}
        meters["accuracy"](logits.flatten(0, 1), y.flatten())
        meters["area"].update(first.softmax(1), y[:, 0])
        meters["several"].update(first, y[:, 0])
        meters["mean"](loss)
        meters["running"].update((y >= 0).sum())
        self.log(f"{stage} loss", loss, batch_size=len(y), **both)
        self.log(f"{stage} item", loss.item(), batch_size=12, **both)
        self.log(f"{stage} accuracy", meters["accuracy"], **both)
        self.log(f"{stage} f1", meters["f1"](first, y[:, 0]), on_step=True, on_epoch=False)
        self.log(f"{stage} running", meters["running"].compute(), on_step=True, on_epoch=False)
        self.log_dict({f"{stage} size": first.square().mean(), f"{stage} rate": 0.25}, **both)
        self.log(f"{stage} tokens", (y >= 0).sum().float(), reduce_fx="sum", **both)
        self.log(f"{stage} largest", logits.max(), reduce_fx=torch.max, **both)
        counted = y >= 0
        self.log(f"{stage} token", logits[counted].mean(), batch_size=counted.sum(), **both)
        self.log_dict({f"{stage} {name}": meters[name] for name in ("area", "mean")}, on_step=False)
        self.log_dict(meters["several"], on_step=False, on_epoch=True)
        self.losses.append(loss.detach())
        self.labels[stage].extend(y[:, 0].tolist())
        return {"loss": loss, "first": first, "tokens": counted.sum(), "n": len(y), "stage": stage}

    def log_dict(self, values, **options):
        super().log_dict(values, **{"on_epoch": True} | options)

    def training_step(self, batch, batch_idx):
        return self.step("fit", batch)

    def validation_step(self, batch, batch_idx):
        return self.step("val", batch)


_SEVERAL = torchmetrics.Precision, torchmetrics.Recall


class Coupled(Busy):
    def entropy(self, batch):
        logits = self(batch[0])
        similar = logits[:, 0] @ logits[:, 1].T
        return F.cross_entropy(similar, torch.arange(len(logits), device=self.device)), logits


class Witness(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.seen.append((outputs, {k: float(v) for k, v in trainer.callback_metrics.items()}))

    on_validation_batch_end = on_train_batch_end

    def on_train_end(self, trainer, module):
        self.on_train_batch_end(trainer, module, None)


def fit(module, options=None, loaders=None, callbacks=(), **settings):
    """The change in the weights, and each batch's outputs and log. `options` add the callback."""
    witness, before = Witness(), weights(module)
    added = [] if options is None else [AutoAccumCallback(**options)]
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    settings = {"max_epochs": 1, "accelerator": current_device().type, "devices": 1} | settings
    trainer = lightning.Trainer(
        callbacks=[witness, *callbacks, *added], **dict.fromkeys(quiet, False), **settings
    )
    trainer.fit(module, *loaders or [loader(tagged())])
    return weights(module).cpu() - before, witness.seen


def assert_same(got, expected, tolerance=1e-9):
    assert relative_error(got[0], expected[0]) <= tolerance
    assert len(got[1]) == len(expected[1])
    for own, plain in zip(got[1], expected[1], strict=True):
        own, plain = ([plain_values(part) for part in seen] for seen in (own, plain))
        torch.testing.assert_close(own, plain, rtol=max(tolerance, 1e-6), atol=max(tolerance, 1e-7))


def plain_values(values):
    if not isinstance(values, dict):
        return values
    return {name: len(value) if isinstance(value, str) else value for name, value in values.items()}
