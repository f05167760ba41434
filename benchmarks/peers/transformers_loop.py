"""A job in the Transformers Trainer, with logging, checkpoints and the progress bar off."""

import tempfile
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate
from transformers import PrinterCallback, Trainer, TrainingArguments

from benchmarks.peers.job import Job


def with_transformers(
    job: Job, compute_loss_func: Callable[..., Tensor] | None = None, **arguments: Any
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            per_device_train_batch_size=job.micro_batch_size,
            gradient_accumulation_steps=job.parts,
            num_train_epochs=1,
            use_cpu=job.device.type == "cpu",
            # Its defaults clip, decay the rate, shuffle and pin, which the others are not asked to.
            max_grad_norm=0,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            dataloader_pin_memory=False,
            remove_unused_columns=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **arguments,
        )
        if settings.n_gpu > 1:
            raise RuntimeError("Transformers would use every GPU. Set CUDA_VISIBLE_DEVICES=0.")
        trainer = Trainer(
            job.model,
            settings,
            data_collator=default_collate,
            train_dataset=job.samples,
            optimizers=(job.optimizer, None),
            compute_loss_func=compute_loss_func,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
