"""The retry loop, and the transaction in which it runs."""
