"""Whole-batch mode: the loss runs once, and only its module calls are split."""
