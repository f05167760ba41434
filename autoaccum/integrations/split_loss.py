"""Runs a Trainer's `compute_loss` through Accumulators, as if on one batch in one process."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoaccum.accumulator import Accumulator
from autoaccum.batch.batch import BatchReader
from autoaccum.integrations import settings
from autoaccum.integrations.attributes import replaced
from autoaccum.integrations.side_effects import Call, Received, SideEffects
from autoaccum.internals.modes import eval_mode, with_gradients, wrapped_forward
from autoaccum.loss.terms import unpack
from autoaccum.reports import StepReport
from autoaccum.rollback.rng import RNGState


class _Accumulator(Accumulator):
    # Not `Loss`, which the Trainer's own evaluation cannot take.
    _HOW_TO_DECLARE = (
        'If it is only a mean over samples, pass `accumulator_kwargs={"reduction": "mean"}`. If '
        'they do not lie along the first dimension, put "split_batch" there.'
    )


class SplitLoss:
    """For one model and one use: training, or evaluation with or without the outputs."""

    def __init__(self, trainer: Any, model: nn.Module, options: Mapping[str, Any]) -> None:
        self.model, self._trainer, self._effects = model, trainer, SideEffects(trainer)
        self._has_pairs = settings.stacks_pairs(trainer) and not options.keys() & {
            "split_batch",
            "compute_loss",
        }
        self._accumulator = _Accumulator(model, **{"compute_loss": self._recorded, **options})
        self._reader = BatchReader(options.get("split_batch"), 1)
        self._calls: list[Call] = []
        self._keywords: dict[str, Any] = {}
        self._trains = self._counts_itself = False

    def train(self, batches: list[Any], keywords: dict[str, Any], counts_itself: bool) -> Tensor:
        trainer = self._trainer
        with (
            self._running(batches, keywords, counts_itself, trains=True) as batches,
            replaced(trainer.args, **settings.as_one_batch(trainer.args, len(batches))),
            replaced(trainer, current_gradient_accumulation_steps=1),
        ):
            report = self._accumulator.backward_all(batches)
            if self._calls:  # `TwoStage` makes none.
                self._commit(report, report.outputs[0], batches[0])
        return report.loss

    def evaluate(self, batch: Any, keywords: dict[str, Any], counts_itself: bool) -> Any:
        """The loss and the outputs, which are on the host."""
        got: list[Any] = []
        with self._running([batch], keywords, counts_itself, trains=False) as batches:
            report = self._accumulator.evaluate(batches, lambda *outputs: got.extend(outputs))
            self._commit(report, got[0], batches[0])
        return report.loss, settings.stacked(got[1]) if self._has_pairs else got[1]

    def predict(self, batch: Any) -> Any:
        return self._accumulator.predict(batch, lambda model, part: _without_cache(model(**part)))

    @contextlib.contextmanager
    def _running(
        self, batches: list[Any], keywords: dict[str, Any], counts_itself: bool, trains: bool
    ) -> Iterator[list[Any]]:
        self._keywords, self._counts_itself, self._trains = keywords, counts_itself, trains
        # Each micro-batch is divided by its own count, and the Accumulator weights them.
        try:
            with replaced(self._trainer.args, average_tokens_across_devices=False):
                with contextlib.nullcontext() if trains else self._without_ddp():
                    yield [settings.by_pairs(b) if self._has_pairs else b for b in batches]
        finally:
            self._calls = []

    def _without_ddp(self) -> contextlib.AbstractContextManager[None]:
        """A loss may have kept the wrapper, which communicates even in forward."""
        wrapper = self._trainer.model_wrapped
        wrappers = [wrapper] if isinstance(wrapper, DistributedDataParallel) else []
        return wrapped_forward(wrappers, lambda ddp, _, *args, **kw: ddp.module(*args, **kw))

    def _recorded(self, model: nn.Module, batch: Any) -> Any:
        """Each sample's extra output names its call, so only the calls that count are named."""
        call = Call(self._reader.read(batch).samples)
        loss, outputs = self._loss(batch, call)
        self._calls.append(call)
        return loss, (torch.full((call.samples,), len(self._calls) - 1, device="cpu"), outputs)

    def _loss(self, batch: Any, call: Call, received: Received | None = None) -> Any:
        trainer, keywords = self._trainer, dict(self._keywords)
        keeps_outputs = keywords.pop("keeps_outputs", False)
        inputs = settings.by_rows(batch) if self._has_pairs else batch
        if keywords.get("num_items_in_batch") is not None:
            keywords["num_items_in_batch"] = self._count(inputs)
        with self._effects.held_back(call, received) as accelerator:
            if self._trains:  # The Accumulator adds up the ranks.
                accelerator.num_processes = 1
            result = trainer.compute_loss(self.model, inputs, **keywords)
        if not keywords.get("return_outputs"):
            return unpack(result)[0], None
        outputs = _without_cache(result[1]) if keeps_outputs else None
        return result[0], settings.paired(outputs, 2 * call.samples) if self._has_pairs else outputs

    def _count(self, inputs: Any) -> Any:
        trainer = self._trainer
        if not self._counts_itself:
            return trainer._get_num_items_in_batch([inputs], trainer.args.device)
        with self._effects.held_back(Call(0)):
            return trainer.get_batch_samples(iter([inputs]), 1, trainer.args.device)[1]

    def _commit(self, report: StepReport, names: Tensor, batch: Any) -> None:
        calls = [self._calls[name] for name in dict.fromkeys(names.tolist())]
        is_whole = self._trains and calls[0].samples == report.samples
        self._effects.commit(calls, is_whole, partial(self._on_one_sample, batch))

    def _on_one_sample(self, data: Any, call: Call, received: Received) -> Any:
        model, device, batch = (
            self._trainer.model,
            self._trainer.args.device,
            self._reader.read(data),
        )
        rows = slice(0, batch.samples if batch.refusal else 1)
        rng, mode = RNGState([device]), model.training
        try:
            with with_gradients(), torch.no_grad(), self._without_ddp(), eval_mode(model):
                model.training = mode  # It names the log, while the layers' statistics stay.
                return self._loss(batch.on_device(rows, device, duplicate=True), call, received)[0]
        finally:
            rng.restore()


def _without_cache(outputs: Any) -> Any:
    """A cache can be neither joined nor moved, and the Trainer leaves it out anyway."""
    if not isinstance(outputs, Mapping):
        return outputs
    kept = {k: v for k, v in outputs.items() if not isinstance(v, transformers.Cache)}
    return outputs if len(kept) == len(outputs) else type(outputs)(**kept)
