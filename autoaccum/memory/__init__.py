"""Memory: recognising its errors, reading and limiting it, and choosing a split."""
