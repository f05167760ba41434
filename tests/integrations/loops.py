"""Recipes for other loops. Each trains with SGD and gives the losses that it logged."""

import torch
from torch.utils.data import DataLoader

from autoaccum import Accumulator
from tests.integrations.support import RATE, own_loss

SETTINGS = {
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
}


def lightning_module(model, clip=None, **options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.model, self.losses = model, []

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

        def on_fit_start(self):
            self.accumulator = Accumulator(
                self.trainer.strategy.model,
                lambda _, batch: own_loss(self.model, batch),
                scaler=getattr(self.trainer.precision_plugin, "scaler", None),
                optimizers=self.trainer.optimizers,
                **options,
            )

        def training_step(self, batch):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            report = self.accumulator.backward(batch)
            optimizer.step()
            self.log("loss", report.loss)

        def on_before_optimizer_step(self, optimizer):
            if clip:
                torch.nn.utils.clip_grad_norm_(self.parameters(), clip)

        def on_train_batch_end(self, *_):
            self.losses.append(self.trainer.callback_metrics["loss"].item())

    return Module()


def lightning_trainer(**settings):
    import lightning

    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )


def with_lightning(model, samples, batch_size, clip=None, settings=None, **options):
    module = lightning_module(model, clip, **options)
    lightning_trainer(**settings or {}).fit(module, DataLoader(samples, batch_size))
    return module.losses


def with_accelerate(accelerator, model, samples, batch_size, clip=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    model, optimizer, loader = accelerator.prepare(
        model, optimizer, DataLoader(samples, batch_size)
    )
    accumulator = Accumulator(model, scaler=accelerator.scaler, optimizers=optimizer, **options)
    losses = []
    for batch in loader:
        optimizer.zero_grad()
        losses.append(accumulator.backward(batch).loss.item())
        if clip:
            accelerator.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return losses


def training_arguments(folder, batch_size, **settings):
    import transformers

    return transformers.TrainingArguments(
        folder, per_device_train_batch_size=batch_size, **SETTINGS | settings
    )


def logged_losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
