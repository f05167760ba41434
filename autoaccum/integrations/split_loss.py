"""Runs a Trainer's `compute_loss` through Accumulators, as if on one batch in one process."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoaccum.accumulator import Accumulator
from autoaccum.batch.containers import on_host
from autoaccum.integrations import layouts, settings
from autoaccum.integrations.attributes import replaced
from autoaccum.integrations.side_effects import Call, Received, SideEffects
from autoaccum.internals.modes import eval_mode, uncompiled, with_gradients, wrapped_forward
from autoaccum.loss.terms import unpack
from autoaccum.rollback.rng import RNGState


class _Accumulator(Accumulator):
    # Not `Loss`, which the Trainer's own evaluation cannot take.
    _HOW_TO_DECLARE = (
        'If it is only a mean over samples, pass `accumulator_kwargs={"reduction": "mean"}`. If '
        'they do not lie along the first dimension, put "split_batch" there.'
    )


class SplitLoss:
    """For one model and one `use`: "training", "evaluation", or evaluation with its "outputs"."""

    def __init__(
        self, trainer: Any, model: nn.Module, use: str, options: Mapping[str, Any]
    ) -> None:
        self.model, self._trainer, self._use = model, trainer, use
        self._effects = SideEffects(trainer)
        self._in_stages = "compute_loss" in options  # A `TwoStage`, in place of the trainer's loss.
        self._cuts_as_given = self._in_stages or bool(options.get("split_batch"))
        self._has_pairs = layouts.stacks_pairs(trainer) and not self._cuts_as_given
        self._accumulator = _Accumulator(model, **{"compute_loss": self._recorded, **options})
        self._keywords: dict[str, Any] = {}  # For the trainer's `compute_loss`.
        self._counts_itself = self._is_one_row = False

    def train(self, batches: list[Any], keywords: dict[str, Any], counts_itself: bool) -> Tensor:
        trainer, batches = self._trainer, [self._for_cutting(batch) for batch in batches]
        self._keywords, self._counts_itself = keywords, counts_itself
        with (
            replaced(trainer.args, **settings.as_one_batch(trainer.args, len(batches))),
            replaced(trainer, current_gradient_accumulation_steps=1),
        ):
            report = self._accumulator.backward_all(batches)
            if not self._in_stages:
                calls = _each_once(report.outputs[0])
                is_whole = report.whole_loss and calls[0].samples == report.samples
                self._effects.commit(calls, is_whole, partial(self._on_one_sample, batches[0]))
        return report.loss

    def evaluate(self, batch: Any, keywords: dict[str, Any], counts_itself: bool) -> Any:
        """The loss of this rank's batch, and its outputs on the host."""
        self._keywords, self._counts_itself = keywords, counts_itself
        batch, got = self._for_cutting(batch), list[Any]()
        self._is_one_row = layouts.is_padding_free(
            batch, self._accumulator.reader.read(batch).samples
        )
        with replaced(self._trainer.args, average_tokens_across_devices=False), self._without_ddp():
            report = self._accumulator.evaluate([batch], lambda *outputs: got.extend(outputs))
            calls, outputs = _each_once(got[0]), got[1]
            self._effects.commit(calls, False, partial(self._on_one_sample, batch))
        if self._is_one_row:
            outputs = layouts.in_one_row([call.outputs for call in calls])
        return report.loss, layouts.stacked(outputs) if self._has_pairs else outputs

    def predict(self, batch: Any) -> Any:
        return self._accumulator.predict(batch, lambda model, part: _without_cache(model(**part)))

    def _for_cutting(self, batch: Any) -> Any:
        return batch if self._cuts_as_given else layouts.for_cutting(batch, self._has_pairs)

    def _recorded(self, model: nn.Module, batch: Any) -> Any:
        call = Call(self._accumulator.reader.read(batch).samples)
        loss, outputs = self._loss(batch, call)
        if self._is_one_row:  # The Accumulator would look for a row per document.
            call.outputs, outputs = on_host(outputs), None
        return loss, ([call] * call.samples, outputs)

    def _loss(self, batch: Any, call: Call, received: Received | None = None) -> Any:
        trainer, keywords, inputs = self._trainer, dict(self._keywords), layouts.for_the_loss(batch)
        if keywords.get("num_items_in_batch") is not None:
            keywords["num_items_in_batch"] = self._count(inputs)
        with self._effects.held_back(call, received) as accelerator:
            if self._use == "training":  # The Accumulator adds up the ranks.
                accelerator.num_processes = 1
            result = trainer.compute_loss(self.model, inputs, **keywords)
        if not keywords.get("return_outputs"):
            return unpack(result)[0], None
        outputs = _without_cache(result[1]) if self._use == "outputs" else None
        return result[0], layouts.paired(outputs, 2 * call.samples) if self._has_pairs else outputs

    def _count(self, inputs: Any) -> Any:
        """Each micro-batch is divided by its own count, and the Accumulator weights them."""
        trainer = self._trainer
        if not self._counts_itself:
            return trainer._get_num_items_in_batch([inputs], trainer.args.device)
        with self._effects.held_back(Call()):
            return trainer.get_batch_samples(iter([inputs]), 1, trainer.args.device)[1]

    def _on_one_sample(self, data: Any, call: Call, received: Received) -> Any:
        model, batch = self._trainer.model, self._accumulator.reader.read(data)
        device, mode = self._accumulator.budget.memory.device, model.training
        rows, rng = slice(0, batch.samples if batch.refusal else 1), RNGState([device])
        try:
            with with_gradients(), torch.no_grad(), uncompiled(), eval_mode(model):
                model.training = mode  # It names the log, while the layers' statistics stay.
                with self._without_ddp():
                    sample = batch.on_device(rows, device, duplicate=True)
                    return self._loss(sample, call, received)[0]
        finally:
            rng.restore()

    def _without_ddp(self) -> contextlib.AbstractContextManager[None]:
        """A loss may have kept the wrapper, which communicates even in forward."""
        wrapper = self._trainer.model_wrapped
        wrappers = [wrapper] if isinstance(wrapper, DistributedDataParallel) else []
        return wrapped_forward(wrappers, lambda ddp, _, *args, **kw: ddp.module(*args, **kw))


def _each_once(calls: list[Call]) -> list[Call]:
    return list({id(call): call for call in calls}.values())


def _without_cache(outputs: Any) -> Any:
    """A cache can be neither joined nor moved, and the Trainer leaves it out anyway."""
    if not isinstance(outputs, Mapping):
        return outputs
    kept = {k: v for k, v in outputs.items() if not isinstance(v, transformers.Cache)}
    return outputs if len(kept) == len(outputs) else type(outputs)(**kept)
