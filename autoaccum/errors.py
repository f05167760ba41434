"""The errors and warnings that users can catch by name."""

import torch


class BatchDoesNotFitError(torch.OutOfMemoryError):
    """Even the smallest micro-batch runs out of memory. The failed step left no trace."""


class SplitWarning(UserWarning):
    """A split step may not give the update of the unsplit batch."""
