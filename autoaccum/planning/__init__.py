"""Chooses how a batch is run, from what is known about the memory."""
