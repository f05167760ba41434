"""`TwoStage`: whole-batch mode, in which the user's `encode` is an opaque node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from autoaccum.attempt import Attempt, Backward, Result
from autoaccum.batch.containers import map_tensors, moved, on_host, tensors_in
from autoaccum.batch.merge import joined
from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.distributed.strategy import Strategy
from autoaccum.model import TrackedModel
from autoaccum.types import Loss, TwoStage
from autoaccum.whole_batch.calls import Call, flatten
from autoaccum.whole_batch.ranks import keep_own_outputs
from autoaccum.whole_batch.trial import ChunkSpec

_ROWS = (
    "`TwoStage.encode` must give tensors with a row per sample, whose other dimensions are the "
    "same for every micro-batch. Pool or pad them. It must also give the same when it is run "
    "again, so let it draw only from the global random generators."
)


class _Encoded(NamedTuple):
    rows: Any


@dataclass(frozen=True)
class Staged:
    """A `compute_loss`, which also takes a batch that is encoded already."""

    stages: TwoStage
    trains: bool

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        rows = batch.rows if isinstance(batch, _Encoded) else self.stages.encode(model, batch)
        result = self.stages.loss(model, rows)
        is_pair = isinstance(result, tuple) and len(result) == 2 and not isinstance(result[1], Loss)
        return result if self.trains or is_pair else (result, rows)  # For the metrics.


class _Encoder(nn.Module):
    """`encode` as a module call, whose argument is the numbers of some samples in a row."""

    def __init__(self, stages: TwoStage, model: TrackedModel, batch: Batch) -> None:
        super().__init__()
        self.used = nn.ModuleList(model.modules())
        self._encode = lambda rows: stages.encode(
            model.module, batch.on_device(rows, model.device, True)
        )

    def forward(self, numbers: np.ndarray) -> Any:
        return self._encode(slice(int(numbers[0]), int(numbers[-1]) + 1))


class InStages:
    """Each rank encodes its own batch, and computes the loss of all ranks' rows."""

    obstacle = None

    def __init__(self, stages: TwoStage, model: TrackedModel, strategy: Strategy) -> None:
        self._stages, self._model, self._strategy = stages, model, strategy

    def run(
        self, attempt: Attempt, run: Callable[[MicroBatch], Result], backward: Backward | None
    ) -> Result:
        model, strategy, runner = self._model, self._strategy, attempt.plan.runner
        attempt.cut = cut = next(iter(attempt.plan.cuts), None)
        samples, cuts = (cut.batch.samples, cut.batch.cut(cut.chunks)) if cut else (0, ())
        is_opaque = len(cuts) > 1 and not model.needs_whole_batch()
        with runner.running(attempt, samples, cuts, backward, has_nodes=is_opaque) as lazy:
            model.running, model.in_loss, own = samples, True, None
            model.has_graphs |= bool(cut and cut.batch.has_graphs)
            with model.autocast():
                if cut and is_opaque:
                    own = self._in_micro_batches(cut.batch, cuts[0].stop)
                elif cut:
                    own = self._stages.encode(model.module, runner.data_of(cut.batch, lazy, False))
            sizes = strategy.gather(samples)
            if not any(sizes):
                return Result()
            model.running = total = sum(sizes)
            encoded = _Encoded(own if strategy.size == 1 else self._of_all_ranks(own))
            result = run(MicroBatch(encoded, total, None, slice(0, total)))  # type: ignore[arg-type]
            del own, encoded
        return keep_own_outputs(attempt, result, sum(sizes[: strategy.rank]), samples)

    def _in_micro_batches(self, batch: Batch, first: int) -> Any:
        model, encoder = self._model, _Encoder(self._stages, self._model, batch)
        splitter, before = model.splitter, model.snapshot()
        with splitter.in_chunk(), torch.enable_grad():  # A few samples show the form of the result.
            model.running = min(first, max(2, batch.group))
            example = encoder(np.arange(model.running))
        before.restore()
        if not all(isinstance(leaf, Tensor) and leaf.ndim for leaf in flatten(example)):
            raise ValueError(_ROWS)
        spec = ChunkSpec.of(example, cut=(0,), axes=(0,) * len(flatten(example)))
        del example
        call = Call(encoder, (np.arange(batch.samples),), {}, batch.samples)
        return splitter.split(call, spec, lambda: ValueError(_ROWS))

    def _of_all_ranks(self, own: Any) -> Any:
        strategy = self._strategy
        shares = moved(strategy.gather(on_host(own)), self._model.device)
        # The ranks' gradients will be averaged, but the encoder's are shares of a sum.
        shares[strategy.rank] = map_tensors(lambda t: _Amplified.apply(t, strategy.size), own)
        shares = [share for share in shares if share is not None]
        if len({tuple(tensor.shape[1:] for tensor in tensors_in(share)) for share in shares}) > 1:
            raise ValueError(_ROWS)
        return joined(shares, None)


class _Amplified(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: int) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
