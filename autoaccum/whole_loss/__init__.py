"""Runs a loss once on the whole batch, and splits the module calls inside it."""
