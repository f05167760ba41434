"""The settings that the adapter refuses, and those that it changes while a loss runs."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from autoaccum.passes.two_stage import TwoStage

_SET_ELSEWHERE = {
    "compute_loss": "Override the `compute_loss` method, or pass `compute_loss_func=`",
    "criterion": "Pass `compute_loss_func=`",
    "optimizers": "The Trainer's optimizer is used",
    "precision": "Set `bf16` or `fp16` in the TrainingArguments",
    "scaler": "Set `fp16` in the TrainingArguments",
}


def check_options(options: Mapping[str, Any]) -> None:
    for name, cure in _SET_ELSEWHERE.items():
        if name in options and not isinstance(options[name], TwoStage):
            raise ValueError(f"`accumulator_kwargs` cannot set `{name}`. {cure}.")


def unsafe_settings(trainer: Any) -> Iterator[str]:
    args, backend = trainer.args, trainer.accelerator.distributed_type.value
    optimizer = getattr(args.optim, "value", args.optim)
    if args.auto_find_batch_size:
        yield "`auto_find_batch_size`, which changes the batch size. Leave it out."
    if "lomo" in optimizer or "layerwise" in optimizer:
        yield (
            f"optim={optimizer!r}, which updates weights during backward, where a retry "
            "could not undo it. Choose another optimizer."
        )
    if args.n_gpu > 1:
        yield (
            "several GPUs in one process (DataParallel). Start it with `torchrun`, or choose "
            "one GPU with CUDA_VISIBLE_DEVICES."
        )
    if backend != "NO" and not backend.startswith("MULTI_"):
        yield f"{backend}. Use one device or DDP, or autoaccum's own Trainer for FSDP2."
    if getattr(trainer.accelerator, "parallelism_config", None) is not None:
        yield "`parallelism_config`. Use one device or DDP."
    losses = getattr(trainer, "loss", None)  # sentence-transformers has one, or one per data set.
    for loss in losses.values() if isinstance(losses, Mapping) else [losses]:
        for part in loss.modules() if isinstance(loss, nn.Module) else ():
            if args.world_size > 1 and getattr(part, "gather_across_devices", False):
                yield (
                    "`gather_across_devices`, which would hang ranks whose splits differ. Leave it "
                    "out and pad all batches to one length: the loss then sees all ranks' samples."
                )


def as_one_batch(args: Any, batches: int) -> dict[str, Any]:
    """The arguments that a loss would see if a step's batches had come as one, to one process."""
    values: dict[str, Any] = {
        "gradient_accumulation_steps": 1,
        "average_tokens_across_devices": False,
    }
    if steps := getattr(args, "steps_per_generation", None):  # GRPO's, in loader batches.
        values["steps_per_generation"] = steps / batches
    return values
