"""PyTorch training that fits in whatever memory there is."""

from autoaccum.accumulator import Accumulator
from autoaccum.diagnostics.estimate import estimate_memory
from autoaccum.diagnostics.verify import verify
from autoaccum.errors import BatchDoesNotFitError, SplitWarning
from autoaccum.memory.devices import memory_limit
from autoaccum.passes.two_stage import TwoStage
from autoaccum.planning.setting import Auto
from autoaccum.reports import Loss, StepReport
from autoaccum.trainer.callbacks import Callback, EarlyStopping, JsonLinesLogger, TensorBoardLogger
from autoaccum.trainer.checkpoints import Checkpoints
from autoaccum.trainer.history import History
from autoaccum.trainer.trainer import Trainer

__all__ = [
    "Accumulator",
    "Auto",
    "BatchDoesNotFitError",
    "Callback",
    "Checkpoints",
    "EarlyStopping",
    "History",
    "JsonLinesLogger",
    "Loss",
    "SplitWarning",
    "StepReport",
    "TensorBoardLogger",
    "Trainer",
    "TwoStage",
    "estimate_memory",
    "memory_limit",
    "verify",
]
