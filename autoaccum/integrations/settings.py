"""What the adapter knows about particular trainers and their settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from autoaccum.batch.containers import map_tensors, tensors_in
from autoaccum.passes.two_stage import TwoStage

_SET_ELSEWHERE = {
    "compute_loss": "Override the `compute_loss` method, or pass `compute_loss_func=`",
    "criterion": "Pass `compute_loss_func=`",
    "optimizers": "The Trainer's optimizer is used",
    "precision": "Set `bf16` or `fp16` in the TrainingArguments",
    "scaler": "Set `fp16` in the TrainingArguments",
}
_PAIRED = "paired "  # Keeps the core from reading these fields as rows of padded text.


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
                    "out, and pad all batches to one length: the loss then sees every rank's samples."
                )


def as_one_batch(args: Any, batches: int) -> dict[str, Any]:
    """The arguments that a loss would see if a step's batches had come as one."""
    values: dict[str, Any] = {"gradient_accumulation_steps": 1}
    if steps := getattr(args, "steps_per_generation", None):  # GRPO's, in loader batches.
        values["steps_per_generation"] = steps / batches
    return values


def stacks_pairs(trainer: Any) -> bool:
    """Whether a batch holds all chosen answers, and then all rejected ones."""
    return any(
        kind.__module__.startswith("trl.") and kind.__name__ in ("DPOTrainer", "RewardTrainer")
        for kind in type(trainer).__mro__
    )


def by_pairs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch with a row per pair, so that no cut parts one."""
    rows = len(batch["input_ids"])
    return {
        _PAIRED + name if is_stacked else name: paired(value, rows) if is_stacked else value
        for name, value in batch.items()
        for is_stacked in [any(tensor.shape[:1] == (rows,) for tensor in tensors_in(value))]
    }


def by_rows(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name.removeprefix(_PAIRED): stacked(value) if name.startswith(_PAIRED) else value
        for name, value in batch.items()
    }


def paired(value: Any, rows: int) -> Any:
    def pair(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (2, -1)).movedim(0, 1) if tensor.shape[:1] == (rows,) else tensor

    return map_tensors(pair, value)


def stacked(value: Any) -> Any:
    return map_tensors(lambda t: t.movedim(1, 0).flatten(0, 1) if t.ndim > 1 else t, value)
