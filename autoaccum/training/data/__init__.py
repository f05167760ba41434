"""Reads loaders: by epoch, and by rank."""
