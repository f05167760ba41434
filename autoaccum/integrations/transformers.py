"""The Transformers Trainer, with an Accumulator for its forward and backward passes.

The base class's `training_step` and `prediction_step` run as they are, once per batch. While
they do, `self.compute_loss` is a stand-in that runs the real one in micro-batches.
`transformers_effects.py` makes what the real one logs count once for each step, and
`transformers_inference.py` splits what runs outside it, such as `generate`.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoaccum._torch import (
    eval_mode,
    outside_our_modes,
    uncompiled,
    with_gradients,
    wrapped_forward,
)
from autoaccum.batch.containers import moved, on_host
from autoaccum.integrations.common import replaced, unique
from autoaccum.integrations.transformers_batches import (
    by_generation,
    in_one_row,
    in_own_layout,
    paired,
    stacked,
    stacks_pairs,
    with_known_masks,
    with_sample_rows,
)
from autoaccum.integrations.transformers_effects import (
    Call,
    Received,
    SideEffects,
    users_attributes,
)
from autoaccum.integrations.transformers_inference import (
    Inference,
    ModelStandIn,
    TrainersAccumulator,
    in_the_trainers_terms,
    without_cache,
)
from autoaccum.types import SplitWarning, TwoStage

__all__ = ["AutoAccumTrainer"]

_SET_ELSEWHERE = {
    "compute_loss": "Override the `compute_loss` method, or pass `compute_loss_func=`",
    "criterion": "Pass `compute_loss_func=`",
    "optimizers": "The Trainer's optimizer is used",
    "precision": "Set `bf16` or `fp16` in the TrainingArguments",
    "scaler": "Set `fp16` in the TrainingArguments",
}
_NOT_SPLIT = (
    "This trainer's `training_step` is not split, since it does not take its loss from one call of "
    "`self.compute_loss(model, inputs)`. Move its forward pass and its loss there."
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
        for name, cure in _SET_ELSEWHERE.items():
            if name in self._options and not isinstance(self._options[name], TwoStage):
                raise ValueError(f"`accumulator_kwargs` cannot set `{name}`. {cure}.")
        self._split_losses: dict[str, _SplitLoss] = {}
        self._step_batches: tuple[Any, ...] = ()
        self._counted: tuple[Any, ...] = (None,)
        self._inference = Inference(self, self._options)
        super().__init__(*args, **kwargs)
        self._inference.forget()  # DPO may have finished with its reference model.
        if problem := next(_unsupported(self), None):
            raise ValueError(f"AutoAccumTrainer cannot be used with {problem}")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:  # The next run may have another model or optimizer.
            self._split_losses, self._step_batches = {}, ()
            self._inference.forget()

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        scaler, losses = self.accelerator.scaler, list[Tensor]()
        is_last, is_only = self.accelerator.sync_gradients, not self._step_batches
        if hasattr(model, "set_requires_gradient_sync"):  # FSDP2's.
            # The Trainer turns it off until the last batch, but no gradient comes before that.
            model.set_requires_gradient_sync(True)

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
            # The step's own `backward` ends at this leaf, whose gradient shows any scaling.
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
        method = getattr(step, "__func__", None)
        is_stock = method is transformers.Trainer.prediction_step
        keeps_outputs = not (prediction_loss_only and is_stock)
        # Where the Trainer only collects the outputs, they need not fit on the device together.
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
            loss, outputs = split.evaluate(batch, keywords, self._counts_itself(keywords))
            loss = loss.to(self.args.device)
            if not split.adds_up_ranks:
                loss = loss * self._share_of_ranks(batch, items)
            return (loss, {} if outputs is None else placed(outputs)) if returns else loss

        given: Any = model
        if isinstance(inputs, Mapping) and all(inputs.get(n) is None for n in self.label_names):
            given = ModelStandIn(model, lambda *call: placed(self._inference.outputs(*call)))
        smoother = self.label_smoother
        is_seq2seq = method is transformers.Seq2SeqTrainer.prediction_step
        if is_seq2seq and self.args.predict_with_generate and not prediction_loss_only:
            # It calls the model only for a loss, which is smoothed in each micro-batch instead.
            given, smoother = ModelStandIn(model, partial(self._inference.loss, smoother)), None
        with (
            replaced(self, label_smoother=smoother),
            self._standing_in(model, compute_loss, lambda _: True),
        ):
            return step(given, inputs, prediction_loss_only, *args, **kwargs)

    def compute_ref_log_probs(self, model: nn.Module, inputs: Any) -> Any:
        """DPO and KTO call it for `precompute_ref_log_probs`."""
        return super().compute_ref_log_probs(self._inference.scorer(model), inputs)

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """GRPO calls it in its loss, and also to score what it has just generated."""
        scorer = self._inference.scorer(model)
        return super()._get_per_token_logps_and_entropies(scorer, *args, **kwargs)

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        # In a tuple, since `SideEffects` would take a bare number for a counter of the loss's.
        self._counted = (super()._get_num_items_in_batch(*args, **kwargs),)
        return self._counted[0]

    def _users_attributes(self) -> set[str]:
        """Those that a step watches as state. `SideEffects` takes care of the libraries' own."""
        return users_attributes(self) | {"compute_loss_func"}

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
            given = given.module if isinstance(given, ModelStandIn) else given
            with replaced(self, compute_loss=real), self._inference.paused():
                if given is model and applies(keywords):
                    return split(inputs, keywords)
                return real(given, inputs, **keywords)

        with (
            replaced(self, compute_loss=stand_in),
            self._inference.generating(self.model),
            in_the_trainers_terms(),
        ):
            yield

    def _split(self, use: str, model: nn.Module, **options: Any) -> "_SplitLoss":
        """Made on first use, since only then are the model and the optimizer wrapped."""
        if use not in self._split_losses or self._split_losses[use].model is not model:
            options |= self._options
            if use != "training":
                options.pop("compute_loss", None)
            self._split_losses[use] = _SplitLoss(self, model, use, options)
        return self._split_losses[use]

    def _factor_of(self, loss: Tensor) -> float:
        """What `training_step` multiplied a loss by. It may only divide by its batches."""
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


