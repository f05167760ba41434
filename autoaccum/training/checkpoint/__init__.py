"""Checkpoints, from the user's choice down to the bytes."""
