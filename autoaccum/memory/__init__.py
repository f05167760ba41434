"""A device's memory: recognising its errors, reading it and limiting it."""
