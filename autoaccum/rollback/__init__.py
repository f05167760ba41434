"""Saves what a call of the loss may change, so that probes and failed attempts can be undone."""
