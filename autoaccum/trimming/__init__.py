"""Decides whether padding may be trimmed, and hides that from the outputs."""
