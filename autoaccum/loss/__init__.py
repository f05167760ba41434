"""Calls a loss, reads its terms and adds them up."""
