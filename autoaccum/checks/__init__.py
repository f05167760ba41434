"""Decides how a loss is weighted, by comparing gradients."""