def _unsupported(trainer: Any) -> Iterator[str]:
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
    if backend == "FSDP" and not trainer.accelerator.is_fsdp2:
        yield 'FSDP1, which cannot be retried safely. Pass `fsdp_config={"version": 2}`.'
    if backend not in ("NO", "FSDP") and not backend.startswith("MULTI_"):
        yield f"{'DeepSpeed' if backend == 'DEEPSPEED' else backend}. Use one device, DDP or FSDP2."
    if getattr(trainer.accelerator, "parallelism_config", None) is not None:
        yield "`parallelism_config`. Use one device, DDP or `fsdp=True`."
    losses = getattr(trainer, "loss", None)  # sentence-transformers has one, or one per data set.
    for loss in losses.values() if isinstance(losses, Mapping) else [losses]:
        for part in loss.modules() if isinstance(loss, nn.Module) else ():
            if args.world_size > 1 and getattr(part, "gather_across_devices", False):
                yield (
                    "`gather_across_devices`, which would hang ranks whose splits differ. Leave it "
                    "out and pad all batches to one length: the loss then sees all ranks' samples."
                )


class _PairsAccumulator(TrainersAccumulator):
    _HAS_PAIRS = True


class _SplitLoss:
    """Runs the trainer's `compute_loss` through an Accumulator, as if on one batch and one rank.

    Its `use` is "training", "evaluation", or "outputs" for an evaluation that keeps them.
    """

    def __init__(
        self, trainer: Any, model: nn.Module, use: str, options: Mapping[str, Any]
    ) -> None:
        self.model, self._trainer, self._use = model, trainer, use
        self._in_stages = "compute_loss" in options  # A `TwoStage`, in place of the trainer's loss.
        self._cuts_as_given = self._in_stages or bool(options.get("split_batch"))
        self._has_pairs = stacks_pairs(trainer) and not self._cuts_as_given
        kind = _PairsAccumulator if self._has_pairs else TrainersAccumulator
        self._accumulator = kind(model, **{"compute_loss": self._recorded, **options})
        self._effects = SideEffects(trainer, self._accumulator.strategy)
        self._accumulator.roots |= {"trainer": trainer, "the trainer": self._effects.signals}
        # It does in training, and in an evaluation only under FSDP2.
        self.adds_up_ranks = self._accumulator.strategy.size > 1
        self._keywords: dict[str, Any] = {}  # For the trainer's `compute_loss`.
        self._counts_itself = self._is_padding_free = False

    def train(self, batches: list[Any], keywords: dict[str, Any], counts_itself: bool) -> Tensor:
        self._keywords, self._counts_itself = keywords, counts_itself
        reports = []
        for group in by_generation(self._trainer, batches):
            with self._as_one_batch(len(group), len(batches)):
                reports.append(self._accumulator.backward_all(self._for_cutting(group)))
        loss = torch.stack([report.loss for report in reports]).sum()
        if not self._in_stages:
            calls = unique(call for report in reports for call in report.outputs[0])
            is_whole = reports[0].whole_loss and calls[0].samples == reports[0].samples
            again = partial(self._on_one_sample, *self._for_cutting(batches[:1]))
            with self._as_one_batch(len(batches), len(batches)):
                self._effects.commit(calls, loss, is_whole, again)
        return loss

    def evaluate(self, batch: Any, keywords: dict[str, Any], counts_itself: bool) -> Any:
        """The loss of this rank's batch, and its outputs on the host."""
        self._keywords, self._counts_itself = keywords, counts_itself
        (batch,), got = self._for_cutting([batch]), list[Any]()
        tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
        has_one_row = isinstance(tokens, Tensor) and tokens.ndim == 2 and len(tokens) == 1
        self._is_padding_free = has_one_row and self._accumulator.reader.read(batch).samples > 1
        with replaced(self._trainer.args, average_tokens_across_devices=False), self._without_ddp():
            report = self._accumulator.evaluate([batch], lambda *outputs: got.extend(outputs))
            calls, outputs = unique(got[0]), got[1]
            self._effects.commit(calls, report.loss, False, partial(self._on_one_sample, batch))
        if self._is_padding_free:
            outputs = in_one_row([call.outputs for call in calls])
        return report.loss, stacked(outputs) if self._has_pairs else outputs

    @contextlib.contextmanager
    def _as_one_batch(self, batches: int, in_step: int) -> Iterator[None]:
        """Makes the loss take so many of the step's batches for one batch on one rank. The
        Accumulator weights them, so the loss must not divide by their number or by the ranks."""
        trainer = self._trainer
        settings = {"gradient_accumulation_steps": 1, "average_tokens_across_devices": False}
        if steps := getattr(trainer.args, "steps_per_generation", None):
            settings["steps_per_generation"] = steps / batches  # GRPO counts loader batches.
        with (
            replaced(trainer.args, **settings),
            replaced(trainer, current_gradient_accumulation_steps=in_step / batches),
        ):
            yield

    def _for_cutting(self, batches: list[Any]) -> list[Any]:
        if self._cuts_as_given:
            return batches
        return with_known_masks([with_sample_rows(batch, self._has_pairs) for batch in batches])

    def _recorded(self, model: nn.Module, batch: Any) -> Any:
        with outside_our_modes():
            call = Call(self._accumulator.reader.read(batch).samples)
        loss, outputs = self._loss(batch, call)
        if self._is_padding_free:  # Its outputs have one row, and not one for each sample.
            call.outputs, outputs = on_host(outputs), None
        return loss, ([call] * call.samples, outputs)

    def _loss(self, batch: Any, call: Call, received: Received | None = None) -> Any:
        trainer, keywords = self._trainer, dict(self._keywords)
        with outside_our_modes():  # It reads values, which would look like a part of the loss.
            inputs = in_own_layout(batch)
        if keywords.get("num_items_in_batch") is not None:
            keywords["num_items_in_batch"] = self._count(inputs, call.samples)
        with self._effects.deferred(call, received) as accelerator:
            if self.adds_up_ranks:
                accelerator.num_processes = 1
            result = trainer.compute_loss(self.model, inputs, **keywords)
        has_outputs = isinstance(result, tuple) and len(result) == 2
        loss = result[0] if has_outputs or keywords.get("return_outputs") else result
        if call.changes and isinstance(loss, Tensor):
            with outside_our_modes():
                call.loss = loss.detach()
        if not keywords.get("return_outputs"):
            return loss, None
        outputs = without_cache(result[1]) if self._use == "outputs" else None
        return loss, paired(outputs, 2 * call.samples) if self._has_pairs else outputs

    def _count(self, inputs: Any, samples: int) -> Any:
        """A micro-batch's own `num_items_in_batch`, which the Accumulator adds up."""
        trainer, device = self._trainer, self._trainer.args.device
        with outside_our_modes():
            if self._counts_itself:
                with self._effects.deferred(Call(), {}):
                    count = trainer.get_batch_samples(iter([inputs]), 1, device)[1]
            else:
                count = trainer._get_num_items_in_batch([inputs], device)
            if not isinstance(count, Tensor):
                return count
            by_sample = nn.functional.pad(count.reshape(1), (0, samples - 1))
        # The record shows only this sum. The Trainer ends its count with a division by 1, which
        # looks like one by `len(batch)` where only one sample fits.
        return by_sample.sum()

    def _on_one_sample(self, data: Any, call: Call, received: Received) -> Any:
        model, batch = self._trainer.model, self._accumulator.reader.read(data)
        device, mode = self._accumulator.budget.memory.device, model.training
        rows = slice(0, batch.samples if batch.refusal else 1)
        with (
            self._accumulator.rolled_back(),
            with_gradients(),
            torch.no_grad(),
            uncompiled(),
            eval_mode(model),
            self._without_ddp(),
        ):
            # TRL picks its log by `model.training`. BatchNorm layers stay in eval mode.
            model.training = mode
            return self._loss(batch.on_device(rows, device, duplicate=True), call, received)[0]

    def _without_ddp(self) -> contextlib.AbstractContextManager[None]:
        """Bypasses DDP, whose forward pass communicates, in case the loss holds the wrapper."""
        wrapper = self._trainer.model_wrapped
        wrappers = [wrapper] if isinstance(wrapper, DistributedDataParallel) else []
        return wrapped_forward(wrappers, lambda ddp, _, *args, **kw: ddp.module(*args, **kw))
