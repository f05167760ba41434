"""Runs any function over a batch in parts, without gradients."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from autoaccum.batch.containers import on_host
from autoaccum.batch.merge import Outputs
from autoaccum.batch.split import MicroBatch
from autoaccum.model.micro_batches import MicroBatches
from autoaccum.model.tracked import TrackedModel
from autoaccum.step.transaction import Result

Function = Callable[[Any, Any], Any]


def default_prediction(model: nn.Module, batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return model(batch[0] if isinstance(batch, list | tuple) else batch)
    output = model(**batch)
    if isinstance(output, Mapping) and "past_key_values" in output:
        # A cache can be neither joined nor moved off the device.
        return type(output)(**{k: v for k, v in output.items() if k != "past_key_values"})
    return output


class Predict:
    def __init__(self, model: TrackedModel, function: Function, outputs: Outputs) -> None:
        self._model, self._function, self._outputs = model, function, outputs

    def probe(self, micro_batch: MicroBatch) -> None:
        self._predict(micro_batch)

    def run(self, micro_batches: MicroBatches) -> Result:
        for micro_batch in micro_batches:
            output = on_host(self._predict(micro_batch))
            if micro_batch.real:
                self._outputs.add(output, micro_batch.samples)
        return Result()

    def _predict(self, micro_batch: MicroBatch) -> Any:
        with torch.no_grad(), self._model.autocast():
            return self._function(self._model.module, micro_batch.data)
