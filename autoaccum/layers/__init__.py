"""Layers that run differently in a split step."""
