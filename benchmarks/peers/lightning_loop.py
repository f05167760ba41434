"""A job in Lightning's Trainer, with logging, checkpoints and the progress bar off."""

import logging
import warnings

import lightning
from torch import Tensor
from torch.optim import Optimizer

from benchmarks.models import Batch, compute_loss
from benchmarks.peers.job import Job


class _Module(lightning.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model, self._optimizer = job.model, job.optimizer

    def training_step(self, batch: Batch) -> Tensor:
        return compute_loss(self.model, batch)

    def configure_optimizers(self) -> Optimizer:
        return self._optimizer


def with_lightning(job: Job) -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # Advice on workers, in every round.
        lightning.Trainer(
            accelerator=job.device.type,
            devices=1,
            max_epochs=1,
            accumulate_grad_batches=job.parts,
            barebones=True,
        ).fit(_Module(job), job.loader(job.micro_batch_size))
