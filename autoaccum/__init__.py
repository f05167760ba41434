"""PyTorch training that fits in whatever memory there is."""

from autoaccum.accumulator import Accumulator
from autoaccum.diagnostics import estimate_memory, verify
from autoaccum.memory.budget import memory_limit
from autoaccum.trainer.callbacks import Callback, EarlyStopping, JsonLinesLogger, TensorBoardLogger
from autoaccum.trainer.checkpoints import Checkpoints
from autoaccum.trainer.history import History
from autoaccum.trainer.trainer import Trainer
from autoaccum.types import Auto, BatchDoesNotFitError, Loss, SplitWarning, StepReport, TwoStage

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
