"""PyTorch training that fits in whatever memory there is."""

from autoaccum.accumulator import Accumulator
from autoaccum.diagnostics.estimate import estimate_memory
from autoaccum.diagnostics.verify import verify
from autoaccum.errors import BatchDoesNotFitError, SplitWarning
from autoaccum.memory.devices import memory_limit
from autoaccum.memory.setting import Auto
from autoaccum.reports import Loss, StepReport
from autoaccum.step.two_stage import TwoStage
from autoaccum.training.callbacks import Callback, EarlyStopping
from autoaccum.training.checkpoints import Checkpoints
from autoaccum.training.history import History
from autoaccum.training.loggers import JsonLinesLogger, TensorBoardLogger
from autoaccum.training.trainer import Trainer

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
