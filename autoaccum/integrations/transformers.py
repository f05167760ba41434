"""The Transformers Trainer, with an Accumulator for its forward and backward passes."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from autoaccum.accumulator import Accumulator

__all__ = ["AutoAccumTrainer"]

_SET_ELSEWHERE = {
    "compute_loss": "Override the `compute_loss` method, or pass `compute_loss_func=`",
    "criterion": "Pass `compute_loss_func=`",
    "optimizers": "The Trainer's optimizer is used",
    "precision": "Set `bf16` or `fp16` in the TrainingArguments",
    "scaler": "Set `fp16` in the TrainingArguments",
}


class _Accumulator(Accumulator):
    # Not `Loss`, which the Trainer's own evaluation cannot take.
    _HOW_TO_DECLARE = (
        'If it is only a mean over samples, pass `accumulator_kwargs={"reduction": "mean"}`. If '
        'they do not lie along the first dimension, put "split_batch" there.'
    )


class AutoAccumTrainer(transformers.Trainer):
    """A `transformers.Trainer` whose training steps split themselves to fit in memory.

    Args:
        accumulator_kwargs: The Accumulator's keywords, such as `memory_limit` or `grad_accum`.
            All other arguments are the Trainer's.
    """

    def __init__(
        self, *args: Any, accumulator_kwargs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._options = dict(accumulator_kwargs or {})
        for name, cure in _SET_ELSEWHERE.items():
            if name in self._options:
                raise ValueError(f"`accumulator_kwargs` cannot set `{name}`. {cure}.")
        super().__init__(*args, **kwargs)
        if problem := next(self._unsafe_settings(), None):
            raise ValueError(f"AutoAccumTrainer cannot be used with {problem}")
        self._accumulator: Accumulator | None = None
        self._step_batches: list[Any] = []

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:  # The next run may have another model or optimizer.
            self._accumulator, self._step_batches = None, []

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        # The batches of `gradient_accumulation_steps` run together, to be weighted as one.
        self._step_batches.append(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._step_batches = self._step_batches, []
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # Schedule-free optimizers have modes.
            self.optimizer.train()
        if self._accumulator is None:  # Only now are the model and the optimizer wrapped.
            self._accumulator = _Accumulator(
                model,
                self._micro_batch_loss,
                scaler=self.accelerator.scaler,
                optimizers=self.optimizer,
                **self._options,
            )
        # Counting tokens across ranks in each micro-batch would hang ranks whose splits differ.
        across_ranks = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = False
        try:
            return self._accumulator.backward_all(batches).loss.to(self.args.device)
        finally:
            self.args.average_tokens_across_devices = across_ranks

    def _micro_batch_loss(self, model: nn.Module, inputs: Any) -> Any:
        """The Trainer's loss, as if this micro-batch were the whole step."""
        inputs = self._prepare_inputs(dict(inputs))  # A copy, since `compute_loss` pops the labels.
        _, items = self.get_batch_samples(iter([inputs]), 1, self.args.device)
        with self.compute_loss_context_manager():
            return self.compute_loss(model, inputs, num_items_in_batch=items)

    def _unsafe_settings(self) -> Iterator[str]:
        args, backend = self.args, self.accelerator.distributed_type.value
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
        if getattr(self.accelerator, "parallelism_config", None) is not None:
            yield "`parallelism_config`. Use one device or DDP."
