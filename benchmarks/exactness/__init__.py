"""Generated losses, trained for a few steps and compared with plain PyTorch on the whole batch."""
