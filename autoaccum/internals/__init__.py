"""The parts of torch's machinery that this package reaches into."""
