"""Runs any function over a batch in pieces, without gradients."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from autoaccum.batch.batch import Batch
from autoaccum.batch.containers import on_host
from autoaccum.batch.outputs import Outputs
from autoaccum.model.tracked import MicroBatch, TrackedModel
from autoaccum.planning.planner import Planner
from autoaccum.planning.policy import Split
from autoaccum.step.retry import Job

Function = Callable[[Any, Any], Any]


def default_prediction(model: nn.Module, batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return model(batch[0] if isinstance(batch, list | tuple) else batch)
    output = model(**batch)
    if isinstance(output, Mapping) and "past_key_values" in output:
        # A cache can be neither joined nor moved off the device.
        return type(output)(**{k: v for k, v in output.items() if k != "past_key_values"})
    return output


class Inference(Job):
    def __init__(self, space: TrackedModel, planner: Planner, function: Function) -> None:
        super().__init__(space, planner)
        self._function = function
        self._outputs = Outputs()

    def run(self, batch: Batch | None, plan: Split) -> None:
        for piece in self.space.pieces(batch, plan, ahead=self.ahead):
            output = on_host(self._predict(piece))
            if piece.real:
                self._outputs.add(output, piece.samples)

    def rehearse(self, piece: MicroBatch) -> None:
        self._predict(piece)

    def keep(self) -> None:
        self._outputs.keep()

    def discard(self) -> None:
        self._outputs.discard()

    def finish(self) -> Any:
        return self._outputs.joined()

    def _predict(self, piece: MicroBatch) -> Any:
        with torch.no_grad(), self.space.autocast():
            return self._function(self.space.model, piece.data)
