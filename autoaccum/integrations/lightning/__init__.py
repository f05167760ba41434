"""Splits the steps of a LightningModule that knows nothing about it."""

from autoaccum.integrations.lightning.callback import AutoAccumCallback

__all__ = ["AutoAccumCallback"]
