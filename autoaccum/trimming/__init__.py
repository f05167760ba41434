"""Decides whether padding may be trimmed."""
