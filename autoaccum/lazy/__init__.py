"""Lazy rows: code runs once on a whole batch, while its large tensors exist only in chunks."""
