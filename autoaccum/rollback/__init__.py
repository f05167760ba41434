"""What an attempt changes, kept so that it can be undone."""
