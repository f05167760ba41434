"""The Transformers Trainer, with an Accumulator for its forward and backward passes.

The other trainer's `training_step` and `prediction_step` run as they are, once per batch. While
they do, `self.compute_loss` is a stand-in that runs the real one in micro-batches.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from autoaccum.batch.containers import moved
from autoaccum.errors import SplitWarning
from autoaccum.integrations import settings
from autoaccum.integrations.attributes import replaced
from autoaccum.integrations.split_loss import SplitLoss

__all__ = ["AutoAccumTrainer"]

_NOT_SPLIT = (
    "This trainer's `training_step` is not split, since it does not take its loss from one call of "
    "`self.compute_loss(model, inputs)`. Move its forward pass and its loss there."
)
_NEEDS_NO_GRAD = (
    "Evaluation is not split, since `compute_loss` fails where gradients are enabled, and the "
    "weights of micro-batches are read from its graph. Detach the tensors that it exports."
)
_CANNOT_RUN = (
    "AutoAccumTrainer cannot be used with a `training_step` that {}. Compute the whole loss in one "
    "call of `compute_loss`, and pass it to `self.accelerator.backward` as it is."
)


class AutoAccumTrainer(transformers.Trainer):
    """A `transformers.Trainer` whose steps split themselves to fit in memory.

    Args:
        accumulator_kwargs: The Accumulator's keywords, such as `memory_limit` or `grad_accum`.
            All other arguments are the Trainer's.
    """

    def __init__(
        self, *args: Any, accumulator_kwargs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._options = dict(accumulator_kwargs or {})
        settings.check_options(self._options)
        self._split_losses: dict[str, SplitLoss] = {}
        self._step_batches: tuple[Any, ...] = ()
        self._counted: tuple[Any, ...] = (None,)
        super().__init__(*args, **kwargs)
        if problem := next(settings.unsafe_settings(self), None):
            raise ValueError(f"AutoAccumTrainer cannot be used with {problem}")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:  # The next run may have another model or optimizer.
            self._split_losses, self._step_batches = {}, ()

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        scaler, losses = self.accelerator.scaler, list[Tensor]()
        is_last, is_only = self.accelerator.sync_gradients, not self._step_batches

        def compute_loss(batch: Any, keywords: dict[str, Any]) -> Any:
            if losses and not (is_last and is_only):
                raise ValueError(_CANNOT_RUN.format("takes two losses of each of several batches"))
            # The batches of `gradient_accumulation_steps` run together, to be weighted as one.
            self._step_batches += (batch,)
            loss = torch.zeros((), device=self.args.device)
            if is_last:
                batches, self._step_batches = list(self._step_batches), ()
                split = self._split("training", model, scaler=scaler, optimizers=self.optimizer)
                loss = loss + split.train(batches, keywords, self._counts_itself(keywords)).to(loss)
            # The step's own backward pass only reaches this leaf, and shows how it was scaled.
            losses.append(loss.requires_grad_())
            return loss.clone()

        def applies(keywords: dict[str, Any]) -> bool:
            return torch.is_grad_enabled() and not keywords.get("return_outputs")

        # TRL's offloading expects one backward pass for each forward pass.
        with (
            replaced(self, maybe_activation_offload_context=contextlib.nullcontext()),
            self._standing_in(model, compute_loss, applies),
        ):
            result = super().training_step(model, inputs, num_items_in_batch)
        if not losses:
            warnings.warn(_NOT_SPLIT, SplitWarning, stacklevel=2)
        for loss in losses if is_last else ():
            result = result + loss.detach() * (1 - self._factor_of(loss))
        return result

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        step = super().prediction_step
        is_stock = getattr(step, "__func__", None) is transformers.Trainer.prediction_step
        keeps_outputs = not (prediction_loss_only and is_stock)
        # The Trainer only collects them, so they need not fit on the device together.
        stay_on_host = is_stock and not (
            self.args.world_size > 1
            or self.args.batch_eval_metrics
            or self.preprocess_logits_for_metrics
        )

        def placed(outputs: Any) -> Any:
            return outputs if stay_on_host else moved(outputs, self.args.device)

        def compute_loss(batch: Any, keywords: dict[str, Any]) -> Any:
            items, returns = keywords.get("num_items_in_batch"), keywords.get("return_outputs")
            split = self._split("outputs" if returns and keeps_outputs else "evaluation", model)
            try:
                loss, outputs = split.evaluate(batch, keywords, self._counts_itself(keywords))
            except RuntimeError as error:
                if "requires grad" not in str(error):
                    raise
                warnings.warn(_NEEDS_NO_GRAD, stacklevel=2)
                return self.compute_loss(model, batch, **keywords)
            loss = loss.to(self.args.device) * self._share_of_ranks(batch, items)
            return (loss, {} if outputs is None else placed(outputs)) if returns else loss

        given: Any = model
        if isinstance(inputs, Mapping) and all(inputs.get(n) is None for n in self.label_names):
            given = _Predictor(model, lambda b: placed(self._split("outputs", model).predict(b)))
        with self._standing_in(model, compute_loss, lambda _: True):
            return step(given, inputs, prediction_loss_only, *args, **kwargs)

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._counted = (super()._get_num_items_in_batch(*args, **kwargs),)  # No counter to merge.
        return self._counted[0]

    def _counts_itself(self, keywords: dict[str, Any]) -> bool:
        """Whether a subclass has made `num_items_in_batch` in its own `get_batch_samples`."""
        return keywords.get("num_items_in_batch") is not self._counted[0]

    @contextlib.contextmanager
    def _standing_in(
        self, model: nn.Module, split: Callable[..., Any], applies: Callable[..., bool]
    ) -> Iterator[None]:
        real = self.compute_loss

        def stand_in(given: Any, inputs: Any, *args: Any, **keywords: Any) -> Any:
            keywords.update(zip(("return_outputs", "num_items_in_batch"), args, strict=False))
            given = given.module if isinstance(given, _Predictor) else given
            with replaced(self, compute_loss=real):
                if given is model and applies(keywords):
                    return split(inputs, keywords)
                return real(given, inputs, **keywords)

        with replaced(self, compute_loss=stand_in):
            yield

    def _split(self, use: str, model: nn.Module, **options: Any) -> SplitLoss:
        """Made on first use, since only then are the model and the optimizer wrapped."""
        if use not in self._split_losses or self._split_losses[use].model is not model:
            options |= self._options
            if use != "training":
                options.pop("compute_loss", None)
            self._split_losses[use] = SplitLoss(self, model, use, options)
        return self._split_losses[use]

    def _factor_of(self, loss: Tensor) -> float:
        """What the step has multiplied a loss by. Only a division among its batches is harmless."""
        scaler, batches = self.accelerator.scaler, self.args.gradient_accumulation_steps
        scale = scaler.get_scale() if scaler else 1
        factor = 0.0 if loss.grad is None else loss.grad.item() / scale
        for count in (1, batches, getattr(self, "current_gradient_accumulation_steps", 1)):
            if math.isclose(factor * count, 1, rel_tol=1e-5):
                return 1 / count
        raise ValueError(_CANNOT_RUN.format(f"scales the loss by {factor:.3g}"))

    def _share_of_ranks(self, batch: Any, items: Any) -> Any:
        """The Trainer weights each rank's evaluation loss by its share of the tokens."""
        args = self.args
        if items is None or args.world_size == 1 or not args.average_tokens_across_devices:
            return 1
        with replaced(args, average_tokens_across_devices=False):
            return self._get_num_items_in_batch([batch], args.device) * args.world_size / items


class _Predictor:
    """Stands in for the model where there are no labels, and so no loss to stand in for."""

    def __init__(self, module: nn.Module, predict: Callable[[Any], Any]) -> None:
        self.module, self._predict = module, predict

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        return self.module(*args, **inputs) if args else self._predict(inputs)
